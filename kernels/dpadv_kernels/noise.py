"""Gaussian noise from the ChaCha20 stream, by Box-Muller with a 64-bit radius (its tails reach 9.49 σ).

Noise comes in tiles. A tile takes HALF words from each of three lanes (the radius's high word, its low word, and the
angle) and holds HALF cosine terms, then HALF sine terms. Each half holds word 0 of all its blocks, then word 1, and so
on, which lets a GPU thread keep its block to itself. Each tensor starts a new tile and is filled in memory order.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dpadv_kernels.backend import cdiv, uses_triton
from dpadv_kernels.chacha import BLOCK_WORDS, RUN_BLOCKS, RUN_WORDS, advance, check_state, host_lane
from dpadv_kernels.layout import memory_order
from dpadv_kernels.registry import operator

HALF = RUN_WORDS
TILE = 2 * HALF
_TURN = 2 * math.pi
_TILES_IN_CACHE = 64  # With 16, torch keeps each pass to one thread, and two cores measured 20% slower.


def normal(shape: Sequence[int], state: Tensor) -> Tensor:
    """Draw standard normal fp32 values. Torch's generators are neither read nor moved.

    Args:
        shape: Of the result.
        state: From `stream_state`. It is advanced, and sets the result's device.

    Example:
        >>> normal([2, 3], stream_state(bytes(32), "cpu")).shape
        torch.Size([2, 3])
    """
    check_state(state)
    return _noised_zeros(shape, state) if uses_triton(state) else _normal_torch(list(shape), state)


def _noised_zeros(shape: Sequence[int], state: Tensor) -> Tensor:
    out = torch.zeros(tuple(shape), dtype=torch.float32, device=state.device)
    add_noise([out], state, 1.0, 1.0)
    return out


_normal_torch = operator("normal(int[] shape, Tensor(a!) state) -> Tensor")(_noised_zeros)


def add_noise(sums: Sequence[Tensor], state: Tensor, std: float, scale: float) -> None:
    """Set each of `sums`, in place, to (sum + std × z) × scale, with a fresh standard normal z for each entry.

    Args:
        sums: The sums of clipped gradients.
        state: From `stream_state`. It is advanced.
        std: σC, in DP-SGD.
        scale: One over the expected batch size, in DP-SGD.

    Example:
        >>> total = torch.zeros(10_000)
        >>> add_noise([total], stream_state(bytes(32), "cpu"), std=4.0, scale=0.5)
        >>> round(total.std().item(), 1)
        2.0
    """
    check_state(state)
    with torch.no_grad():
        if uses_triton(state, *sums):
            from dpadv_kernels import noise_triton

            noise_triton.add_noise(sums, state, float(std), float(scale))
        else:
            _add_noise_torch(list(sums), state, float(std), float(scale))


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
