"""Gaussian noise from the ChaCha20 stream, by Box-Muller with a 64-bit radius (its tails reach 9.49 σ).

Noise comes in tiles. A tile takes HALF words from each of three lanes (the radius's high word, its low word, and the
angle) and holds HALF cosine terms, then HALF sine terms. Each half holds word 0 of all its blocks, then word 1, and so
on, which lets a GPU thread keep its block to itself. Each tensor starts a new tile and is filled in memory order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dpadv_kernels.backend import Kernel, Value, cdiv, uses_triton
from dpadv_kernels.chacha import BLOCK_WORDS, RUN_BLOCKS, RUN_WORDS, advance, check_state, device_lane, host_lane
from dpadv_kernels.layout import memory_order
from dpadv_kernels.registry import operator
from dpadv_kernels.table import find_row, make_table

if TYPE_CHECKING:
    import triton.language as tl

HALF = RUN_WORDS
TILE = 2 * HALF
_TURN = 2 * math.pi
_TILES_IN_CACHE = 64  # With 16, torch keeps each pass to one thread, and two cores measured 20% slower.


def normal(shape: Sequence[int], state: Tensor) -> Tensor:
    """Draw standard normal fp32 values."""
    check_state(state)
    return _noised_zeros(shape, state) if uses_triton(state) else _normal_torch(list(shape), state)


def _noised_zeros(shape: Sequence[int], state: Tensor) -> Tensor:
    out = torch.zeros(tuple(shape), dtype=torch.float32, device=state.device)
    add_noise([out], state, 1.0, 1.0)
    return out


_normal_torch = operator("normal(int[] shape, Tensor(a!) state) -> Tensor")(_noised_zeros)


def add_noise(sums: Sequence[Tensor], state: Tensor, std: float, scale: float) -> None:
    """Set each of `sums`, in place, to (sum + std × z) × scale, with z standard normal."""
    check_state(state)
    add = _add_noise_triton if uses_triton(state, *sums) else _add_noise_torch
    with torch.no_grad():
        add(list(sums), state, float(std), float(scale))


def count_tiles(x: Tensor) -> int:
    return cdiv(x.numel(), TILE)


@operator("add_noise(Tensor(a!)[] sums, Tensor(b!) state, float std, float scale) -> ()")
def _add_noise_torch(sums: Sequence[Tensor], state: Tensor, std: float, scale: float) -> None:
    tiles = sum(map(count_tiles, sums))
    supply = _host_noise(state, tiles)
    noise = torch.empty(0)
    for total in sums:
        ordered = total.permute(memory_order(total))
        packed = ordered.contiguous()
        rest = packed.view(-1)
        while rest.numel():
            if not noise.numel():
                noise = next(supply)
            count = min(rest.numel(), noise.numel())
            rest[:count].add_(noise[:count].to(total.device), alpha=std).mul_(scale)
            rest, noise = rest[count:], noise[cdiv(count, TILE) * TILE :]
        if packed is not ordered:
            ordered.copy_(packed)
    advance(state, tiles * RUN_BLOCKS)


def _host_noise(state: Tensor, tiles: int) -> Iterator[Tensor]:
    """Yield the noise a few tiles at a time, so that every pass over it runs in the cache."""
    position = state.tolist()
    for start in range(0, tiles, _TILES_IN_CACHE):
        words = np.empty((3, min(_TILES_IN_CACHE, tiles - start) * HALF), dtype="<u4")
        for lane, row in enumerate(words):
            host_lane(position, lane, start * RUN_BLOCKS, row)
        yield box_muller(words)


def box_muller(words: np.ndarray) -> Tensor:
    """Turn uint32 [3, tiles × HALF] (high word, low word, angle) into tiles × TILE normal values."""
    by_word = words.reshape(-1, RUN_BLOCKS, BLOCK_WORDS).transpose(0, 2, 1)
    high, low, angle = torch.from_numpy(by_word.astype(np.float32, order="C")).view(3, -1, HALF)
    # fp32 keeps its relative precision near 0, which is where the tails come from.
    radius = high.add_(low.add_(0.5), alpha=2.0**-32).mul_(2.0**-32).log_().mul_(-2).sqrt_()
    angle.mul_(_TURN * 2.0**-32)
    noise = high.new_empty((len(high), 2, HALF))
    torch.mul(radius, torch.cos(angle, out=low), out=noise[:, 0])
    torch.mul(radius, angle.sin_(), out=noise[:, 1])
    return noise.view(-1)


def _add_noise_triton(sums: Sequence[Tensor], state: Tensor, std: float, scale: float) -> None:
    ordered = [total.permute(memory_order(total)) for total in sums]
    packed = [total.contiguous().float() for total in ordered]
    launch_over_tiles(_add_noise_kernel, [(total,) for total in packed], state, float(std), float(scale))
    for total, result in zip(ordered, packed, strict=True):
        if result is not total:
            total.copy_(result)


def launch_over_tiles(
    kernel: Kernel, rows: Sequence[Sequence[Tensor]], state: Tensor, *args: Value, **constants: Value
) -> None:
    """Launch a program for each tile of noise, with a table of (size, *addresses) for each row of packed tensors."""
    tiles = [count_tiles(row[0]) for row in rows]
    table = make_table(tiles, [(row[0].numel(), *(x.data_ptr() for x in row)) for row in rows], state.device)
    kernel.launch(sum(tiles), table, len(rows), state, *args, **constants)
    advance(state, sum(tiles) * RUN_BLOCKS)
    torch.autograd.graph.increment_version([x for row in rows for x in row])


@Kernel
def _add_noise_kernel(table: Value, count: Value, state: Value, std: Value, scale: Value) -> None:
    entry, rank = find_row(table, count, tl.program_id(0), 2)
    noise = noise_tile(state, tl.program_id(0))
    for half in tl.static_range(2):
        add_half(entry, rank * TILE + half * HALF, noise[half], std, scale)


@Kernel
def add_half(entry: Value, start: Value, noise: Value, std: Value, scale: Value) -> Value:
    """Noise and scale half a tile of a sum in place. Return the result, and which of it exists."""
    inside = half_offsets() < tl.minimum(tl.load(entry) - start, HALF).to(tl.int32)
    sums = half_addresses(entry + 1, start)
    result = (tl.load(sums, inside, 0.0) + std * noise) * scale
    tl.store(sums, result, inside)
    return result, inside


@Kernel
def half_addresses(address: Value, start: Value) -> Value:
    return tl.load(address).to(tl.pointer_type(tl.float32)) + start + half_offsets()


@Kernel
def half_offsets() -> Value:
    return tl.arange(0, BLOCK_WORDS)[:, None] * RUN_BLOCKS + tl.arange(0, RUN_BLOCKS)[None, :]


@Kernel
def noise_tile(state: Value, tile: Value) -> Value:
    return box_muller_device(device_lane(state, 0, tile), device_lane(state, 1, tile), device_lane(state, 2, tile))


@Kernel
def box_muller_device(high: Value, low: Value, angle: Value) -> Value:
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
