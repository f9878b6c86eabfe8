"""Clipping factors."""

from __future__ import annotations

import torch
from torch import Tensor

from dpadv_kernels.precision import result_dtype


def clip_factors(sq_norms: Tensor, max_norm: float | Tensor, stability: float | None = None) -> Tensor:
    """Return min(1, C / norm), or C / (norm + stability); 0 where a squared norm is negative or not finite.

    `max_norm` is C, and broadcasts against `sq_norms`. Quotients are rounded down by 32 ulps, which covers the
    rounding of the norm, of the quotient and of its product with the gradient.
    """
    sq_norms = sq_norms.detach().to(result_dtype(sq_norms))
    return _factors_torch(sq_norms, max_norm, stability)


def _margins(dtype: torch.dtype) -> tuple[float, float]:
    """Return what a quotient is shrunk by, and the most that the squares of 2³⁶ entries can lose to underflow."""
    info = torch.finfo(dtype)
    return 1 - 32 * info.eps, info.tiny * 2.0**36


def _factors_torch(sq_norms: Tensor, max_norm: float | Tensor, stability: float | None) -> Tensor:
    shrink, floor = _margins(sq_norms.dtype)
    limit = max_norm.to(sq_norms) if isinstance(max_norm, Tensor) else max_norm
    norms = (sq_norms + floor).sqrt_()
    factors = (limit * shrink / norms).clamp_(max=1) if stability is None else limit * shrink / (norms + stability)
    # An infinite norm gives 0 and a negative one NaN, as does an infinite norm under an infinite limit.
    return factors.nan_to_num_(nan=0.0)
