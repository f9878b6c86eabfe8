"""Secret randomness: where keys come from, and how they drive the global generators."""

from __future__ import annotations

import hashlib
import hmac
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist

from dpadv.internals import MERSENNE_WORDS, mersenne_state
from dpadv_kernels import keystream

KEY_BYTES = 32


class Secrets:
    """A source of 256-bit keys.

    Without a seed it holds no state: every key comes from the operating system, so a copy, a fork
    or a resumed run cannot repeat one. With a seed, a key is a function of the seed, the context,
    the purpose and the index, and the guarantee rests on the seed being secret and unguessable.
    """

    def __init__(self, seed: int | None = None, *context: str | bytes) -> None:
        self._root = None if seed is None else _derive(b"dpadv", str(seed), *context)

    @property
    def seeded(self) -> bool:
        return self._root is not None

    def key(self, purpose: str, *index: int) -> bytes:
        if self._root is None:
            return os.urandom(KEY_BYTES)
        return _derive(self._root, purpose, *map(str, index))

    def shared_key(self, purpose: str, *index: int) -> bytes:
        """Rank 0's key, on every rank. All ranks must call this together."""
        keys = [self.key(purpose, *index)]
        if dist.is_available() and dist.is_initialized():
            dist.broadcast_object_list(keys, src=0)
        return keys[0]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy would repeat this one's keys and a pickle would put the seed in a file.
        return Secrets, ()


def _derive(key: bytes, *fields: str | bytes) -> bytes:
    # Hashing each field keeps ("ab", "c") and ("a", "bc") apart.
    digests = (hashlib.sha256(field.encode() if isinstance(field, str) else field).digest() for field in fields)
    return hmac.digest(key, b"".join(digests), "sha256")


def subkey(key: bytes, purpose: str, *index: int) -> bytes:
    """An independent key for one part of the job that `key` was drawn for."""
    return _derive(key, purpose, *map(str, index))


def secret_uniforms(key: bytes, n: int) -> np.ndarray:
    """`n` float64 draws from [0, 1), with 53 random bits each."""
    return (np.frombuffer(keystream(key, 8 * n), np.uint64) >> np.uint64(11)) * 2.0**-53


def key_global_generators(key: bytes, device: torch.device | str = "cpu") -> None:
    """Set the global generators of torch, numpy and Python from `key`."""
    device = torch.device(device)
    words = np.frombuffer(keystream(key, 4 * (MERSENNE_WORDS + 18)), np.uint32)
    # The whole state, because torch.manual_seed keeps 32 bits on the CPU, few enough to search.
    torch.set_rng_state(mersenne_state(words[:MERSENNE_WORDS]))
    np.random.seed(words[-18:-10])
    random.seed(words[-10:-2].tobytes())
    if device.type != "cpu":
        generator = torch.Generator(device).manual_seed(int.from_bytes(words[-2:].tobytes()))
        torch.get_device_module(device).set_rng_state(generator.get_state(), device)


@contextmanager
def secret_rng(key: bytes, device: torch.device | str = "cpu") -> Iterator[None]:
    """Run the block with the global generators keyed by `key`, then put them back as they were.

    Dropout masks and augmentations follow row position. If they were known, one added record
    would shift those of all the others, and move the sum by far more than the clipping bound.
    """
    device = torch.device(device)
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        try:
            key_global_generators(key, device)
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
