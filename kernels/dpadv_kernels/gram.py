"""Per-example norms from Gram matrices: ‖gᵀa‖² = Σ (a aᵀ) ∘ (g gᵀ), at T² (D + P) operations an example."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dpadv_kernels.allowance import add_allowance, kappa, row_norms, sq_mass_torch
from dpadv_kernels.backend import Kernel, Value, block_size, cdiv, uses_triton
from dpadv_kernels.pairs import Pair, Window, make_pair, matrix_chunks
from dpadv_kernels.precision import result_dtype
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
    """Return [B]: each example's squared gradient norm plus its rounding allowance."""
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros(pair.batch, dtype=result_dtype(a, g))
    return _gram_triton(pair) if uses_triton(a, g) else _gram_torch(pair)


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


def _gram_triton(pair: Pair) -> Tensor:
    a, g = operands(pair)
    norms = row_norms(pair, a, g)
    if pair.rows == 1:
        return add_allowance(None, norms, copies=1)
    block_t = block_size(pair.rows, 16, 64)
    block_k = 64 if is_half(pair) and is_aligned(pair) else 32
    blocks = cdiv(pair.rows, block_t)
    parts = norms.new_empty((pair.batch, pair.groups * blocks * (blocks + 1) // 2))
    # In units of 2⁻²⁴: 128 for one matrix instruction's chunk, 1 for each chunk added, 64 for the sum of the terms.
    a_error = (128 + cdiv(pair.inputs, block_k) + 64) * 2.0**-24
    g_error = (128 + cdiv(pair.outputs, block_k)) * 2.0**-24
    _gram_kernel.launch(
        parts.numel(), parts, a, g, norms, pair.groups, pair.rows, a_error, g_error, block_t, block_k, num_stages=3
    )
    return add_allowance(parts, norms)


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
