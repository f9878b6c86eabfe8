"""The kernel of `gram.py`."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels.allowance import slack, underflow_floor
from dpadv_kernels.allowance_triton import add_allowance, row_norms
from dpadv_kernels.backend import OPTIONS, block_size, cdiv
from dpadv_kernels.pairs import Pair
from dpadv_kernels.tiles_triton import Operand, is_aligned, layer_key, load_tile, multiply, operands, precision_of
from dpadv_kernels.tuning_triton import Plan, best_config

# The error bound allows a product 64 columns at most, and counts products as if each had only this many.
FEWEST_COLUMNS = 32


@functools.cache
def _configs(block_t: int, large: bool) -> tuple[triton.Config, ...]:
    """Return the configs to try, the default first. Only aligned 16-bit operands leave room for `large` ones."""
    choices = [(64, 3), (64, 4), (32, 4)] if large else [(32, 3), (32, 4)]
    warps = 8 if block_t == 64 and not large else 4  # Four would spill on an A100.
    return tuple(triton.Config({"BLOCK_K": k}, num_warps=warps, num_stages=stages) for k, stages in choices)


def sq_norms(pair: Pair, tf32: bool, a_error: float, g_error: float) -> Tensor:
    """The errors bound an entry of each Gram matrix, as a share of the product of its two rows' norms."""
    if pair.rows == 1:
        return add_allowance(None, row_norms(pair, tf32), 1.0, copies=1)
    a, g = operands(pair, tf32)
    precision, aligned = precision_of(pair, tf32), is_aligned(pair)
    block_t = block_size(pair.rows, 16, 64)
    blocks = cdiv(pair.rows, block_t)
    tiles = pair.batch * pair.groups * blocks * (blocks + 1) // 2
    # The kernel writes each tile's sum, and after those the rows' norms.
    plan = Plan(tiles, tiles + pair.batch * pair.groups * 2 * pair.rows)
    arguments = {
        "a": a,
        "g": g,
        "groups": pair.groups,
        "rows": pair.rows,
        "a_error": a_error,
        "g_error": g_error,
        "a_floor": underflow_floor(pair.inputs, torch.float32),
        "g_floor": underflow_floor(pair.outputs, torch.float32),
        "PRECISION": precision,
        "BLOCK_T": block_t,
    }
    configs, key = _configs(block_t, precision == "half" and aligned), layer_key(pair, precision, aligned)
    flops = 2 * tiles * block_t**2 * (pair.inputs + pair.outputs)
    with torch.cuda.device_of(pair.a):
        config = best_config(
            _gram_kernel, configs, lambda _: plan, arguments, device=pair.a.device, key=key, flops=flops
        )
        out = pair.a.new_empty(plan.out_size, dtype=torch.float32)
        _gram_kernel[(tiles,)](out=out, **arguments, **config.all_kwargs(), **OPTIONS)
    parts, norms = out[:tiles].view(pair.batch, -1), out[tiles:].view(pair.batch, pair.groups, 2, pair.rows)
    return add_allowance(parts, norms, slack(pair.rows, torch.float32))


@triton.jit
def _gram_kernel(
    out: tl.tensor,
    a: Operand,
    g: Operand,
    groups: tl.tensor,
    rows: tl.tensor,
    a_error: tl.tensor,
    g_error: tl.tensor,
    a_floor: tl.tensor,
    g_floor: tl.tensor,
    PRECISION: tl.constexpr,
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
    example, group = matrix // groups, matrix % groups
    s, t = i * BLOCK_T + tl.arange(0, BLOCK_T), j * BLOCK_T + tl.arange(0, BLOCK_T)
    a_gram, a_s, a_t = _negated_gram(a, example, group, s, t, rows, a_floor, PRECISION, BLOCK_K)
    g_gram, g_s, g_t = _negated_gram(g, example, group, s, t, rows, g_floor, PRECISION, BLOCK_K)

    terms = a_gram * g_gram
    terms += a_s[:, None] * a_t[None, :] * a_error * tl.abs(g_gram)
    terms += g_s[:, None] * g_t[None, :] * g_error * tl.abs(a_gram)
    tl.store(out + tl.program_id(0), tl.sum(tl.sum(terms, 1)) * tl.where(i == j, 1.0, 2.0))
    if i == j:
        norms = out + tl.num_programs(0) + matrix.to(tl.int64) * 2 * rows + s
        tl.store(norms, a_s, s < rows)
        tl.store(norms + rows, g_s, s < rows)


@triton.jit
def _negated_gram(
    x: Operand,
    example: tl.tensor,
    group: tl.tensor,
    s: tl.tensor,
    t: tl.tensor,
    rows: tl.tensor,
    floor: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return -xₛxₜᵀ, and the norms of rows s and of rows t, all from one read of x."""
    gram = tl.zeros((s.shape[0], t.shape[0]), tl.float32)
    s_squares, t_squares = tl.zeros(s.shape, tl.float32), tl.zeros(t.shape, tl.float32)
    for start in range(0, x.width, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)
        left = load_tile(x, example, group, s, column, s < rows)
        right = load_tile(x, example, group, t, column, t < rows)
        # Triton would fold an addition into the tensor cores' accumulator, whose error grows with every column.
        gram -= multiply(left, tl.trans(right), tl.zeros_like(gram), PRECISION)
        s_squares += tl.sum(left.to(tl.float32) * left.to(tl.float32), 1)
        t_squares += tl.sum(right.to(tl.float32) * right.to(tl.float32), 1)
    return gram, tl.sqrt(s_squares + floor), tl.sqrt(t_squares + floor)
