"""Clipping factors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dpadv_kernels.backend import Kernel, Value, cdiv, uses_triton
from dpadv_kernels.precision import result_dtype

if TYPE_CHECKING:
    import triton.language as tl


def clip_factors(sq_norms: Tensor, max_norm: float | Tensor, stability: float | None = None) -> Tensor:
    """Return min(1, C / norm), or C / (norm + stability); 0 where a squared norm is negative or not finite.

    `max_norm` is C, and broadcasts against `sq_norms`. Quotients are rounded down by 32 ulps, which covers the
    rounding of the norm, of the quotient and of its product with the gradient.
    """
    sq_norms = sq_norms.detach().to(result_dtype(sq_norms))
    compute = _factors_triton if sq_norms.numel() and uses_triton(sq_norms) else _factors_torch
    return compute(sq_norms, max_norm.detach().to(sq_norms) if isinstance(max_norm, Tensor) else max_norm, stability)


def _margins(dtype: torch.dtype) -> tuple[float, float]:
    """Return what a quotient is shrunk by, and the most that the squares of 2³⁶ entries can lose to underflow."""
    info = torch.finfo(dtype)
    return 1 - 32 * info.eps, info.tiny * 2.0**36


def _factors_torch(sq_norms: Tensor, limit: float | Tensor, stability: float | None) -> Tensor:
    shrink, floor = _margins(sq_norms.dtype)
    norms = (sq_norms + floor).sqrt_()
    factors = (limit * shrink / norms).clamp_(max=1) if stability is None else limit * shrink / (norms + stability)
    # An infinite norm gives 0 and a negative one NaN, as does an infinite norm under an infinite limit.
    return factors.nan_to_num_(nan=0.0)


_BLOCK = 512
_LARGEST = torch.finfo(torch.float32).max


def _factors_triton(sq_norms: Tensor, limit: float | Tensor, stability: float | None) -> Tensor:
    width = sq_norms.shape[-1] if sq_norms.ndim else 1
    out = sq_norms.new_empty(sq_norms.shape)
    limits = limit.expand_as(out).reshape(-1, width) if isinstance(limit, Tensor) else None
    _factors_kernel.launch(
        cdiv(out.numel(), _BLOCK),
        out,
        sq_norms.contiguous(),
        out.numel(),
        width,
        (float(limit),) if limits is None else (limits, *limits.stride()),
        float(stability or 0),
        *_margins(torch.float32),
        AUTOMATIC=stability is not None,
    )
    return out


@Kernel
def _factors_kernel(
    out: Value,
    sq_norms: Value,
    count: Value,
    width: Value,
    limits: Value,
    stability: Value,
    shrink: Value,
    floor: Value,
    AUTOMATIC: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    squares = tl.load(sq_norms + i, i < count, 1.0) + floor
    if len(limits) == 1:
        limit = tl.full((_BLOCK,), limits[0], tl.float32)
    else:
        limit = tl.load(limits[0] + i // width * limits[1] + i % width * limits[2], i < count, 0.0)
    factors = tl.div_rn(limit * shrink, tl.sqrt_rn(squares) + stability)
    if not AUTOMATIC:
        factors = tl.where(factors > 1, 1.0, factors)
    tl.store(out + i, tl.where((squares <= _LARGEST) & (factors == factors), factors, 0.0), i < count)
