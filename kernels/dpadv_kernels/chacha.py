"""The ChaCha20 stream (RFC 8439), with its position held in a tensor so that a replayed CUDA graph draws afresh.

A state is 11 int64s: the key's 8 words, a 64-bit block counter (the RFC's words 12 and 13), and 2 nonce words. One
position has several *lanes*, independent streams that differ in the low bits of the first nonce word.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from torch import Tensor

from dpadv_kernels.backend import Kernel, Value, cdiv, uses_triton
from dpadv_kernels.registry import operator

if TYPE_CHECKING:
    import triton.language as tl

COUNTER = 8
BLOCK_WORDS = 16
RUN_BLOCKS = 128  # One block for each thread of a program.
RUN_WORDS = RUN_BLOCKS * BLOCK_WORDS
_ZEROS = memoryview(bytes(1 << 18))


def stream_state(key: bytes, device: torch.device | str) -> Tensor:
    """Return the start of the stream of a 32-byte key. Every op that draws from it advances it in place."""
    _check_key(key)
    on_cuda = torch.device(device).type == "cuda"
    words = torch.tensor([*struct.unpack("<8I", key), 0, 0, 0], device="cpu", pin_memory=on_cuda)
    return words.to(device, non_blocking=on_cuda)


def keystream(key: bytes, nbytes: int) -> bytes:
    """Return the first bytes of a 32-byte key's stream."""
    _check_key(key)
    return Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor().update(bytes(nbytes))


def uniform(shape: Sequence[int], state: Tensor) -> Tensor:
    """Draw fp32 values in [0, 1), each the top 24 bits of one word of the stream."""
    check_state(state)
    if not uses_triton(state):
        return _uniform_torch(list(shape), state)
    out = torch.empty(tuple(shape), dtype=torch.float32, device=state.device)
    _uniform_kernel.launch(cdiv(out.numel(), RUN_WORDS), out, state, out.numel())
    advance(state, cdiv(out.numel(), BLOCK_WORDS))
    return out


@operator("uniform(int[] shape, Tensor(a!) state) -> Tensor")
def _uniform_torch(shape: Sequence[int], state: Tensor) -> Tensor:
    out = torch.empty(tuple(shape), dtype=torch.float32, device=state.device)
    words = np.empty(out.numel(), dtype="<u4")
    host_lane(state.tolist(), 0, 0, words)
    out.view(-1).copy_(torch.from_numpy((words >> 8).view(np.int32))).mul_(2.0**-24)
    advance(state, cdiv(out.numel(), BLOCK_WORDS))
    return out


def advance(state: Tensor, blocks: int) -> None:
    state[COUNTER].add_(blocks)


def check_state(state: Tensor) -> None:
    if state.shape != (11,) or state.dtype != torch.int64 or not state.is_contiguous():
        raise ValueError(f"Got a {state.dtype} {list(state.shape)} tensor as the state; make one with stream_state.")


def _check_key(key: bytes) -> None:
    if len(key) != 32:
        raise ValueError(f"A ChaCha20 key has 32 bytes; got {len(key)}.")


def host_lane(state: Sequence[int], lane: int, skip: int, out: np.ndarray) -> None:
    """Fill uint32 `out` from one lane of the stream, starting `skip` blocks after the state's position."""
    *key, counter, first, second = state
    counter += skip
    rest = out.view(np.uint8).data
    while rest:
        # cryptography stops where the counter's low word would carry.
        count = min(len(rest), 4 * BLOCK_WORDS * (2**32 - counter % 2**32), len(_ZEROS))
        cipher = algorithms.ChaCha20(struct.pack("<8I", *key), struct.pack("<qII", counter, first ^ lane, second))
        Cipher(cipher, mode=None).encryptor().update_into(_ZEROS[:count], rest[:count])
        rest, counter = rest[count:], counter + count // (4 * BLOCK_WORDS)


@Kernel
def _uniform_kernel(out: Value, state: Value, count: Value) -> None:
    i = tl.program_id(0).to(tl.int64) * RUN_WORDS
    i += tl.arange(0, BLOCK_WORDS)[:, None] + tl.arange(0, RUN_BLOCKS)[None, :] * BLOCK_WORDS
    words = device_lane(state, 0, tl.program_id(0))
    tl.store(out + i, (words >> 8).to(tl.float32) * 2.0**-24, i < count)


@Kernel
def device_lane(state: Value, lane: Value, run: Value) -> Value:
    """Return [word, block] for the `run`-th RUN_BLOCKS blocks of one lane, counting from the state's position."""
    counter = tl.load(state + COUNTER) + run.to(tl.int64) * RUN_BLOCKS + tl.arange(0, RUN_BLOCKS)
    zero = tl.zeros((RUN_BLOCKS,), tl.uint32)
    sigma = (zero + 0x61707865, zero + 0x3320646E, zero + 0x79622D32, zero + 0x6B206574)
    key = [zero + tl.load(state + i).to(tl.uint32) for i in (0, 1, 2, 3, 4, 5, 6, 7)]
    nonce = (zero + (tl.load(state + 9) ^ lane).to(tl.uint32), zero + tl.load(state + 10).to(tl.uint32))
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


@Kernel
def _double_round(x: Value) -> Value:
    x0, x4, x8, x12 = _quarter_round(x[0], x[4], x[8], x[12])
    x1, x5, x9, x13 = _quarter_round(x[1], x[5], x[9], x[13])
    x2, x6, x10, x14 = _quarter_round(x[2], x[6], x[10], x[14])
    x3, x7, x11, x15 = _quarter_round(x[3], x[7], x[11], x[15])
    x0, x5, x10, x15 = _quarter_round(x0, x5, x10, x15)
    x1, x6, x11, x12 = _quarter_round(x1, x6, x11, x12)
    x2, x7, x8, x13 = _quarter_round(x2, x7, x8, x13)
    x3, x4, x9, x14 = _quarter_round(x3, x4, x9, x14)
    return x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, x10, x11, x12, x13, x14, x15


@Kernel
def _quarter_round(a: Value, b: Value, c: Value, d: Value) -> Value:
    a, d = _mix(a, b, d, 16)
    c, b = _mix(c, d, b, 12)
    a, d = _mix(a, b, d, 8)
    c, b = _mix(c, d, b, 7)
    return a, b, c, d


@Kernel
def _mix(total: Value, addend: Value, word: Value, BITS: tl.constexpr) -> Value:
    """Add, exclusive-or, and rotate left."""
    total = tl.add(total, addend, sanitize_overflow=False)
    word ^= total
    return total, (word << BITS) | (word >> (32 - BITS))
