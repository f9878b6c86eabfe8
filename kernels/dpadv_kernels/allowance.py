"""What is added to a squared norm so that it bounds the rounded sum. The derivation is in docs/kernels.md."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dpadv_kernels.backend import Kernel, Value, block_size, cdiv, uses_triton
from dpadv_kernels.dense import sum_run
from dpadv_kernels.pairs import Pair, Window, gradient_rows, make_pair, padded_pixels, slide
from dpadv_kernels.precision import result_dtype, sum_of_squares
from dpadv_kernels.tiles import (
    Operand,
    load_tile,
    operands,
)

if TYPE_CHECKING:
    import triton.language as tl


def rounding_allowance(a: Tensor, g: Tensor, window: Window | None = None) -> Tensor:
    """Return [B]: κ (Σₜ ‖aₜ‖ ‖gₜ‖)², summed over groups. It is not finite if a row's square is not."""
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros(pair.batch, dtype=result_dtype(a, g))
    if uses_triton(a, g):
        return add_allowance(None, row_norms(pair, *operands(pair)), 1.0)
    return kappa(result_dtype(a, g)) * sq_mass_torch(pair)


def kappa(dtype: torch.dtype) -> float:
    return 8 * torch.finfo(dtype).eps


def slack(rows: int, dtype: torch.dtype) -> float:
    """Multiplies a squared norm, to cover the part of a long sum's rounding error that lies along the gradient."""
    error = min(rows + 2, 128) * torch.finfo(dtype).eps
    return 1 + error**2 / kappa(dtype)


def underflow_floor(width: int, dtype: torch.dtype) -> float:
    """Added to a row's squared norm, so that squares which flush to zero cannot hide a gradient."""
    return width * torch.finfo(dtype).tiny / kappa(dtype)


def sq_mass_torch(pair: Pair) -> Tensor:
    """Return [B]: the squared norm that each gradient would have if none of its terms cancelled."""
    dtype = result_dtype(pair.a, pair.g)
    if pair.window:
        pixels = sum_of_squares(pair.a.unflatten(2, (pair.groups, -1)).movedim(3, -1), dtype)  # [B, V, groups, *in]
        a = _window_sums(padded_pixels(pixels, pair.window, dtype), pair.window).reshape(pair.batch, pair.groups, -1)
    else:
        a = sum_of_squares(pair.a, dtype).unsqueeze(1)
    g = sum_of_squares(gradient_rows(pair), dtype)  # [B, groups, T], as is a
    a.add_(underflow_floor(pair.inputs, dtype)).sqrt_()
    g.add_(underflow_floor(pair.outputs, dtype)).sqrt_()
    return (a * g).sum(-1).square_().sum(-1)


def _window_sums(padded: Tensor, window: Window) -> Tensor:
    """Sum each patch, one axis at a time."""
    for axis in range(len(window.kernel_size)):
        padded = functools.reduce(torch.add, slide(padded, window, axis).unbind(-1))
    return padded


def row_norms(pair: Pair, a: Operand, g: Operand) -> Tensor:
    """Return [B, groups, 2, T]: the norms of the rows of a, then of g."""
    norms = pair.a.new_empty((pair.batch, pair.groups, 2, pair.rows), dtype=torch.float32)
    block_d, block_p = block_size(pair.inputs, 1, 256), block_size(pair.outputs, 1, 256)
    block_t = min(2048 // max(block_d, block_p), 128)
    floors = [underflow_floor(width, torch.float32) for width in (pair.inputs, pair.outputs)]
    programs = cdiv(pair.batch * pair.rows, block_t) * pair.groups
    _row_norms_kernel.launch(
        programs, norms, a, g, pair.batch, pair.groups, pair.rows, *floors, block_t, block_d, block_p
    )
    return norms


def add_allowance(parts: Tensor | None, norms: Tensor, scale: float, copies: float = 0) -> Tensor:
    """Return [B]: scale × (the sum of each row of `parts` + (κ + copies) × the squared mass of `row_norms`)."""
    batch, groups, _, rows = norms.shape
    out = norms.new_empty(batch)
    block_g = block_size(groups, 1, 64)
    count = 0 if parts is None else parts.shape[1]
    weight = kappa(torch.float32) + copies
    _total_kernel.launch(
        batch, out, out if parts is None else parts, count, norms, groups, rows, weight, scale, block_g, 1024 // block_g
    )
    return out


@Kernel
def _row_norms_kernel(
    norms: Value,
    a: Value,
    g: Value,
    batch: Value,
    groups: Value,
    rows: Value,
    a_floor: Value,
    g_floor: Value,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    group = tl.program_id(0) % groups
    index = (tl.program_id(0) // groups).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    example, row = index // rows, (index % rows).to(tl.int32)
    wanted = example < batch
    norms += (example * groups + group) * 2 * rows + row
    tl.store(norms, tl.sqrt_rn(_row_squares(a, example, group, row, wanted, BLOCK_D) + a_floor), wanted)
    tl.store(norms + rows, tl.sqrt_rn(_row_squares(g, example, group, row, wanted, BLOCK_P) + g_floor), wanted)


@Kernel
def _row_squares(x: Value, example: Value, group: Value, row: Value, wanted: Value, BLOCK: tl.constexpr) -> Value:
    squares = tl.zeros((row.shape[0], BLOCK), tl.float32)
    for start in range(0, x[1], BLOCK):
        tile = load_tile(x, example, group, row, start + tl.arange(0, BLOCK), wanted).to(tl.float32)
        squares += tile * tile
    return tl.sum(squares, 1)


@Kernel
def _total_kernel(
    out: Value,
    parts: Value,
    count: Value,
    norms: Value,
    groups: Value,
    rows: Value,
    weight: Value,
    scale: Value,
    BLOCK_G: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    example = tl.program_id(0).to(tl.int64)
    sq_mass = 0.0
    for first_group in range(0, groups, BLOCK_G):
        group = first_group + tl.arange(0, BLOCK_G)[:, None]
        mass = tl.zeros((BLOCK_G, BLOCK_T), tl.float32)
        for first_row in range(0, rows, BLOCK_T):
            row = first_row + tl.arange(0, BLOCK_T)[None, :]
            at, inside = norms + (example * groups + group) * 2 * rows + row, (group < groups) & (row < rows)
            mass += tl.load(at, inside, 0.0) * tl.load(at + rows, inside, 0.0)
        masses = tl.sum(mass, 1)
        sq_mass += tl.sum(masses * masses)
    tl.store(out + example, scale * (sum_run(parts + example * count, count) + weight * sq_mass))
