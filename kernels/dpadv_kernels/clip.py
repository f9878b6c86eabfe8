"""Clipping factors."""

import torch
from torch import Tensor

from dpadv_kernels.backend import uses_triton
from dpadv_kernels.precision import result_dtype


def clip_factors(sq_norms: Tensor, max_norm: float | Tensor, stability: float | None = None) -> Tensor:
    """Return min(1, C / norm), or C / (norm + stability); 0 where a squared norm is negative or not finite.

    Quotients are rounded down by 32 ulps, which covers the rounding of the norm, of the quotient and of its product
    with the gradient. So a scaled gradient's norm is at most C.

    Args:
        sq_norms: Squared norms, of any shape.
        max_norm: C. A tensor broadcasts against `sq_norms`.
        stability: If given, every gradient is normalised (automatic clipping).

    Example:
        >>> clip_factors(torch.tensor([0.25, 4.0, torch.nan]), 1.0)
        tensor([1.0000, 0.5000, 0.0000])
    """
    sq_norms = sq_norms.detach().to(result_dtype(sq_norms))
    limit = max_norm.detach().to(sq_norms) if isinstance(max_norm, Tensor) else max_norm
    if sq_norms.numel() and uses_triton(sq_norms):
        from dpadv_kernels import clip_triton

        return clip_triton.factors(sq_norms, limit, stability, *_margins(torch.float32))
    return _factors_torch(sq_norms, limit, stability)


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
