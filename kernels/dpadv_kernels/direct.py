"""Per-example gradients gᵀa computed outright, at T D P operations an example: kept, or reduced to their norms."""

from __future__ import annotations

import torch
from torch import Tensor

from dpadv_kernels.allowance import kappa, sq_mass_torch
from dpadv_kernels.pairs import Pair, Window, as_weights, make_pair, matrix_chunks
from dpadv_kernels.precision import full_precision, result_dtype, sum_of_squares


def outer_products(a: Tensor, g: Tensor, window: Window | None = None) -> Tensor:
    """Return the per-example gradients, [B, *weight shape]; a convolution's are channels-last."""
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros((pair.batch, *pair.weight_shape), dtype=result_dtype(a, g))
    return as_weights(_products_torch(pair), pair)


def direct_sq_norms(a: Tensor, g: Tensor, window: Window | None = None) -> Tensor:
    """Return [B]: each example's squared gradient norm plus its rounding allowance."""
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros(pair.batch, dtype=result_dtype(a, g))
    return _sq_norms_torch(pair)


def _products_torch(pair: Pair) -> Tensor:
    dtype = result_dtype(pair.a, pair.g)
    products = pair.a.new_empty((pair.batch, pair.groups, pair.outputs, pair.inputs), dtype=dtype)
    with full_precision(products.device):
        for examples, a, g in matrix_chunks(pair, dtype):
            torch.bmm(g.mT, a, out=products[examples].flatten(0, 1))
    return products


def _sq_norms_torch(pair: Pair) -> Tensor:
    dtype = result_dtype(pair.a, pair.g)
    sq_norms = kappa(dtype) * sq_mass_torch(pair)
    size = pair.outputs * pair.inputs
    with full_precision(sq_norms.device):
        for examples, a, g in matrix_chunks(pair, dtype, scratch=size):
            sq_norms[examples].add_(sum_of_squares(torch.bmm(g.mT, a).view(-1, pair.groups * size), dtype))
    return sq_norms
