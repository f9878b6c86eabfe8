"""Checks that a collate function treats each record alone, by collating one record beside different others."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpadv.privacy.randomness import generator_states, secret_rng, subkey

Collate = Callable[[list[Any]], Any]
MIXES = (
    "computes a part of the batch from several records, as mixup or a batch's statistic does, so one record would "
    "change the others' gradients. Transform each record in the Dataset, and only stack or pad them when collating"
)
UNSTACKED = (
    "gives a separate tensor for each record, and what the loop then does with them cannot be checked. Stack or pad "
    "them when collating"
)
_LONGEST_RECORD = 8  # a longer list of numbers is one field, such as a text's tokens
_FIRST_TRIALS = 8  # for a function that draws, and so may mix records only at times
_COMPANIONS = 3
_FAR = 3.0


class Records(NamedTuple):
    """How to collate a batch's records again, each without the padding that the others caused."""

    read: Callable[[], list[Any]]
    collate: Collate


class Collated(NamedTuple):
    """A batch, with what is known of its parts, by their place in `parts_of`."""

    batch: Any
    dims: dict[int, int | None]  # where a part holds the records, if that is not 0
    faults: dict[int, str]
    constants: set[int]
    padded: bool

    @classmethod
    def stacked(cls, batch: Any) -> Collated:
        return cls(batch, {}, {}, set(), padded=False)


def parts_of(batch: Any) -> list[Any]:
    """Its tensors, arrays, numbers and lists of Python values."""
    if isinstance(batch, Mapping):
        return [part for value in batch.values() for part in parts_of(value)]
    if isinstance(batch, list | tuple):
        parts = [part for value in batch for part in parts_of(value)]
        is_container = any(isinstance(part, Tensor | np.ndarray) for part in parts) or (
            isinstance(batch, tuple) and any(isinstance(value, list | tuple) for value in batch)
        )
        return parts if is_container else [batch]
    if hasattr(batch, "__dict__") and not isinstance(batch, Tensor) and not callable(batch):
        return parts_of(vars(batch))
    return [batch]


def shape_of(part: Any) -> tuple[int, ...]:
    if isinstance(part, Tensor | np.ndarray):
        return tuple(part.shape)
    return (len(part),) if isinstance(part, list | tuple) else ()


def collate_copies(collate: Collate, records: Sequence[Any]) -> Any:
    """A collate function may pad its records in place, or pop their fields."""
    return collate([_rebuilt(record, record, lambda own, _: own) for record in records])


class CheckedCollate:
    """Collates records, and finds out what the function does with them."""

    def __init__(self, collate: Collate) -> None:
        self._collate = collate
        self._stacks: Collated | None = None  # what was found the last time, if it only stacked its records
        self._trials = _FIRST_TRIALS

    def __call__(self, records: list[Any], key: bytes) -> Collated:
        sizes = list(map(record_size, records))
        if (known := self._stacks) and min(sizes) == max(sizes):
            # It is then enough that it draws nothing, and that one record comes out as it would alone.
            before, one = generator_states(), parts_of(collate_copies(self._collate, records[:1]))
            real = parts_of(batch := collate_copies(self._collate, records))
            if generator_states() == before and _stacked_as(known, one, real):
                return known._replace(batch=batch)
        ends = records[sizes.index(min(sizes))], records[::-1][sizes[::-1].index(max(sizes))]
        found, draws = _tried(self._collate, records, *ends, key, self._trials)
        self._trials = 1 if draws else self._trials
        self._stacks = None if found.faults or found.padded or draws else found._replace(batch=None)
        return found


def _stacked_as(known: Collated, one: list[Any], real: list[Any]) -> bool:
    if not len(one) == len(real) == len(known.dims):
        return False
    return all(
        _same_rows(*found) and not _changed(*found) for found in zip(one, real, known.dims.values(), strict=True)
    )


