"""Per-example norms from Gram matrices: ‖gᵀa‖² = Σ (a aᵀ) ∘ (g gᵀ), at T² (D + P) operations an example."""

from __future__ import annotations

import torch
from torch import Tensor

from dpadv_kernels.allowance import kappa, sq_mass_torch
from dpadv_kernels.pairs import Pair, Window, make_pair, matrix_chunks
from dpadv_kernels.precision import result_dtype


def gram_sq_norms(a: Tensor, g: Tensor, window: Window | None = None) -> Tensor:
    """Return [B]: each example's squared gradient norm plus its rounding allowance."""
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros(pair.batch, dtype=result_dtype(a, g))
    return _gram_torch(pair)


def _gram_torch(pair: Pair) -> Tensor:
    dtype = result_dtype(pair.a, pair.g)
    sq_mass = sq_mass_torch(pair)
    if pair.rows == 1:
        return sq_mass * (1 + kappa(dtype))
    # The terms cancel, and a library's fp32 product promises too little to bound what is left.
    sq_norms = sq_mass.new_empty(pair.batch, dtype=torch.float64)
    for examples, a, g in matrix_chunks(pair, torch.float64, scratch=pair.rows * (pair.outputs + 2 * pair.rows)):
        terms = torch.bmm(a, a.mT).mul_(torch.bmm(g, g.mT))
        torch.sum(terms.view(-1, pair.groups * pair.rows**2), 1, out=sq_norms[examples])
    own_error = (pair.inputs + pair.outputs + pair.rows) * 2.0**-53
    return sq_norms.add_(sq_mass, alpha=kappa(dtype) + own_error).to(dtype)
