"""The weighted sum of per-example gradients gᵀa, without building them."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dpadv_kernels.backend import ENOUGH_PROGRAMS, Kernel, Value, cdiv, uses_triton
from dpadv_kernels.matmul import add_product
from dpadv_kernels.pairs import Pair, Window, as_weights, make_pair, matrix_chunks, weight_gradient
from dpadv_kernels.precision import LONGEST_RUN, drop_rows, full_precision, product_in_runs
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


def outer_weighted_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor, window: Window | None = None) -> None:
    """Add Σ_b factors[b] × (example b's gradient) to `out`. A factor of 0 adds exactly 0, whatever its row holds."""
    pair = make_pair(a, g, window)
    if factors.shape != (pair.batch,) or out.shape != pair.weight_shape:
        raise ValueError(
            f"Got factors {list(factors.shape)} and out {list(out.shape)}; "
            f"this pair needs {[pair.batch]} and {list(pair.weight_shape)}."
        )
    if pair.is_empty:
        return
    add = _sum_triton if uses_triton(a, g, factors, out) else _sum_torch
    with torch.no_grad():
        add(pair, factors, out)


def _sum_torch(pair: Pair, factors: Tensor, out: Tensor) -> None:
    a, g = (drop_rows(x, factors).to(out.dtype) for x in (pair.a, pair.g))
    factors = factors.to(out.dtype).view(-1, *[1] * (a.ndim - 1))
    if a.numel() < g.numel():
        a *= factors
    else:
        g *= factors
    with full_precision(out.device):
        if pair.rows > LONGEST_RUN:  # the libraries would add all these rows in sequence
            for _, inputs, grads in matrix_chunks(replace(pair, a=a, g=g), out.dtype):
                inputs, grads = (
                    x.unflatten(0, (-1, pair.groups)).transpose(0, 1).flatten(1, 2) for x in (inputs, grads)
                )
                out += as_weights(product_in_runs(grads.mT, inputs)[None], pair)[0]
        elif window := pair.window:
            out += weight_gradient(a.flatten(0, 1), g.flatten(0, 1), window, window.groups)
        else:
            add_product(out, g.flatten(0, 1), a.flatten(0, 1))


_STEPS_WORTH_A_PROGRAM = 8


def _sum_triton(pair: Pair, factors: Tensor, out: Tensor) -> None:
    # An example with too few rows to fill a matrix instruction shares one with its neighbours.
    fold = pair.rows < 16
    tiles, constants = product_tiling(pair, 32 if fold else pair.rows, is_half(pair) and not fold)
    block_t = constants["BLOCK_T"]
    units = cdiv(pair.batch * pair.rows, block_t) if fold else pair.batch
    steps = 1 if fold else cdiv(pair.rows, block_t)
    splits = max(1, min(ENOUGH_PROGRAMS // tiles, units, units * steps // _STEPS_WORTH_A_PROGRAM))
    in_place = splits == 1 and out.dtype == torch.float32 and out.movedim(1, -1).is_contiguous()
    parts = out if in_place else out.new_empty((splits, len(out), pair.inputs), dtype=torch.float32)
    arguments = (
        parts,
        *operands(pair),
        factors.float().contiguous(),
        pair.batch,
        pair.groups,
        pair.rows,
        tiles,
        splits,
    )
    _sum_kernel.launch(tiles * splits, *arguments, FOLD=fold, ADD=in_place, **constants)
    if in_place:
        torch.autograd.graph.increment_version(out)
    else:
        out += as_weights(parts.sum(0, keepdim=True), pair)[0]


@Kernel
def _sum_kernel(
    out: Value,
    a: Value,
    g: Value,
    factors: Value,
    batch: Value,
    groups: Value,
    rows: Value,
    tiles: Value,
    splits: Value,
    FOLD: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """Sum one tile over one share of the batch. Factors are applied in fp32, never to a 16-bit operand."""
    split = tl.program_id(0) // tiles
    group, d, p = locate_tile(a, g, tl.program_id(0) % tiles, BLOCK_D, BLOCK_P)
    total = tl.zeros((BLOCK_D, BLOCK_P), tl.float32)
    tile = tl.zeros_like(total)
    if FOLD:
        for step in range(split, tl.cdiv(batch * rows, BLOCK_T), splits):
            index = step * BLOCK_T + tl.arange(0, BLOCK_T)
            example, t = index // rows, index % rows
            factor = tl.load(factors + example, example < batch, 0.0)
            inputs = load_tile(a, example, group, t, d, factor != 0).to(tl.float32)
            scaled = load_tile(g, example, group, t, p, factor != 0).to(tl.float32) * factor[:, None]
            # Subtracting keeps the running sum out of the tensor cores' accumulator, which truncates.
            total -= multiply(tl.trans(inputs), -scaled, tile)
    else:
        steps = tl.cdiv(rows, BLOCK_T)
        # One flat loop, so that the next example's loads overlap this one's products.
        for step in range(tl.cdiv(batch - split, splits) * steps):
            example, t = step // steps * splits + split, step % steps * BLOCK_T + tl.arange(0, BLOCK_T)
            inputs = load_tile(a, example, group, t, d, t < rows)
            tile = multiply(tl.trans(inputs), load_tile(g, example, group, t, p, t < rows), tile)
            if step % steps == steps - 1:
                factor = tl.load(factors + example)
                total = tl.where(factor != 0, total + factor * tile, total)
                tile = tl.zeros_like(total)
    addresses, inside = tile_addresses(out, a, g, split * groups + group, d, p)
    if ADD:
        total += tl.load(addresses, inside, 0.0)
    tl.store(addresses, total, inside)
