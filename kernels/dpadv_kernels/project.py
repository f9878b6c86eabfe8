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
    step_size: float | Tensor,
    radius: float | Tensor,
    norm: Literal["linf", "l2"],
    lower: float | Tensor,
    upper: float | Tensor,
) -> Tensor:
    """Step from `x_adv` along the sign (linf) or direction (l2) of `grad`, into the ball round `x`, then into the box.

    `step_size`, `radius` and the bounds are floats, or tensors that broadcast to one example and are read on the
    device. For l2, `step_size` and `radius` hold one value each. Entries of `grad` that are not finite count as 0.
    No row depends on another. The result has the dtype of `x_adv`. A 16-bit result stays inside the ball and the box
    after rounding, if `x` has that dtype too and lies in the box.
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
    project = _project_triton if uses_triton(x_adv, grad, x) else _project_torch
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


_TINY = torch.finfo(torch.float32).tiny
_LARGEST = torch.finfo(torch.float32).max


def _project_triton(
    x_adv: Tensor,
    grad: Tensor,
    x: Tensor,
    step_size: float | Tensor,
    radius: float | Tensor,
    norm: str,
    lower: float | Tensor,
    upper: float | Tensor,
) -> Tensor:
    order = memory_order(x_adv, 1)
    # Copies only what is not already laid out as x_adv is.
    inputs = tuple(tensor.permute(order).contiguous() for tensor in (x_adv, grad, x))
    out = torch.empty_like(inputs[0], dtype=torch.float32)
    settings = [
        value.permute(order).contiguous() if isinstance(value, Tensor) and value.ndim else value
        for value in (step_size, radius, lower, upper)
    ]
    kinds = [min(value.ndim, 1) if isinstance(value, Tensor) else -1 for value in settings]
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
        *settings,
        *kinds,
        L2=norm == "l2",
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
    STEP_SIZE_RANK: tl.constexpr,
    RADIUS_RANK: tl.constexpr,
    LOWER_RANK: tl.constexpr,
    UPPER_RANK: tl.constexpr,
    L2: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    column, offset, x, delta, grad = _load_chunk(inputs, width, BLOCK)
    step_size = _read(step_size, column, width, STEP_SIZE_RANK)
    radius = _read(radius, column, width, RADIUS_RANK)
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
    lower, upper = _read(lower, column, width, LOWER_RANK), _read(upper, column, width, UPPER_RANK)
    tl.store(out + offset, _clamp(x + delta, lower, upper), column < width)


@Kernel
def _read(setting: Value, column: Value, width: Value, RANK: tl.constexpr) -> Value:
    if RANK == 0:
        setting = tl.load(setting)
    elif RANK == 1:
        setting = tl.load(setting + column, column < width, 0.0)
    return setting


@Kernel
def _clamp(x: Value, lower: Value, upper: Value) -> Value:
    """As `torch.clamp`: NaN stays NaN."""
    x = tl.where(x < lower, lower, x)
    return tl.where(x > upper, upper, x)
