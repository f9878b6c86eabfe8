"""From record indices to a collated batch, in the main process or in a worker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate

from dpadv.dropin.arguments import like_mapping
from dpadv.loop_check.collation import CheckedCollate, Collated, Records, collate_copies
from dpadv.privacy.randomness import generator_states, secret_rng
from dpadv.scope import without_loop_modes


class Job(NamedTuple):
    indices: list[int]
    last: bool  # of its logical batch
    key: bytes
    check_collate: bool
    draws: bool  # whether to watch the global generators; once it is done, whether it used them


Fetched = tuple[Job, Collated]


class Fetch(Dataset[Any]):
    """A data set whose items are whole batches. Random transforms and collators run from the job's secret key."""

    def __init__(self, records: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._records, self._collate = records, collate
        self._checked = CheckedCollate(self._join)

    def __getitem__(self, job: Job) -> Fetched:
        if type(self._records) is TensorDataset and self._collate is default_collate:  # no code of the user's runs
            with without_loop_modes():
                rows = torch.tensor(job.indices, dtype=torch.int64, device="cpu")
                return job._replace(draws=False), Collated.stacked([tensor[rows] for tensor in self._records.tensors])
        with without_loop_modes(), secret_rng(job.key):
            before = job.draws and generator_states()
            collated = self._collated(job)
            return job._replace(draws=job.draws and generator_states() != before), collated

    def _collated(self, job: Job) -> Collated:
        records = self._read(job.indices or [0])
        if not job.indices:
            return Collated.stacked(_emptied(*(collate_copies(self._join, records * n) for n in (1, 2))))
        if (self._collate is default_collate and not self._reads_whole_batches) or not job.check_collate:
            return Collated.stacked(self._join(records))
        return self._checked(records, job.key)

    def records_of(self, job: Job) -> Records:
        """The job's key gives the same records again, random transforms included."""

        def records() -> list[Any]:
            with secret_rng(job.key):
                return self._read(job.indices)

        return Records(records, self._join)

    @functools.cached_property
    def _reads_whole_batches(self) -> bool:
        """Whether the data set's __getitems__ stacks the records itself. Then an index has to stand for each."""
        if not hasattr(self._records, "__getitems__"):
            return False
        with secret_rng(bytes(32)):
            one = self._records.__getitems__([0])
        return not isinstance(one, list) or len(one) != 1

    def _read(self, indices: list[int]) -> list[Any]:
        if self._reads_whole_batches:
            return indices
        many = getattr(self._records, "__getitems__", None)
        return many(indices) if many else [self._records[index] for index in indices]

    def _join(self, records: list[Any]) -> Any:
        return self._collate(self._records.__getitems__(records) if self._reads_whole_batches else records)

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn reaches the user's data set through get_worker_info().
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._records, name)


def _emptied(one: Any, two: Any) -> Any:
    """A batch of no records, from a batch of one and a batch of two: whatever grew between them has length 0."""
    if isinstance(one, Tensor | np.ndarray):
        grew = [dim for dim, extent in enumerate(one.shape) if two.shape[dim] == 2 * extent]
        if not grew:
            return one
        shape = [0 if dim == grew[0] else extent for dim, extent in enumerate(one.shape)]
        return one.new_empty(shape) if isinstance(one, Tensor) else np.empty(shape, one.dtype)
    if isinstance(one, Mapping):
        return like_mapping(one, {key: _emptied(value, two[key]) for key, value in one.items()})
    if isinstance(one, list | tuple):
        items = [_emptied(*pair) for pair in zip(one, two, strict=True)] if len(one) == len(two) else []
        return type(one)(*items) if hasattr(one, "_fields") else type(one)(items)
    if hasattr(one, "__dict__") and not callable(one):
        vars(one).update(_emptied(vars(one), vars(two)))
    return one
