"""Per-example gradients gᵀa computed outright, at T D P operations an example: kept, or reduced to their norms."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dpadv_kernels.allowance import add_allowance, kappa, row_norms, slack, sq_mass_torch
from dpadv_kernels.backend import ENOUGH_PROGRAMS, Kernel, Value, uses_triton
from dpadv_kernels.pairs import (
    FEW_CHANNELS,
    Pair,
    Window,
    as_weights,
    chunk_size,
    make_pair,
    matrix_chunks,
    weight_gradient,
)
from dpadv_kernels.precision import full_precision, product_in_runs, result_dtype, sum_of_squares
from dpadv_kernels.tiles import (
    is_half,
    load_tile,
    locate_tile,
    multiply,
    operands,
    product_tiling,
    tile_addresses,
)

if TYPE_CHECKING:
    import triton.language as tl


def outer_products(a: Tensor, g: Tensor, window: Window | None = None) -> Tensor:
    """Return the per-example gradients, [B, *weight shape]; a convolution's are channels-last."""
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros((pair.batch, *pair.weight_shape), dtype=result_dtype(a, g))
    return as_weights(_products_triton(pair), pair) if uses_triton(a, g) else _products_torch(pair)


def direct_sq_norms(a: Tensor, g: Tensor, window: Window | None = None) -> Tensor:
    """Return [B]: each example's squared gradient norm, raised just enough to bound what the weighted sum adds."""
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros(pair.batch, dtype=result_dtype(a, g))
    return _sq_norms_triton(pair) if uses_triton(a, g) else _sq_norms_torch(pair)


def _products_torch(pair: Pair) -> Tensor:
    dtype = result_dtype(pair.a, pair.g)
    if pair.window and _can_group(pair, dtype):
        return _grouped_products(pair, pair.window)
    products = pair.a.new_empty((pair.batch, pair.groups, pair.outputs, pair.inputs), dtype=dtype)
    with full_precision(products.device):
        for examples, a, g in matrix_chunks(pair, dtype):
            torch.bmm(g.mT, a, out=products[examples].flatten(0, 1))
    return as_weights(products.flatten(1, 2), pair)


_WORTH_GROUPING = 100  # Rows. With fewer, writing the result takes longer than computing it, and bmm writes it once.


def _can_group(pair: Pair, dtype: torch.dtype) -> bool:
    """Against im2col and bmm, oneDNN's grouped convolution took half the time with AVX-512 and as long with AVX2."""
    vectors = torch.backends.cpu.get_cpu_capability()
    return (
        pair.a.device.type == "cpu"
        and dtype == torch.float32
        and pair.rows >= _WORTH_GROUPING
        and pair.inputs > pair.weight_shape[1]  # a 1×1 kernel needs no im2col
        and (vectors == "AVX512" or (vectors == "AVX2" and pair.weight_shape[1] >= FEW_CHANNELS))
    )


def _grouped_products(pair: Pair, window: Window) -> Tensor:
    """Lay a few examples side by side as the groups of one convolution, whose weight gradient is then all of theirs."""

    def side_by_side(images: Tensor) -> Tensor:  # [n, V, C, *size] to [V, n × C, *size], channels last
        return images.movedim((0, 2), (-2, -1)).contiguous().float().flatten(-2).movedim(-1, 1)

    size = chunk_size(pair, 4 * (pair.a[0].numel() + pair.g[0].numel() + math.prod(pair.weight_shape)))
    products = as_weights(pair.a.new_empty((pair.batch, math.prod(pair.weight_shape)), dtype=torch.float32), pair)
    with full_precision(products.device):
        for a, g, out in zip(pair.a.split(size), pair.g.split(size), products.split(size), strict=True):
            out.flatten(0, 1).copy_(weight_gradient(side_by_side(a), side_by_side(g), window, len(a) * pair.groups))
    return products


def _sq_norms_torch(pair: Pair) -> Tensor:
    dtype = result_dtype(pair.a, pair.g)
    sq_norms = kappa(dtype) * sq_mass_torch(pair)
    size = pair.outputs * pair.inputs
    with full_precision(sq_norms.device):
        for examples, a, g in matrix_chunks(pair, dtype, scratch=size):
            sq_norms[examples].add_(sum_of_squares(product_in_runs(g.mT, a).view(-1, pair.groups * size), dtype))
    return sq_norms.mul_(slack(pair.rows, dtype))


_ROWS_WORTH_A_PROGRAM = 1024


def _products_triton(pair: Pair) -> Tensor:
    tiles, constants = product_tiling(pair, pair.rows, is_half(pair))
    # Several programs share the rows of one tile, if there are too few tiles to fill the device.
    splits = max(1, min(ENOUGH_PROGRAMS // (pair.batch * tiles), pair.rows // _ROWS_WORTH_A_PROGRAM))
    parts = pair.a.new_empty((pair.batch, splits, pair.groups * pair.outputs, pair.inputs), dtype=torch.float32)
    _direct_kernel.launch(
        pair.batch * splits * tiles,
        parts,
        *operands(pair),
        pair.groups,
        pair.rows,
        tiles,
        splits,
        KEEP=True,
        **constants,
    )
    return parts.sum(1) if splits > 1 else parts.squeeze(1)


def _sq_norms_triton(pair: Pair) -> Tensor:
    a, g = operands(pair)
    tiles, constants = product_tiling(pair, pair.rows, is_half(pair))
    parts = pair.a.new_empty((pair.batch, tiles), dtype=torch.float32)
    # The rows are never split: these are then the very tiles that the weighted sum adds, rounding and all.
    _direct_kernel.launch(parts.numel(), parts, a, g, pair.groups, pair.rows, tiles, 1, KEEP=False, **constants)
    return add_allowance(parts, row_norms(pair, a, g), slack(pair.rows, torch.float32))


@Kernel
def _direct_kernel(
    out: Value,
    a: Value,
    g: Value,
    groups: Value,
    rows: Value,
    tiles: Value,
    splits: Value,
    KEEP: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """Compute one tile of one example's gradient, and store it or only its squared norm."""
    part = tl.program_id(0) // tiles
    example = part // splits
    group, d, p = locate_tile(a, g, tl.program_id(0) % tiles, BLOCK_D, BLOCK_P)
    tile = tl.zeros((BLOCK_D, BLOCK_P), tl.float32)
    for step in range(part % splits, tl.cdiv(rows, BLOCK_T), splits):
        t = step * BLOCK_T + tl.arange(0, BLOCK_T)
        inputs = load_tile(a, example, group, t, d, t < rows)
        tile = multiply(tl.trans(inputs), load_tile(g, example, group, t, p, t < rows), tile)
    if KEEP:
        addresses, inside = tile_addresses(out, a, g, part * groups + group, d, p)
        tl.store(addresses, tile, inside)
    else:
        tl.store(out + tl.program_id(0), tl.sum(tl.sum(tile * tile, 1)))
