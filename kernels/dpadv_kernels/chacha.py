"""The ChaCha20 stream (RFC 8439), with its position held in a tensor so that a replayed CUDA graph draws afresh.

A state is 11 int64s: the key's 8 words, a 64-bit block counter (the RFC's words 12 and 13), and 2 nonce words. One
position has several *lanes*, independent streams that differ in the low bits of the first nonce word.
"""

import struct
from collections.abc import Sequence

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from torch import Tensor

from dpadv_kernels.backend import cdiv, uses_triton
from dpadv_kernels.registry import operator

COUNTER = 8
BLOCK_WORDS = 16
RUN_BLOCKS = 128  # One block for each thread of a program.
RUN_WORDS = RUN_BLOCKS * BLOCK_WORDS
_ZEROS = memoryview(bytes(1 << 18))


def stream_state(key: bytes, device: torch.device | str) -> Tensor:
    """Return the start of a key's stream. Every op that draws from it advances it in place, so no draw repeats.

    Args:
        key: 32 secret bytes. The state holds them, so never save it.
        device: Where the draws are made.

    Example:
        >>> state = stream_state(bytes(32), "cpu")
        >>> torch.equal(uniform([4], state), uniform([4], state))
        False
    """
    _check_key(key)
    on_cuda = torch.device(device).type == "cuda"
    words = torch.tensor([*struct.unpack("<8I", key), 0, 0, 0], device="cpu", pin_memory=on_cuda)
    return words.to(device, non_blocking=on_cuda)


def keystream(key: bytes, nbytes: int) -> bytes:
    """Return the first `nbytes` bytes of the RFC 8439 stream of a 32-byte `key`, with a zero nonce.

    Example:
        >>> keystream(bytes(32), 4).hex()
        '76b8e0ad'
    """
    _check_key(key)
    return Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor().update(bytes(nbytes))


def uniform(shape: Sequence[int], state: Tensor) -> Tensor:
    """Draw fp32 values in [0, 1), each the top 24 bits of one word of the stream. Every device draws the same.

    Args:
        shape: Of the result.
        state: From `stream_state`. It is advanced, and sets the result's device.

    Example:
        >>> uniform([2], stream_state(bytes(32), "cpu"))
        tensor([0.6792, 0.5634])
    """
    check_state(state)
    if uses_triton(state):
        from dpadv_kernels import chacha_triton

        return chacha_triton.uniform(shape, state)
    return _uniform_torch(list(shape), state)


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
