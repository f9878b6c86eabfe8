"""Gaussian noise from the ChaCha20 stream, by Box-Muller with a 64-bit radius (its tails reach 9.49 σ).

Noise comes in tiles. A tile takes HALF words from each of three lanes (the radius's high word, its low word, and the
angle) and holds HALF cosine terms, then HALF sine terms. Each tensor starts a new tile and is filled in memory order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dpadv_kernels.chacha import BLOCK_WORDS, advance, check_state, host_lane
from dpadv_kernels.layout import memory_order

TILE_BLOCKS = 128
HALF = TILE_BLOCKS * BLOCK_WORDS
TILE = 2 * HALF
_TILES_IN_CACHE = 16


def normal(shape: Sequence[int], state: Tensor) -> Tensor:
    """Draw standard normal fp32 values."""
    out = torch.zeros(tuple(shape), dtype=torch.float32, device=state.device)
    add_noise([out], state, 1.0, 1.0)
    return out


def add_noise(sums: Sequence[Tensor], state: Tensor, std: float, scale: float) -> None:
    """Set each of `sums`, in place, to (sum + std × z) × scale, with z standard normal."""
    check_state(state)
    with torch.no_grad():
        _add_noise_torch(sums, state, std, scale)


def count_tiles(x: Tensor) -> int:
    return -(-x.numel() // TILE)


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
            rest, noise = rest[count:], noise[-(-count // TILE) * TILE :]
        if packed is not ordered:
            ordered.copy_(packed)
    advance(state, tiles * TILE_BLOCKS)


def _host_noise(state: Tensor, tiles: int) -> Iterator[Tensor]:
    """Yield the noise a few tiles at a time, so that every pass over it runs in the cache."""
    lanes = [host_lane(state, lane) for lane in range(3)]
    zeros = memoryview(bytes(4 * HALF * _TILES_IN_CACHE))
    for start in range(0, tiles, _TILES_IN_CACHE):
        words = np.empty((3, min(_TILES_IN_CACHE, tiles - start) * HALF), dtype="<u4")
        for lane, row in zip(lanes, words, strict=True):
            lane.update_into(zeros[: row.nbytes], row.view(np.uint8).data)
        yield box_muller(words)


def box_muller(words: np.ndarray) -> Tensor:
    """Turn uint32 [3, tiles × HALF] (high word, low word, angle) into tiles × TILE normal values."""
    high, low, angle = torch.from_numpy(words.astype(np.float32)).view(3, -1, HALF)
    # fp32 keeps its relative precision near 0, which is where the tails come from.
    radius = high.add_(low.add_(0.5), alpha=2.0**-32).mul_(2.0**-32).log_().mul_(-2).sqrt_()
    angle.mul_(2 * math.pi * 2.0**-32)
    noise = high.new_empty((len(high), 2, HALF))
    torch.mul(radius, torch.cos(angle, out=low), out=noise[:, 0])
    torch.mul(radius, angle.sin_(), out=noise[:, 1])
    return noise.view(-1)
