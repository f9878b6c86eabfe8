"""One step of projected gradient ascent for a batch: step, ball projection and box clamp."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from dpadv_kernels.backend import Kernel, Value, block_size, cdiv, uses_triton
from dpadv_kernels.layout import flat_rows, memory_order
from dpadv_kernels.precision import result_dtype, sum_of_squares

if TYPE_CHECKING:
    import triton.language as tl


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
    project = _project_triton if uses_triton(x_adv, grad, x) else _project_torch
    with torch.no_grad():
        return project(x_adv, grad, x, step_size, radius, norm, lower, upper)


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


_TINY = torch.finfo(torch.float32).tiny
_LARGEST = torch.finfo(torch.float32).max


def _project_triton(
    x_adv: Tensor,
    grad: Tensor,
    x: Tensor,
    step_size: float,
    radius: float,
    norm: str,
    lower: float | Tensor,
    upper: float | Tensor,
) -> Tensor:
    order = memory_order(x_adv, 1)
    # Copies only what is not already laid out as x_adv is.
    inputs = tuple(tensor.permute(order).contiguous() for tensor in (x_adv, grad, x))
    out = torch.empty_like(inputs[0])
    bounds = [
        bound.to(x.device, torch.float32).expand(1, *x.shape[1:]).permute(order).contiguous()
        if isinstance(bound, Tensor)
        else float(bound)
        for bound in (lower, upper)
    ]
    width = x.numel() // len(x)
    block = block_size(width, 128, 4096 if norm == "l2" else 1024)
    chunks = cdiv(width, block)
    warps = max(block // 512, 4)
    # A row that fits one program is reduced in its registers. A longer one needs a pass to measure its chunks first.
    moments = x.new_empty((len(x), chunks, 4), dtype=torch.float32) if norm == "l2" and chunks > 1 else None
    if moments is not None:
        _moments_kernel.launch(len(x) * chunks, moments, inputs, width, block, num_warps=warps)
    _project_kernel.launch(
        len(x) * chunks,
        out,
        inputs,
        moments,
        width,
        float(step_size),
        float(radius),
        *bounds,
        L2=norm == "l2",
        LOWER_VARIES=isinstance(lower, Tensor),
        UPPER_VARIES=isinstance(upper, Tensor),
        BLOCK=block,
        CHUNKS=block_size(chunks, 1, 1 << 20) if moments is not None else 1,
        num_warps=warps,
    )
    return out.permute([order.index(dim) for dim in range(x.ndim)])


@Kernel
def _load_chunk(inputs: Value, width: Value, BLOCK: tl.constexpr) -> Value:
    """Return this program's columns, their offsets, and there x, x_adv - x and the finite gradient."""
    chunks = tl.cdiv(width, BLOCK)
    column = tl.program_id(0) % chunks * BLOCK + tl.arange(0, BLOCK)
    offset = (tl.program_id(0) // chunks).to(tl.int64) * width + column
    x_adv = tl.load(inputs[0] + offset, column < width, 0.0).to(tl.float32)
    grad = tl.load(inputs[1] + offset, column < width, 0.0).to(tl.float32)
    x = tl.load(inputs[2] + offset, column < width, 0.0).to(tl.float32)
    return column, offset, x, x_adv - x, tl.where(tl.abs(grad) <= _LARGEST, grad, 0.0)


@Kernel
def _moments(delta: Value, grad: Value) -> Value:
    """Return the gradient's peak, then g·g, g·δ and δ·δ with g divided by that peak."""
    peak = tl.maximum(tl.max(tl.abs(grad)), _TINY)
    scaled = grad / peak
    return peak, tl.sum(scaled * scaled), tl.sum(scaled * delta), tl.sum(delta * delta)


@Kernel
def _moments_kernel(moments: Value, inputs: Value, width: Value, BLOCK: tl.constexpr) -> None:
    chunk = _load_chunk(inputs, width, BLOCK)
    values = _moments(chunk[3], chunk[4])
    for i in tl.static_range(4):
        tl.store(moments + tl.program_id(0).to(tl.int64) * 4 + i, values[i])


@Kernel
def _row_moments(moments: Value, chunks: Value, CHUNKS: tl.constexpr) -> Value:
    inside = tl.arange(0, CHUNKS) < chunks
    moments += ((tl.program_id(0) // chunks).to(tl.int64) * chunks + tl.arange(0, CHUNKS)) * 4
    peaks = tl.load(moments, inside, 0.0)
    peak = tl.max(peaks)
    ratio = peaks / peak
    grad_square = tl.sum(tl.load(moments + 1, inside, 0.0) * ratio * ratio)
    return (
        peak,
        grad_square,
        tl.sum(tl.load(moments + 2, inside, 0.0) * ratio),
        tl.sum(tl.load(moments + 3, inside, 0.0)),
    )


@Kernel
def _project_kernel(
    out: Value,
    inputs: Value,
    moments: Value,
    width: Value,
    step_size: Value,
    radius: Value,
    lower: Value,
    upper: Value,
    L2: tl.constexpr,
    LOWER_VARIES: tl.constexpr,
    UPPER_VARIES: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    column, offset, x, delta, grad = _load_chunk(inputs, width, BLOCK)
    if L2:
        if CHUNKS == 1:
            peak, grad_square, cross, delta_square = _moments(delta, grad)
        else:
            peak, grad_square, cross, delta_square = _row_moments(moments, tl.cdiv(width, BLOCK), CHUNKS)
        stride = tl.where(grad_square > 0, step_size / tl.sqrt_rn(grad_square), 0.0)
        delta += grad / peak * stride
        length = tl.sqrt_rn(tl.abs(delta_square + stride * (2 * cross + stride * grad_square)))
        delta *= tl.where(length > radius, radius / length, 1.0)
    else:
        delta = _clamp(delta + tl.where(grad > 0, step_size, tl.where(grad < 0, -step_size, 0.0)), -radius, radius)
    if LOWER_VARIES:
        lower = tl.load(lower + column, column < width, 0.0)
    if UPPER_VARIES:
        upper = tl.load(upper + column, column < width, 0.0)
    tl.store(out + offset, _clamp(x + delta, lower, upper), column < width)


@Kernel
def _clamp(x: Value, lower: Value, upper: Value) -> Value:
    """As `torch.clamp`: NaN stays NaN."""
    x = tl.where(x < lower, lower, x)
    return tl.where(x > upper, upper, x)
