"""The kernel of `chacha.py`, and the cipher that the noise kernels share."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels import chacha
from dpadv_kernels.backend import OPTIONS, cdiv

BLOCK_WORDS, RUN_BLOCKS = tl.constexpr(chacha.BLOCK_WORDS), tl.constexpr(chacha.RUN_BLOCKS)
_COUNTER, _NONCE = tl.constexpr(chacha.COUNTER), tl.constexpr(chacha.COUNTER + 1)


def uniform(shape: Sequence[int], state: Tensor) -> Tensor:
    out = torch.empty(tuple(shape), dtype=torch.float32, device=state.device)
    with torch.cuda.device_of(out):
        _uniform_kernel[(cdiv(out.numel(), chacha.RUN_WORDS),)](out=out, state=state, count=out.numel(), **OPTIONS)
    chacha.advance(state, cdiv(out.numel(), chacha.BLOCK_WORDS))
    return out


@triton.jit
def _uniform_kernel(out: tl.tensor, state: tl.tensor, count: tl.tensor) -> None:
    i = tl.program_id(0).to(tl.int64) * RUN_BLOCKS * BLOCK_WORDS
    i += tl.arange(0, BLOCK_WORDS)[:, None] + tl.arange(0, RUN_BLOCKS)[None, :] * BLOCK_WORDS
    words = device_lane(state, 0, tl.program_id(0))
    tl.store(out + i, (words >> 8).to(tl.float32) * 2.0**-24, i < count)


@triton.jit
def device_lane(state: tl.tensor, lane: tl.tensor, run: tl.tensor) -> tl.tensor:
    """Return [word, block] for the `run`-th RUN_BLOCKS blocks of one lane, counting from the state's position."""
    counter = tl.load(state + _COUNTER) + run.to(tl.int64) * RUN_BLOCKS + tl.arange(0, RUN_BLOCKS)
    zero = tl.zeros((RUN_BLOCKS,), tl.uint32)
    sigma = (zero + 0x61707865, zero + 0x3320646E, zero + 0x79622D32, zero + 0x6B206574)
    key = [zero + tl.load(state + i).to(tl.uint32) for i in (0, 1, 2, 3, 4, 5, 6, 7)]
    nonce = (zero + (tl.load(state + _NONCE) ^ lane).to(tl.uint32), zero + tl.load(state + _NONCE + 1).to(tl.uint32))
    start = (
        sigma[0], sigma[1], sigma[2], sigma[3],
        key[0], key[1], key[2], key[3],
        key[4], key[5], key[6], key[7],
        counter.to(tl.uint32), (counter >> 32).to(tl.uint32), nonce[0], nonce[1],
    )  # fmt: skip

    x = start
    for _ in range(10):
        x = _double_round(x)

    # A thread holds one column, so these selections cost nothing; tl.join would pass through shared memory 15 times.
    words = tl.zeros((BLOCK_WORDS, RUN_BLOCKS), tl.uint32)
    for i in tl.static_range(BLOCK_WORDS):
        words = tl.where(tl.arange(0, BLOCK_WORDS)[:, None] == i, (x[i] + start[i])[None, :], words)
    return words


@triton.jit
def _double_round(x: tl.tuple) -> tuple[tl.tensor, ...]:
    x0, x4, x8, x12 = _quarter_round(x[0], x[4], x[8], x[12])
    x1, x5, x9, x13 = _quarter_round(x[1], x[5], x[9], x[13])
    x2, x6, x10, x14 = _quarter_round(x[2], x[6], x[10], x[14])
    x3, x7, x11, x15 = _quarter_round(x[3], x[7], x[11], x[15])
    x0, x5, x10, x15 = _quarter_round(x0, x5, x10, x15)
    x1, x6, x11, x12 = _quarter_round(x1, x6, x11, x12)
    x2, x7, x8, x13 = _quarter_round(x2, x7, x8, x13)
    x3, x4, x9, x14 = _quarter_round(x3, x4, x9, x14)
    return x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, x10, x11, x12, x13, x14, x15


@triton.jit
def _quarter_round(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, ...]:
    a, d = _mix(a, b, d, 16)
    c, b = _mix(c, d, b, 12)
    a, d = _mix(a, b, d, 8)
    c, b = _mix(c, d, b, 7)
    return a, b, c, d


@triton.jit
def _mix(total: tl.tensor, addend: tl.tensor, word: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Add, exclusive-or, and rotate left."""
    total = tl.add(total, addend, sanitize_overflow=False)
    word ^= total
    return total, (word << BITS) | (word >> (32 - BITS))
