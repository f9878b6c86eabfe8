"""From record indices to a collated batch, in the main process or in a worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from dpadv.dropin.arguments import like_mapping
from dpadv.privacy.randomness import secret_rng


class Job(NamedTuple):
    indices: list[int]
    last: bool  # of its logical batch
    key: bytes


class Fetch(Dataset[Any]):
    """A data set whose items are whole batches. Random transforms and collators run from the job's secret key."""

    def __init__(self, records: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._records, self._collate = records, collate

    def __getitem__(self, job: Job) -> tuple[Any, int, bool]:
        with secret_rng(job.key):
            batch = self._batch(job.indices) if job.indices else _emptied(self._batch([0]), self._batch([0, 0]))
        return batch, len(job.indices), job.last

    def _batch(self, indices: list[int]) -> Any:
        many = getattr(self._records, "__getitems__", None)
        return self._collate(many(indices) if many else [self._records[index] for index in indices])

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
