"""Secret randomness: where keys come from, and how they drive the global generators."""

from __future__ import annotations

import hashlib
import hmac
import os
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from dpadv.internals import MERSENNE_WORDS, mersenne_state, own_buffers, own_parameters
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

    def key(self, purpose: str, *index: int | str) -> bytes:
        if self._root is None:
            return os.urandom(KEY_BYTES)
        return _derive(self._root, purpose, *map(str, index))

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


def key_global_generators(key: bytes, *devices: torch.device | str) -> None:
    """Set the global generators of torch, numpy and Python from `key`: the CPU's, and those of `devices`."""
    words = np.frombuffer(keystream(key, 4 * (MERSENNE_WORDS + 16)), np.uint32)
    # The whole state, because torch.manual_seed keeps 32 bits on the CPU, few enough to search.
    torch.set_rng_state(mersenne_state(words[:MERSENNE_WORDS]))
    np.random.seed(words[-16:-8])
    random.seed(words[-8:].tobytes())
    for position, device in enumerate(_accelerators(devices)):
        generator = torch.Generator(device).manual_seed(int.from_bytes(subkey(key, "device", position)[:8]))
        torch.get_device_module(device).set_rng_state(generator.get_state(), device)


@contextmanager
def secret_rng(key: bytes, *devices: torch.device | str) -> Iterator[None]:
    """Run the block with the global generators keyed by `key`, then put them back as they were.

    Dropout masks and augmentations follow row position. If they were known, one added record
    would shift those of all the others, and move the sum by far more than the clipping bound.
    """
    accelerators = _accelerators(devices)
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cpu"):
        try:
            key_global_generators(key, *accelerators)
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def generator_states(*devices: torch.device | str) -> tuple[object, ...]:
    """A value that changes whenever one of the global generators is drawn from."""
    states = [torch.get_device_module(device).get_rng_state(device) for device in _accelerators(devices)]
    _, words, position, *_ = cast(tuple[Any, ...], np.random.get_state())
    return (
        random.getstate(),
        position,
        words[0],
        *(state.numpy().tobytes() for state in (torch.get_rng_state(), *states)),
    )


def devices_of(model: nn.Module, *tensors: Tensor) -> list[torch.device]:
    """Every device whose generator a forward pass may draw from: a model can move its inputs, or span several."""
    stores = (store for layer in model.modules() for store in (own_parameters(layer), own_buffers(layer)))
    held = (tensor for store in stores for tensor in store.values() if tensor is not None)
    return list(dict.fromkeys(tensor.device for tensor in (*tensors, *held)))


def _accelerators(devices: Iterable[torch.device | str]) -> list[torch.device]:
    return [device for device in dict.fromkeys(map(torch.device, devices)) if device.type not in ("cpu", "meta")]
