"""One step of projected gradient ascent for a batch: step, ball projection and box clamp."""

from typing import Literal

import torch
from torch import Tensor

from dpadv_kernels.backend import uses_triton
from dpadv_kernels.layout import flat_rows
from dpadv_kernels.precision import result_dtype, sum_of_squares


def project_step(
    x_adv: Tensor,
    grad: Tensor,
    x: Tensor,
    *,
    step_size: float | Tensor,
    radius: float | Tensor,
    norm: Literal["linf", "l2"],
    lower: float | Tensor,
    upper: float | Tensor,
) -> Tensor:
    """Step from `x_adv` along the sign (linf) or direction (l2) of `grad`, into the ball round `x`, then into the box.

    No row depends on another. The result has the dtype of `x_adv`. A 16-bit result stays inside the ball and the box
    after rounding, if `x` has that dtype too and lies in the box.

    Args:
        x_adv: The attack so far, [B, ...].
        grad: The loss's gradient there. Entries that are not finite count as 0.
        x: The clean inputs.
        step_size, radius: Floats, or tensors that are read on the device. For linf a tensor broadcasts to one
            example; for l2 it holds one value.
        norm: The ball's norm.
        lower, upper: The box: floats, or tensors that broadcast to one example.

    Example:
        >>> x, grad = torch.tensor([[0.5, 0.95]]), torch.tensor([[-3.0, 2.0]])
        >>> project_step(x, grad, x, step_size=0.3, radius=0.1, norm="linf", lower=0, upper=1)
        tensor([[0.4000, 1.0000]])
    """
    if norm not in ("linf", "l2"):
        raise ValueError(f"Unknown norm {norm!r}; use 'linf' or 'l2'.")
    if not x_adv.shape == grad.shape == x.shape or x.ndim == 0:
        shapes = [list(tensor.shape) for tensor in (x_adv, grad, x)]
        raise ValueError(f"x_adv, grad and x need one shape, [B, ...]; got {shapes}.")
    if norm == "l2" and any(isinstance(size, Tensor) and size.numel() != 1 for size in (step_size, radius)):
        raise ValueError("An l2 ball has one radius and one step size; give a float or a one-element tensor for each.")
    if x.numel() == 0:
        return torch.empty_like(x_adv)
    project = _project_torch
    if uses_triton(x_adv, grad, x):
        from dpadv_kernels import project_triton

        project = project_triton.project
    with torch.no_grad():
        dtype = result_dtype(x_adv, grad, x)
        step_size, radius, lower, upper = (_setting(value, x, dtype) for value in (step_size, radius, lower, upper))
        exact = project(x_adv, grad, x, step_size, radius, norm, lower, upper)
        if x_adv.element_size() == 2:
            return _round_inside(exact, x_adv.dtype, x, radius, norm, lower, upper)
        return exact.to(x_adv.dtype)


def _setting(value: float | Tensor, x: Tensor, dtype: torch.dtype) -> float | Tensor:
    """Return a float, a 0-dim tensor, or a tensor of the shape of a batch of one."""
    if not isinstance(value, Tensor):
        return float(value)
    value = value.to(x.device, dtype)
    return value.reshape(()) if value.numel() == 1 else value.expand(1, *x.shape[1:])


def _round_inside(
    exact: Tensor,
    dtype: torch.dtype,
    x: Tensor,
    radius: float | Tensor,
    norm: str,
    lower: float | Tensor,
    upper: float | Tensor,
) -> Tensor:
    """Round to the nearest value of `dtype`, or to its neighbour where the nearest leaves the ball or the box."""
    rounded = exact.to(dtype)
    distance = (rounded.to(exact.dtype) - x).abs_()
    if norm == "linf":
        too_far = distance > radius
    else:
        length = sum_of_squares(flat_rows(distance), exact.dtype).sqrt_().view(-1, *[1] * (x.ndim - 1))
        too_far = (distance > (exact - x).abs_()) & (length > radius)
    rounded = torch.where(too_far, rounded.nextafter(x.to(dtype)), rounded)
    infinity = rounded.new_full((), torch.inf)
    rounded = torch.where(rounded.to(exact.dtype) < lower, rounded.nextafter(infinity), rounded)
    return torch.where(rounded.to(exact.dtype) > upper, rounded.nextafter(-infinity), rounded)


def _project_torch(
    x_adv: Tensor,
    grad: Tensor,
    x: Tensor,
    step_size: float | Tensor,
    radius: float | Tensor,
    norm: str,
    lower: float | Tensor,
    upper: float | Tensor,
) -> Tensor:
    dtype = result_dtype(x_adv, grad, x)
    direction = grad.to(dtype).nan_to_num(0.0, 0.0, 0.0)
    delta = x_adv.to(dtype) - x
    if norm == "linf":
        if isinstance(step_size, Tensor):
            delta.addcmul_(direction.sign_(), step_size)
        else:
            delta.add_(direction.sign_(), alpha=step_size)
        _clamp_torch(delta, -radius, radius)
    else:
        rows = (-1, *[1] * (x.ndim - 1))
        tiny = torch.finfo(dtype).tiny
        # A confident model's gradient can be so small that its squares underflow.
        direction /= flat_rows(direction).abs().amax(1).clamp_(min=tiny).view(rows)
        length = sum_of_squares(flat_rows(direction), dtype).sqrt_().clamp_(min=tiny)
        delta.addcdiv_(direction.mul_(step_size), length.view(rows))
        length = sum_of_squares(flat_rows(delta), dtype).sqrt_()
        delta *= torch.where(length > radius, length.reciprocal() * radius, 1).view(rows)
    return _clamp_torch(delta.add_(x), lower, upper)


def _clamp_torch(x: Tensor, lower: float | Tensor, upper: float | Tensor) -> Tensor:
    if isinstance(lower, Tensor) or isinstance(upper, Tensor):
        return x.clamp_min_(lower).clamp_max_(upper)
    return x.clamp_(lower, upper)