def _tried(
    collate: Collate, records: list[Any], smallest: Any, largest: Any, key: bytes, trials: int
) -> tuple[Collated, bool]:
    """The batch, and whether the function draws random numbers."""
    before = generator_states()
    one, two = (parts_of(collate_copies(collate, [smallest] * count)) for count in (1, 2))
    draws = generator_states() != before

    def parts(given: list[Any], trial: int) -> list[Any]:
        with secret_rng(subkey(key, "trial", trial)) if draws else nullcontext():
            return parts_of(collate_copies(collate, given))

    dims = [_grown_dim(*pair) for pair in zip(one, two, strict=False)]
    mixed: set[int] = set()
    for trial in range(trials if draws else 1):
        alike = parts([smallest] * (1 + _COMPANIONS), trial)
        with suppress(ValueError, IndexError, RuntimeError, AssertionError):  # it may reject a made-up record
            beside = parts([smallest, *[_rebuilt(smallest, largest, _unlike)] * _COMPANIONS], trial)
            mixed |= {place for place, found in enumerate(zip(alike, beside, dims, strict=False)) if _changed(*found)}
    if not draws and all(map(_same, two, parts([smallest] * 2, 0))):  # then the batch's size must not matter either
        mixed |= {place for place, found in enumerate(zip(one, two, dims, strict=False)) if _changed(*found)}
    real = parts_of(batch := collate(records))
    if len(one) != len(two):
        places = range(len(real))
        return Collated(batch, dict.fromkeys(places), dict.fromkeys(places, UNSTACKED), set(), False), draws
    # The largest too, because a batch may be cut to its shortest record.
    alone = (one, parts_of(collate_copies(collate, [largest])))
    padded = {
        at for own in alone for at, found in enumerate(zip(real, own, dims, strict=True)) if not _same_rows(*found)
    }
    shared = {place for place, dim in enumerate(dims) if dim is None} - padded
    constants = {place for place in shared - mixed if _same(real[place], one[place])}
    faults = dict.fromkeys(mixed | (shared - constants), MIXES)
    return Collated(batch, dict(enumerate(dims)), faults, constants, bool(padded)), draws


def record_size(record: Any) -> int:
    if isinstance(record, int | float):
        return 1
    if isinstance(record, tuple | list):
        is_column = len(record) > _LONGEST_RECORD and isinstance(record[0], int | float)
        return len(record) if is_column else sum(map(record_size, record))
    if isinstance(record, Tensor):
        return record.numel()
    if isinstance(record, np.ndarray):
        return record.size
    if isinstance(record, str | bytes):
        return len(record)
    if isinstance(record, Mapping):
        return sum(map(record_size, record.values()))
    return record_size(vars(record)) if hasattr(record, "__dict__") and not callable(record) else 1


def _rebuilt(record: Any, other: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """`record` in fresh containers, with `combine` applied to each value and its counterpart in `other`."""
    if isinstance(record, int | Tensor):
        return combine(record, other)
    if isinstance(record, Mapping):
        twin: Any = copy.copy(record)
        for name, value in record.items():
            twin[name] = _rebuilt(value, other.get(name, value) if isinstance(other, Mapping) else value, combine)
        return twin
    if type(record) is list and record and isinstance(record[0], int) and len(record) > _LONGEST_RECORD:
        return list(record)
    if isinstance(record, list | tuple):
        others = other if isinstance(other, list | tuple) and len(other) == len(record) else record
        values = [_rebuilt(*pair, combine) for pair in zip(record, others, strict=True)]
        return type(record)(*values) if hasattr(record, "_fields") else type(record)(values)
    return combine(record, other)


def _unlike(own: Any, other: Any) -> Any:
    """A value of the shape of `own` that differs from it: the other record's if that fits, and far out if a float."""
    value = other if type(other) is type(own) and shape_of(other) == shape_of(own) and not isinstance(own, str) else own
    kind = value.dtype.kind if isinstance(value, np.ndarray) else None
    if shape_of(value) and (kind == "f" or (isinstance(value, Tensor) and value.is_floating_point())):
        return value * _FAR - 1
    return value


def _grown_dim(one: Any, two: Any) -> int | None:
    pairs = enumerate(zip(shape_of(one), shape_of(two), strict=False))
    return next((dim for dim, (before, after) in pairs if after == 2 * before == 2), None)


def _same_rows(left: Any, right: Any, dim: int | None) -> bool:
    """Whether two parts have one shape, apart from the number of records."""
    first, second = ([extent for each, extent in enumerate(shape_of(part)) if each != dim] for part in (left, right))
    return first == second


def _changed(alone: Any, beside: Any, dim: int | None) -> bool:
    """Whether the first record's row is nowhere in `beside`. A collate function may sort its records."""
    if not _same_rows(alone, beside, dim):
        return False
    if dim is None:
        return not _same(alone, beside)
    if dim:
        alone, beside = alone.swapaxes(0, dim), beside.swapaxes(0, dim)
    return not any(_same(alone[0], row) for row in beside)


def _same(left: Any, right: Any) -> bool:
    if shape_of(left) != shape_of(right):
        return False
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return torch.equal(left, right) or torch.allclose(left.double(), right.double(), 1e-5, 1e-7, equal_nan=True)
    if isinstance(left, np.ndarray) and left.dtype.kind in "biuf":
        return bool(np.allclose(left, right, rtol=1e-5, atol=1e-7, equal_nan=True))
    comparable = isinstance(left, np.ndarray | np.generic | list | tuple | int | float | str)
    return not comparable or repr(left) == repr(right)
