"""The kernel of `outer_sum.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels.backend import ENOUGH_PROGRAMS, OPTIONS, cdiv
from dpadv_kernels.pairs import Pair, as_weights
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
    round_to_tf32,
    rows_per_step,
    tile_addresses,
)
from dpadv_kernels.tuning_triton import Plan, best_config

_STEPS_WORTH_A_PROGRAM = 8


def weighted_sum(pair: Pair, factors: Tensor, out: Tensor, tf32: bool) -> None:
    # An example with too few rows to fill a matrix instruction shares one with its neighbours.
    fold = pair.rows < 16
    precision, aligned = precision_of(pair, tf32), is_aligned(pair)
    large = precision == "half" and aligned and not fold
    block_t = 32 if fold else rows_per_step(pair.rows, large)
    units = cdiv(pair.batch * pair.rows, block_t) if fold else pair.batch
    steps = units if fold else units * cdiv(pair.rows, block_t)

    def plan(constants: dict[str, Any]) -> Plan:
        # The batch is split between programs, if there are too few tiles to fill the device.
        tiles = count_tiles(pair, constants)
        splits = max(1, min(ENOUGH_PROGRAMS // tiles, units, steps // _STEPS_WORTH_A_PROGRAM))
        return Plan(tiles * splits, out.numel() * splits)

    a, g = operands(pair, tf32)
    arguments = {"a": a, "g": g, "batch": pair.batch, "groups": pair.groups, "rows": pair.rows, "ADD": False}
    arguments |= {"factors": factors.float().contiguous(), "FOLD": fold, "PRECISION": precision, "BLOCK_T": block_t}
    configs, key = product_configs(pair.inputs, pair.outputs, large), (layer_key(pair, precision, aligned), fold)
    flops = 2 * pair.batch * pair.rows * out.numel()
    with torch.cuda.device_of(out):
        config = best_config(_sum_kernel, configs, plan, arguments, device=out.device, key=key, flops=flops)
        programs, size = plan(config.kwargs)
        in_place = size == out.numel() and out.dtype == torch.float32 and out.movedim(1, -1).is_contiguous()
        parts = out if in_place else out.new_empty(size, dtype=torch.float32)
        _sum_kernel[(programs,)](out=parts, **arguments | {"ADD": in_place}, **config.all_kwargs(), **OPTIONS)
    if in_place:
        torch.autograd.graph.increment_version(out)
    else:
        out += as_weights(parts.view(-1, out.numel()).sum(0, keepdim=True), pair)[0]


@triton.jit(do_not_specialize=["batch"])
def _sum_kernel(
    out: tl.tensor,
    a: Operand,
    g: Operand,
    factors: tl.tensor,
    batch: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    ADD: tl.constexpr,
    FOLD: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """Sum one tile over one share of the batch. Factors are applied in fp32, never to a 16-bit operand."""
    splits, split, group, d, p = locate_tile(a, g, groups, BLOCK_D, BLOCK_P)
    total = tl.zeros((BLOCK_D, BLOCK_P), tl.float32)
    if FOLD:
        for step in range(split, tl.cdiv(batch * rows, BLOCK_T), splits):
            index = step * BLOCK_T + tl.arange(0, BLOCK_T)
            example, t = index // rows, index % rows
            factor = tl.load(factors + example, example < batch, 0.0)
            inputs = load_tile(a, example, group, t, d, factor != 0).to(tl.float32)
            scaled = load_tile(g, example, group, t, p, factor != 0).to(tl.float32) * factor[:, None]
            # Subtracting keeps the running sum out of the tensor cores' accumulator, which truncates.
            total -= _multiply_scaled(tl.trans(inputs), -scaled, PRECISION)
    else:
        steps = tl.cdiv(rows, BLOCK_T)
        tile = tl.zeros_like(total)
        # One flat loop, so that the next example's loads overlap this one's products.
        for step in range(tl.cdiv(batch - split, splits) * steps):
            example, t = step // steps * splits + split, step % steps * BLOCK_T + tl.arange(0, BLOCK_T)
            inputs = load_tile(a, example, group, t, d, t < rows)
            tile = multiply(tl.trans(inputs), load_tile(g, example, group, t, p, t < rows), tile, PRECISION)
            if step % steps == steps - 1:
                factor = tl.load(factors + example)
                total = tl.where(factor != 0, total + factor * tile, total)
                tile = tl.zeros_like(total)
    addresses, inside = tile_addresses(out, a, g, split * groups + group, d, p)
    if ADD:
        total += tl.load(addresses, inside, 0.0)
    tl.store(addresses, total, inside)


@triton.jit
def _multiply_scaled(inputs: tl.tensor, scaled: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return inputs @ scaled. The factor has filled all 24 bits of `scaled`, so one TF32 product cannot hold it."""
    if PRECISION == "tf32x3":
        product = tl.dot(inputs, scaled, input_precision="tf32x3")
    else:
        high = round_to_tf32(scaled)
        product = tl.dot(inputs, scaled - high, input_precision="tf32")
        product = tl.dot(inputs, high, product, input_precision="tf32")
    return product
