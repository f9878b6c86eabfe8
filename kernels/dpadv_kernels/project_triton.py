"""The kernels of `project.py`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels.backend import OPTIONS, block_size, cdiv
from dpadv_kernels.layout import memory_order
from dpadv_kernels.setting_triton import Setting, as_setting, read_columns

_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_PEAK, _GRAD_SQUARE, _CROSS, _DELTA_SQUARE, _MOMENTS = map(tl.constexpr, range(5))  # What is stored for a chunk.


class _Batch(NamedTuple):
    """Three contiguous [B, width] tensors."""

    x_adv: Tensor
    grad: Tensor
    x: Tensor
    width: int


def project(
    x_adv: Tensor,
    grad: Tensor,
    x: Tensor,
    step_size: float | Tensor,
    radius: float | Tensor,
    norm: str,
    lower: float | Tensor,
    upper: float | Tensor,
) -> Tensor:
    """Return the step in fp32, laid out as `x_adv` is."""
    order = memory_order(x_adv, 1)

    def packed(tensor: Tensor) -> Tensor:  # Copies only what is not already laid out as x_adv is.
        return tensor.permute(order).contiguous() if tensor.ndim else tensor

    def setting(value: float | Tensor) -> Setting:
        return as_setting(packed(value) if isinstance(value, Tensor) else value)

    batch = _Batch(packed(x_adv), packed(grad), packed(x), width=x.numel() // len(x))
    out = torch.empty_like(batch.x_adv, dtype=torch.float32)
    block = block_size(batch.width, 128, 4096 if norm == "l2" else 1024)
    chunks = cdiv(batch.width, block)
    grid, warps = (len(x) * chunks,), max(block // 512, 4)
    with torch.cuda.device_of(out):
        # A row that fits one program is reduced in its registers. A longer one needs a pass to measure its chunks.
        moments = out.new_empty((len(x), chunks, _MOMENTS.value)) if norm == "l2" and chunks > 1 else None
        if moments is not None:
            _moments_kernel[grid](moments=moments, batch=batch, BLOCK=block, num_warps=warps, **OPTIONS)
        _project_kernel[grid](
            out=out,
            batch=batch,
            moments=moments,
            step_size=setting(step_size),
            radius=setting(radius),
            lower=setting(lower),
            upper=setting(upper),
            L2=norm == "l2",
            BLOCK=block,
            CHUNKS=block_size(chunks, 1, 1 << 20) if moments is not None else 1,
            num_warps=warps,
            **OPTIONS,
        )
    return out.permute([order.index(dim) for dim in range(x.ndim)])


@triton.jit
def _project_kernel(
    out: tl.tensor,
    batch: _Batch,
    moments: tl.tensor,
    step_size: Setting,
    radius: Setting,
    lower: Setting,
    upper: Setting,
    L2: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    column, offset, x, delta, grad = _load_chunk(batch, BLOCK)
    inside = column < batch.width
    step, limit = read_columns(step_size, column, inside), read_columns(radius, column, inside)
    if L2:
        if moments is None:
            peak, grad_square, cross, delta_square = _moments(delta, grad)
        else:
            peak, grad_square, cross, delta_square = _row_moments(moments, tl.cdiv(batch.width, BLOCK), CHUNKS)
        stride = tl.where(grad_square > 0, step / tl.sqrt_rn(grad_square), 0.0)
        delta += grad / peak * stride
        length = tl.sqrt_rn(tl.abs(delta_square + stride * (2 * cross + stride * grad_square)))
        delta *= tl.where(length > limit, limit / length, 1.0)
    else:
        delta = _clamp(delta + tl.where(grad > 0, step, tl.where(grad < 0, -step, 0.0)), -limit, limit)
    result = _clamp(x + delta, read_columns(lower, column, inside), read_columns(upper, column, inside))
    tl.store(out + offset, result, inside)


@triton.jit
def _moments_kernel(moments: tl.tensor, batch: _Batch, BLOCK: tl.constexpr) -> None:
    _, _, _, delta, grad = _load_chunk(batch, BLOCK)
    peak, grad_square, cross, delta_square = _moments(delta, grad)
    moments += tl.program_id(0).to(tl.int64) * _MOMENTS
    tl.store(moments + _PEAK, peak)
    tl.store(moments + _GRAD_SQUARE, grad_square)
    tl.store(moments + _CROSS, cross)
    tl.store(moments + _DELTA_SQUARE, delta_square)


@triton.jit
def _load_chunk(batch: _Batch, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's columns, their offsets, and there x, x_adv - x and the finite gradient."""
    chunks = tl.cdiv(batch.width, BLOCK)
    column = tl.program_id(0) % chunks * BLOCK + tl.arange(0, BLOCK)
    offset = (tl.program_id(0) // chunks).to(tl.int64) * batch.width + column
    x_adv = tl.load(batch.x_adv + offset, column < batch.width, 0.0).to(tl.float32)
    grad = tl.load(batch.grad + offset, column < batch.width, 0.0).to(tl.float32)
    x = tl.load(batch.x + offset, column < batch.width, 0.0).to(tl.float32)
    return column, offset, x, x_adv - x, tl.where(tl.abs(grad) <= _LARGEST, grad, 0.0)


@triton.jit
def _moments(delta: tl.tensor, grad: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the gradient's peak, then g·g, g·δ and δ·δ with g divided by that peak."""
    peak = tl.maximum(tl.max(tl.abs(grad)), _TINY)
    scaled = grad / peak
    return peak, tl.sum(scaled * scaled), tl.sum(scaled * delta), tl.sum(delta * delta)


@triton.jit
def _row_moments(moments: tl.tensor, chunks: tl.tensor, CHUNKS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Combine the `_moments` of the chunks of this program's row."""
    inside = tl.arange(0, CHUNKS) < chunks
    moments += ((tl.program_id(0) // chunks).to(tl.int64) * chunks + tl.arange(0, CHUNKS)) * _MOMENTS
    peaks = tl.load(moments + _PEAK, inside, 0.0)
    peak = tl.max(peaks)
    ratio = peaks / peak
    grad_square = tl.sum(tl.load(moments + _GRAD_SQUARE, inside, 0.0) * ratio * ratio)
    cross = tl.sum(tl.load(moments + _CROSS, inside, 0.0) * ratio)
    return peak, grad_square, cross, tl.sum(tl.load(moments + _DELTA_SQUARE, inside, 0.0))


@triton.jit
def _clamp(x: tl.tensor, lower: tl.tensor, upper: tl.tensor) -> tl.tensor:
    """As `torch.clamp`: NaN stays NaN."""
    x = tl.where(x < lower, lower, x)
    return tl.where(x > upper, upper, x)
