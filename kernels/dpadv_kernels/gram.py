"""Per-example norms from Gram matrices: ‖gᵀa‖² = Σ (a aᵀ) ∘ (g gᵀ), at T² (D + P) operations an example."""

import torch
from torch import Tensor

from dpadv_kernels.allowance import kappa, slack, sq_mass_torch, underflow_floor
from dpadv_kernels.backend import cdiv, uses_triton
from dpadv_kernels.pairs import Pair, Window, make_pair, matrix_chunks
from dpadv_kernels.precision import full_precision, product_in_runs, result_dtype


def gram_sq_norms(a: Tensor, g: Tensor, window: Window | None = None, *, tf32: bool = False) -> Tensor:
    """Return [B]: each example's squared gradient norm, raised just enough to bound what `outer_weighted_sum` adds.

    It takes T² (D + P) operations an example, so it suits layers with few rows.

    Args:
        a: The layer's inputs, [B, T, D], or [B, views, C, *size] with a window.
        g: The gradients at its outputs, [B, T, P], or [B, views, P, *output size].
        window: The convolution's geometry, if it is one.
        tf32: Let the kernel round fp32 operands to TF32, for one product in place of three. The bound holds only if the
            weighted sum is given the same value.

    Example:
        >>> gram_sq_norms(torch.ones(1, 2, 4), torch.ones(1, 2, 3)).round()
        tensor([48.])
    """
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros(pair.batch, dtype=result_dtype(a, g))
    if uses_triton(a, g):
        from dpadv_kernels import gram_triton

        return gram_triton.sq_norms(pair, tf32, *_relative_errors(pair, gram_triton.FEWEST_COLUMNS, torch.float32))
    return _gram_torch(pair)


# The terms cancel, so their errors must be bounded, and a dot product's bound grows with its length. Gram matrices
# are therefore added up from products over a few columns: 128 with rounding, 64 on tensor cores, which truncate.
_COLUMNS = 128


def _relative_errors(pair: Pair, columns: int, dtype: torch.dtype) -> tuple[float, float]:
    """Bound the error of an entry of each Gram matrix, as a share of the product of its two rows' norms."""
    unit = torch.finfo(dtype).eps / 2
    final_sum = 64
    return (_COLUMNS + cdiv(pair.inputs, columns) + final_sum) * unit, (_COLUMNS + cdiv(pair.outputs, columns)) * unit


def _gram_torch(pair: Pair) -> Tensor:
    dtype = result_dtype(pair.a, pair.g)
    if pair.rows == 1:
        return sq_mass_torch(pair).mul_(1 + kappa(dtype))
    a_error, g_error = _relative_errors(pair, _COLUMNS, dtype)
    totals = []
    with full_precision(pair.a.device):
        for _, a, g in matrix_chunks(pair, dtype, scratch=pair.rows * (pair.outputs + 3 * pair.rows)):
            (a_gram, a_norms), (g_gram, g_norms) = _gram_and_row_norms(a), _gram_and_row_norms(g)
            total = (a_gram * g_gram).sum((1, 2), keepdim=True)
            total.baddbmm_(a_norms @ g_gram.abs_(), a_norms.mT, alpha=a_error)
            total.baddbmm_(g_norms @ a_gram.abs_(), g_norms.mT, alpha=g_error)
            totals.append(total.add_((a_norms @ g_norms.mT).square_(), alpha=kappa(dtype)))
    return torch.cat(totals).view(pair.batch, pair.groups).sum(1).mul_(slack(pair.rows, dtype))


def _gram_and_row_norms(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return [n, T, T] and [n, 1, T] for [n, T, width]."""
    gram = product_in_runs(x, x.mT, _COLUMNS)
    return gram, (gram.diagonal(0, 1, 2) + underflow_floor(x.shape[2], x.dtype)).sqrt_().unsqueeze(1)
