"""The kernel of `clip.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels.backend import OPTIONS, cdiv

_BLOCK = 512
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def factors(sq_norms: Tensor, limit: float | Tensor, stability: float | None, shrink: float, floor: float) -> Tensor:
    width = sq_norms.shape[-1] if sq_norms.ndim else 1
    out = sq_norms.new_empty(sq_norms.shape)
    limits = limit.expand_as(out).reshape(-1, width) if isinstance(limit, Tensor) else None
    row_stride, column_stride = (0, 0) if limits is None else limits.stride()
    with torch.cuda.device_of(out):
        _factors_kernel[(cdiv(out.numel(), _BLOCK),)](
            out=out,
            sq_norms=sq_norms.contiguous(),
            count=out.numel(),
            width=width,
            limit=float(limit) if limits is None else 0.0,
            limits=limits,
            row_stride=row_stride,
            column_stride=column_stride,
            stability=float(stability or 0),
            shrink=shrink,
            floor=floor,
            AUTOMATIC=stability is not None,
            BLOCK=_BLOCK,
            **OPTIONS,
        )
    return out


@triton.jit(do_not_specialize=["count", "width", "row_stride", "column_stride"])
def _factors_kernel(
    out: tl.tensor,
    sq_norms: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    limits: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    stability: tl.tensor,
    shrink: tl.tensor,
    floor: tl.tensor,
    AUTOMATIC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    squares = tl.load(sq_norms + i, i < count, 1.0) + floor
    if limits is None:
        max_norm = tl.full((BLOCK,), limit, tl.float32)
    else:
        max_norm = tl.load(limits + i // width * row_stride + i % width * column_stride, i < count, 0.0)
    quotient = tl.div_rn(max_norm * shrink, tl.sqrt_rn(squares) + stability)
    if not AUTOMATIC:
        quotient = tl.where(quotient > 1, 1.0, quotient)
    tl.store(out + i, tl.where((squares <= _LARGEST) & (quotient == quotient), quotient, 0.0), i < count)
