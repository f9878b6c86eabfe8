"""The kernel of `noise.py`, and the parts of it that the fused step shares."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels import chacha
from dpadv_kernels.backend import OPTIONS
from dpadv_kernels.chacha_triton import BLOCK_WORDS, RUN_BLOCKS, device_lane
from dpadv_kernels.layout import memory_order
from dpadv_kernels.noise import count_tiles
from dpadv_kernels.table_triton import find_row, make_table

HALF = tl.constexpr(chacha.RUN_WORDS)
_TURN = tl.constexpr(2 * math.pi)
_SIZE, _SUM, _COLUMNS = map(tl.constexpr, range(3))  # A row of the table.


def add_noise(sums: Sequence[Tensor], state: Tensor, std: float, scale: float) -> None:
    ordered = [total.permute(memory_order(total)) for total in sums]
    packed = [total.contiguous().float() for total in ordered]
    launch_over_tiles(_add_noise_kernel, [(total,) for total in packed], state, std=std, scale=scale)
    for total, result in zip(ordered, packed, strict=True):
        if result is not total:
            total.copy_(result)


def launch_over_tiles(kernel: Any, rows: Sequence[Sequence[Tensor]], state: Tensor, **arguments: Any) -> None:
    """Launch a program for each tile of noise, with a table of (size, *addresses) for each row of packed tensors."""
    tiles = [count_tiles(row[0]) for row in rows]
    if not any(tiles):
        return
    table = make_table(tiles, [(row[0].numel(), *(x.data_ptr() for x in row)) for row in rows], state.device)
    with torch.cuda.device_of(state):
        kernel[(sum(tiles),)](table=table, count=len(rows), state=state, **arguments, **OPTIONS)
    chacha.advance(state, sum(tiles) * chacha.RUN_BLOCKS)
    torch.autograd.graph.increment_version([x for row in rows for x in row])


@triton.jit(do_not_specialize=["count"])
def _add_noise_kernel(table: tl.tensor, count: tl.tensor, state: tl.tensor, std: tl.tensor, scale: tl.tensor) -> None:
    entry, rank = find_row(table, count, tl.program_id(0), _COLUMNS)
    noise = noise_tile(state, tl.program_id(0))
    for half in tl.static_range(2):
        add_half(entry, (2 * rank + half) * HALF, noise[half], std, scale)


@triton.jit
def add_half(
    entry: tl.tensor, start: tl.tensor, noise: tl.tensor, std: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Noise and scale half a tile of a sum in place. Return the result, and which of it exists."""
    inside = half_offsets() < tl.minimum(tl.load(entry + _SIZE) - start, HALF).to(tl.int32)
    sums = half_addresses(entry + _SUM, start)
    result = (tl.load(sums, inside, 0.0) + std * noise) * scale
    tl.store(sums, result, inside)
    return result, inside


@triton.jit
def half_addresses(address: tl.tensor, start: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.pointer_type(tl.float32)) + start + half_offsets()


@triton.jit
def half_offsets() -> tl.tensor:
    return tl.arange(0, BLOCK_WORDS)[:, None] * RUN_BLOCKS + tl.arange(0, RUN_BLOCKS)[None, :]


@triton.jit
def noise_tile(state: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return box_muller_device(device_lane(state, 0, tile), device_lane(state, 1, tile), device_lane(state, 2, tile))


@triton.jit
def box_muller_device(high: tl.tensor, low: tl.tensor, angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    share = (high.to(tl.float32) + (low.to(tl.float32) + 0.5) * 2.0**-32) * 2.0**-32
    radius = tl.sqrt(tl.abs(2 * tl.log(share)))
    # The library's sine keeps a table on the stack for huge arguments. Within ±π/4 a short series is exact in fp32.
    x = (angle << 2).to(tl.int32, bitcast=True).to(tl.float32) * (_TURN * 2.0**-34)
    quadrant = ((angle >> 29) + 1) >> 1
    xx = x * x
    sin = x * (1 + xx * (-1 / 6 + xx * (1 / 120 + xx * (-1 / 5040 + xx * (1 / 362880)))))
    cos = 1 + xx * (-1 / 2 + xx * (1 / 24 + xx * (-1 / 720 + xx * (1 / 40320))))
    odd = (quadrant & 1) == 1
    radius = tl.where((quadrant & 2) == 2, -radius, radius)
    return radius * tl.where(odd, -sin, cos), radius * tl.where(odd, cos, sin)
