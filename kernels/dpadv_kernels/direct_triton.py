"""The kernel of `direct.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels.allowance import slack
from dpadv_kernels.allowance_triton import add_allowance, row_norms
from dpadv_kernels.backend import ENOUGH_PROGRAMS, OPTIONS
from dpadv_kernels.pairs import Pair
from dpadv_kernels.tiles_triton import (
    Operand,
    count_tiles,
    is_aligned,
    layer_key,
    load_tile,
    locate_tile,
    multiply,
    operands,
    precision_of,
    product_configs,
    rows_per_step,
    tile_addresses,
)
from dpadv_kernels.tuning_triton import Plan, best_config

_ROWS_WORTH_A_PROGRAM = 1024


def products(pair: Pair, tf32: bool) -> Tensor:
    """Return [B, groups × P, D]."""
    parts = _launch(pair, tf32, keep=True).view(pair.batch, -1, pair.groups * pair.outputs, pair.inputs)
    return parts.sum(1) if parts.shape[1] > 1 else parts.squeeze(1)


def sq_norms(pair: Pair, tf32: bool) -> Tensor:
    parts = _launch(pair, tf32, keep=False).view(pair.batch, -1)
    return add_allowance(parts, row_norms(pair, tf32), slack(pair.rows, torch.float32))


def _launch(pair: Pair, tf32: bool, keep: bool) -> Tensor:
    """Return, flat, each example's gradient in one or more parts if `keep`, or else each tile's squared norm."""

    def plan(constants: dict[str, Any]) -> Plan:
        tiles = pair.batch * count_tiles(pair, constants)
        if not keep:  # The rows are never split: these are then the very tiles that the weighted sum adds.
            return Plan(tiles, tiles)
        # Several programs share the rows of one tile, if there are too few tiles to fill the device.
        splits = max(1, min(ENOUGH_PROGRAMS // tiles, pair.rows // _ROWS_WORTH_A_PROGRAM))
        return Plan(tiles * splits, splits * entries)

    a, g = operands(pair, tf32)
    entries = pair.batch * pair.groups * pair.outputs * pair.inputs
    precision, aligned = precision_of(pair, tf32), is_aligned(pair)
    large = precision == "half" and aligned
    arguments = {"a": a, "g": g, "batch": pair.batch, "groups": pair.groups, "rows": pair.rows}
    arguments |= {"KEEP": keep, "PRECISION": precision, "BLOCK_T": rows_per_step(pair.rows, large)}
    configs, key = product_configs(pair.inputs, pair.outputs, large), (layer_key(pair, precision, aligned), keep)
    with torch.cuda.device_of(pair.a):
        config = best_config(
            _direct_kernel, configs, plan, arguments, device=pair.a.device, key=key, flops=2 * pair.rows * entries
        )
        programs, out_size = plan(config.kwargs)
        out = pair.a.new_empty(out_size, dtype=torch.float32)
        _direct_kernel[(programs,)](out=out, **arguments, **config.all_kwargs(), **OPTIONS)
    return out


@triton.jit(do_not_specialize=["batch"])
def _direct_kernel(
    out: tl.tensor,
    a: Operand,
    g: Operand,
    batch: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    KEEP: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """Compute one tile of one example's gradient, and store it or only its squared norm."""
    parts, part, group, d, p = locate_tile(a, g, groups, BLOCK_D, BLOCK_P)
    splits = parts // batch if KEEP else 1
    example = part // splits
    tile = tl.zeros((BLOCK_D, BLOCK_P), tl.float32)
    for step in range(part % splits, tl.cdiv(rows, BLOCK_T), splits):
        t = step * BLOCK_T + tl.arange(0, BLOCK_T)
        inputs = load_tile(a, example, group, t, d, t < rows)
        tile = multiply(tl.trans(inputs), load_tile(g, example, group, t, p, t < rows), tile, PRECISION)
    if KEEP:
        addresses, inside = tile_addresses(out, a, g, part * groups + group, d, p)
        tl.store(addresses, tile, inside)
    else:
        tl.store(out + tl.program_id(0), tl.sum(tl.sum(tile * tile, 1)))
