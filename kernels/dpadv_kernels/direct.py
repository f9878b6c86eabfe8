"""Per-example gradients gᵀa computed outright, at T D P operations an example: kept, or reduced to their norms."""

from __future__ import annotations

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
    gradient_rows,
    make_pair,
    matrix_chunks,
    padded_pixels,
    patches,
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
    if pair.window and _can_shift(pair):
        return _shifted_products(pair, pair.window, dtype)
    products = pair.a.new_empty((pair.batch, pair.groups, pair.outputs, pair.inputs), dtype=dtype)
    with full_precision(products.device):
        for examples, a, g in matrix_chunks(pair, dtype):
            torch.bmm(g.mT, a, out=products[examples].flatten(0, 1))
    return as_weights(products.flatten(1, 2), pair)


_WORTH_SHIFTING = 256  # Rows. Against plain im2col, 3×3 kernels took 0.77 of the time at 32×32, and 1.15 at 8×8.


def _can_shift(pair: Pair) -> bool:
    return (
        pair.window is not None
        and pair.a.device.type == "cpu"
        and pair.groups == pair.a.shape[1] == pair.window.stride[0] == 1
        and pair.window.kernel_size[0] > 1
        and pair.weight_shape[1] >= FEW_CHANNELS
        and pair.rows >= _WORTH_SHIFTING
    )


def _shifted_products(pair: Pair, window: Window, dtype: torch.dtype) -> Tensor:
    """Copy patches along all axes but the first, whose taps are then overlapping views of that one copy."""
    taps, gap = window.kernel_size[0], window.dilation[0]
    strips = patches(padded_pixels(pair.a, window, dtype), window, first_axis=1)[:, 0, 0]
    width = pair.inputs // taps
    size = chunk_size(pair, (strips[0].numel() + pair.outputs * (pair.rows + pair.inputs)) * dtype.itemsize)
    buffer = strips.new_empty((size, *strips.shape[1:]))
    shifted = buffer.as_strided((taps, size, pair.rows, width), (buffer.stride(1) * gap, buffer.stride(0), width, 1))
    gradients = gradient_rows(pair)[:, 0].to(dtype).mT
    products = strips.new_empty((pair.batch, pair.outputs, taps, width))
    with full_precision(products.device):
        for strip, g, out in zip(strips.split(size), gradients.split(size), products.split(size), strict=True):
            buffer[: len(strip)] = strip
            torch.stack([torch.bmm(g, rows) for rows in shifted[:, : len(strip)]], 2, out=out)
    return as_weights(products, pair)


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
