"""One step of projected gradient ascent for a batch: step, ball projection and box clamp."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from dpadv_kernels.layout import flat_rows
from dpadv_kernels.precision import result_dtype, sum_of_squares


def project_step(
    x_adv: Tensor,
    grad: Tensor,
    x: Tensor,
    *,
    step_size: float,
    radius: float,
    norm: Literal["linf", "l2"],
    lower: float | Tensor,
    upper: float | Tensor,
) -> Tensor:
    """Step from `x_adv` along the sign (linf) or direction (l2) of `grad`, into the ball round `x`, then into the box.

    The bounds are floats, or tensors that broadcast to one example. Entries of `grad` that are not finite count as 0.
    No row depends on another. The result has the dtype of `x_adv`.
    """
    if norm not in ("linf", "l2"):
        raise ValueError(f"Unknown norm {norm!r}; use 'linf' or 'l2'.")
    if not x_adv.shape == grad.shape == x.shape or x.ndim == 0:
        shapes = [list(tensor.shape) for tensor in (x_adv, grad, x)]
        raise ValueError(f"x_adv, grad and x need one shape, [B, ...]; got {shapes}.")
    if x.numel() == 0:
        return torch.empty_like(x_adv)
    with torch.no_grad():
        return _project_torch(x_adv, grad, x, step_size, radius, norm, lower, upper)


def _project_torch(
    x_adv: Tensor,
    grad: Tensor,
    x: Tensor,
    step_size: float,
    radius: float,
    norm: str,
    lower: float | Tensor,
    upper: float | Tensor,
) -> Tensor:
    dtype = result_dtype(x_adv, grad, x)
    direction = grad.to(dtype).nan_to_num(0.0, 0.0, 0.0)
    delta = x_adv.to(dtype) - x
    if norm == "linf":
        delta.add_(direction.sign_(), alpha=step_size).clamp_(-radius, radius)
    else:
        rows = (-1, *[1] * (x.ndim - 1))
        tiny = torch.finfo(dtype).tiny
        # A confident model's gradient can be so small that its squares underflow.
        direction /= flat_rows(direction).abs().amax(1).clamp_(min=tiny).view(rows)
        length = sum_of_squares(flat_rows(direction), dtype).sqrt_().clamp_(min=tiny)
        delta.addcdiv_(direction, length.view(rows), value=step_size)
        length = sum_of_squares(flat_rows(delta), dtype).sqrt_()
        delta *= torch.where(length > radius, radius / length, 1).view(rows)
    delta += x
    if isinstance(lower, Tensor) or isinstance(upper, Tensor):
        delta.clamp_(*(torch.as_tensor(bound, dtype=dtype, device=x.device) for bound in (lower, upper)))
    else:
        delta.clamp_(lower, upper)
    return delta.to(x_adv.dtype)
