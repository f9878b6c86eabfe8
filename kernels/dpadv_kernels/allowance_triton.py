"""The kernels of `allowance.py`: a pair's row norms, and the sum that ends each of its norm ops."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels.allowance import kappa, underflow_floor
from dpadv_kernels.backend import OPTIONS, block_size, cdiv
from dpadv_kernels.dense_triton import sum_run
from dpadv_kernels.pairs import Pair
from dpadv_kernels.tiles_triton import Operand, load_tile, operands


def row_norms(pair: Pair, tf32: bool) -> Tensor:
    """Return [B, groups, 2, T]: the norms of the rows of a, then of g."""
    a, g = operands(pair, tf32)
    norms = pair.a.new_empty((pair.batch, pair.groups, 2, pair.rows), dtype=torch.float32)
    block_d, block_p = block_size(pair.inputs, 1, 256), block_size(pair.outputs, 1, 256)
    block_t = min(2048 // max(block_d, block_p), 128)
    with torch.cuda.device_of(norms):
        _row_norms_kernel[(cdiv(pair.batch * pair.rows, block_t) * pair.groups,)](
            norms=norms,
            a=a,
            g=g,
            batch=pair.batch,
            groups=pair.groups,
            rows=pair.rows,
            a_floor=underflow_floor(pair.inputs, torch.float32),
            g_floor=underflow_floor(pair.outputs, torch.float32),
            BLOCK_T=block_t,
            BLOCK_D=block_d,
            BLOCK_P=block_p,
            **OPTIONS,
        )
    return norms


@triton.jit(do_not_specialize=["batch"])
def _row_norms_kernel(
    norms: tl.tensor,
    a: Operand,
    g: Operand,
    batch: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    a_floor: tl.tensor,
    g_floor: tl.tensor,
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


@triton.jit
def _row_squares(
    x: Operand, example: tl.tensor, group: tl.tensor, row: tl.tensor, wanted: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    squares = tl.zeros((row.shape[0], BLOCK), tl.float32)
    for start in range(0, x.width, BLOCK):
        tile = load_tile(x, example, group, row, start + tl.arange(0, BLOCK), wanted).to(tl.float32)
        squares += tile * tile
    return tl.sum(squares, 1)


def add_allowance(parts: Tensor | None, norms: Tensor, scale: float, copies: float = 0) -> Tensor:
    """Return [B]: scale × (the sum of each row of `parts` + (κ + copies) × the squared mass of `row_norms`)."""
    batch, groups, _, rows = norms.shape
    out = norms.new_empty(batch)
    block_g = block_size(groups, 1, 64)
    with torch.cuda.device_of(out):
        _total_kernel[(batch,)](
            out=out,
            parts=out if parts is None else parts,
            count=0 if parts is None else parts.shape[1],
            norms=norms,
            groups=groups,
            rows=rows,
            weight=kappa(torch.float32) + copies,
            scale=scale,
            BLOCK_G=block_g,
            BLOCK_T=1024 // block_g,
            **OPTIONS,
        )
    return out


@triton.jit(do_not_specialize=["count", "rows"])
def _total_kernel(
    out: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    norms: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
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
