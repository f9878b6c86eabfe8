"""Per-example norms from Gram matrices: ‖gᵀa‖² = Σ (a aᵀ) ∘ (g gᵀ), at T² (D + P) operations an example."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dpadv_kernels.allowance import add_allowance, kappa, row_norms, slack, sq_mass_torch, underflow_floor
from dpadv_kernels.backend import Kernel, Value, block_size, cdiv, uses_triton
from dpadv_kernels.pairs import Pair, Window, make_pair, matrix_chunks
from dpadv_kernels.precision import full_precision, product_in_runs, result_dtype
from dpadv_kernels.tiles import (
    is_aligned,
    is_half,
    load_tile,
    multiply,
    operands,
)

if TYPE_CHECKING:
    import triton.language as tl


def gram_sq_norms(a: Tensor, g: Tensor, window: Window | None = None) -> Tensor:
    """Return [B]: each example's squared gradient norm, raised just enough to bound what the weighted sum adds."""
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros(pair.batch, dtype=result_dtype(a, g))
    return _gram_triton(pair) if uses_triton(a, g) else _gram_torch(pair)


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


def _gram_triton(pair: Pair) -> Tensor:
    a, g = operands(pair)
    norms = row_norms(pair, a, g)
    if pair.rows == 1:
        return add_allowance(None, norms, 1.0, copies=1)
    block_t = block_size(pair.rows, 16, 64)
    block_k = 64 if is_half(pair) and is_aligned(pair) else 32
    blocks = cdiv(pair.rows, block_t)
    parts = norms.new_empty((pair.batch, pair.groups * blocks * (blocks + 1) // 2))
    a_error, g_error = _relative_errors(pair, block_k, torch.float32)
    warps = 8 if block_t == 64 and block_k == 32 else 4  # Four would spill on an A100.
    _gram_kernel.launch(
        parts.numel(), parts, a, g, norms, pair.groups, pair.rows, a_error, g_error, block_t, block_k, num_warps=warps
    )
    return add_allowance(parts, norms, slack(pair.rows, torch.float32))


@Kernel
def _gram_kernel(
    parts: Value,
    a: Value,
    g: Value,
    norms: Value,
    groups: Value,
    rows: Value,
    a_error: Value,
    g_error: Value,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Sum one tile on or below the diagonal, with a bound on its rounding error."""
    blocks = tl.cdiv(rows, BLOCK_T)
    tiles = blocks * (blocks + 1) // 2
    matrix, i, j = tl.program_id(0) // tiles, 0, tl.program_id(0) % tiles
    while j > i:
        i += 1
        j -= i
    s, t = i * BLOCK_T + tl.arange(0, BLOCK_T), j * BLOCK_T + tl.arange(0, BLOCK_T)
    a_gram = _negated_gram(a, matrix // groups, matrix % groups, s, t, rows, BLOCK_K)
    g_gram = _negated_gram(g, matrix // groups, matrix % groups, s, t, rows, BLOCK_K)

    norms += matrix.to(tl.int64) * 2 * rows
    terms = a_gram * g_gram
    terms += _largest_entries(norms, s, t, rows) * a_error * tl.abs(g_gram)
    terms += _largest_entries(norms + rows, s, t, rows) * g_error * tl.abs(a_gram)
    tl.store(parts + tl.program_id(0), tl.sum(tl.sum(terms, 1)) * tl.where(i == j, 1.0, 2.0))


@Kernel
def _negated_gram(
    x: Value, example: Value, group: Value, s: Value, t: Value, rows: Value, BLOCK_K: tl.constexpr
) -> Value:
    gram = tl.zeros((s.shape[0], t.shape[0]), tl.float32)
    for start in range(0, x[1], BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)
        left = load_tile(x, example, group, s, column, s < rows)
        right = load_tile(x, example, group, t, column, t < rows)
        # Triton would fold an addition into the tensor cores' accumulator, whose error grows with every column.
        gram -= multiply(left, tl.trans(right), tl.zeros_like(gram))
    return gram


@Kernel
def _largest_entries(norms: Value, s: Value, t: Value, rows: Value) -> Value:
    return tl.load(norms + s, s < rows, 0.0)[:, None] * tl.load(norms + t, t < rows, 0.0)[None, :]
