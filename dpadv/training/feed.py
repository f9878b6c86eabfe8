"""From a step's sample to this rank's physical batches, on the device."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dpadv.data.splits import Split, to_float
from dpadv.privacy.randomness import Secrets, secret_rng
from dpadv.training.ranks import Ranks

Place = tuple[int, int, int, int]  # step, rank, position among the physical batches, and their size limit
_MAX_READERS = 8


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    place: Place  # no two batches of a run share one, so no two share a key


@dataclass
class Feed:
    split: Split
    secrets: Secrets
    ranks: Ranks
    device: torch.device
    memory_format: torch.memory_format
    size: int  # of a physical batch, at most; the trainer halves it when memory runs out

    def __post_init__(self) -> None:
        # Seeded runs that batch differently draw other dropout masks and attack starts. Had they the same
        # noise, it would cancel in their difference, so the noise key takes this in.
        self.layout = (self.ranks.size, self.size, int(self.device.type == "cuda"))

    def physical_batches(self, steps: range, sample: Callable[[int], Tensor]) -> Iterator[tuple[int, Iterator[Batch]]]:
        """Each step with this rank's share of its sample. Use up a step's batches before asking for the next."""
        current, ahead = itertools.tee(self._divide(step, sample(step)) for step in steps)
        pixels = self._read(itertools.chain.from_iterable(ahead))
        for step, parts in zip(steps, current, strict=True):
            yield step, (self._to_device(next(pixels), indices, place) for indices, place in parts)

    def _divide(self, step: int, sample: Tensor) -> list[tuple[Tensor, Place]]:
        share = self.ranks.share(sample)
        parts = share.tensor_split(math.ceil(len(share) / self.size)) if len(share) else ()
        return [(part, (step, self.ranks.rank, position, self.size)) for position, part in enumerate(parts)]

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
        x = to_float(pixels.to(self.device, non_blocking=True), self.memory_format)
        return Batch(x, self.split.labels[indices].to(self.device, non_blocking=True), place)


@dataclass(frozen=True)
class _KeyedReader(Dataset[Tensor]):
    split: Split

    def __getitem__(self, request: tuple[list[int], bytes]) -> Tensor:
        indices, key = request
        with secret_rng(key, torch.device("cpu")):
            return self.split.pixels(indices)
