"""From a step's sample to this rank's physical batches, on the device."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dpadv.data.store import Split, to_float
from dpadv.privacy.randomness import Secrets, secret_rng
from dpadv.training.batch_sizes import BatchSizes
from dpadv.training.ranks import Ranks

Place = tuple[int, int, int, int]  # step, rank, position among the physical batches, and their size limit
_MAX_READERS = 8
_TRIAL_RECORDS = 32


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    is_record: Tensor  # False for padding
    place: Place  # no two batches of a run share one, so no two share a key


@dataclass(frozen=True)
class Feed:
    split: Split
    secrets: Secrets
    ranks: Ranks
    device: torch.device
    memory_format: torch.memory_format
    sizes: BatchSizes

    def physical_batches(self, steps: range, sample: Callable[[int], Tensor]) -> Iterator[tuple[int, Iterator[Batch]]]:
        """Each step with this rank's share of its sample. Use up a step's batches before asking for the next."""
        current, ahead = itertools.tee(self._divide(step, sample(step)) for step in steps)
        pixels = self._read(itertools.chain.from_iterable(ahead))
        for step, parts in zip(steps, current, strict=True):
            yield step, (self._to_device(next(pixels), indices, place) for indices, place in parts)

    def _divide(self, step: int, sample: Tensor) -> list[tuple[Tensor, Place]]:
        parts = self.sizes.split(self.ranks.share(sample))
        return [(part, (step, self.ranks.rank, position, self.sizes.largest)) for position, part in enumerate(parts)]

    def _read(self, parts: Iterable[tuple[Tensor, Place]]) -> Iterator[Tensor]:
        if self.split.in_memory:
            return (self.split.pixels(indices) for indices, _ in parts)
        # Processes and not threads: a Dataset's random transforms draw from the global generators, which
        # have to be keyed for each batch while the step beside them keys its own.
        loader = DataLoader(
            _KeyedReader(self.split),
            batch_size=None,
            sampler=((indices.tolist(), self.secrets.key("read", *place)) for indices, place in parts),
            num_workers=min(_MAX_READERS, max(1, (os.cpu_count() or 1) // (2 * self.ranks.size))),
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),
        )
        return iter(loader)

    def _to_device(self, pixels: Tensor, indices: Tensor, place: Place) -> Batch:
        # Padding repeats the last record: a blank image could send a model down a branch that no real one takes.
        positions = torch.arange(self.sizes.padded(len(indices)))
        rows, is_record = positions.clamp(max=len(indices) - 1), positions < len(indices)
        pixels, rows, labels, is_record = (
            tensor.to(self.device, non_blocking=True)
            for tensor in (pixels, rows, self.split.labels[indices[rows]], is_record)
        )
        x = to_float(pixels if len(rows) == len(pixels) else pixels.index_select(0, rows), self.memory_format)
        return Batch(x, labels, is_record, place)


@dataclass(frozen=True)
class _KeyedReader(Dataset[Tensor]):
    split: Split

    def __getitem__(self, request: tuple[list[int], bytes]) -> Tensor:
        indices, key = request
        with secret_rng(key, torch.device("cpu")):
            return self.split.pixels(indices)


def refuse_unkeyed_randomness(split: Split) -> None:
    """Refuse a Dataset whose items differ when they are read twice under one key."""
    if split.in_memory:
        return
    request = list(range(min(len(split), _TRIAL_RECORDS))), Secrets().key("trial read")
    if not torch.equal(_KeyedReader(split)[request], _KeyedReader(split)[request]):
        raise ValueError(
            "the training Dataset has a random generator or other state of its own, so what it does to one record "
            "depends on the records read before it, which ε does not cover: draw from the global generators of torch, "
            "numpy or Python, or seed yours for each item with `random.getrandbits(32)`"
        )
