"""Gives a record the same random draws in two runs of a program, wherever it stands in the batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpadv.internals import DispatchMode


class SharedDraws(DispatchMode):
    """The first run draws, and the second copies its draws for the records that are kept.

    With a `level`, every draw is that quantile of the first run's instead: cruder, but it needs no positions.
    `row_dims` gathers where each draw holds the records, which two runs of different sizes show.
    """

    def __init__(self, level: float | None, row_dims: dict[Hashable, int | None]) -> None:
        super().__init__()
        self._level, self._row_dims = level, row_dims
        self._first: dict[Hashable, Any] = {}
        self.begin(0, ())

    def begin(self, rows: int, kept: Sequence[int]) -> None:
        self._rows, self._kept = rows, list(kept)
        self._counts: Counter[Hashable] = Counter()
        self.caller: Hashable = None  # the program's op that is running

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        is_draw = torch.Tag.nondeterministic_seeded in func.tags and isinstance(out, Tensor) and out.numel()
        if not is_draw:
            return out
        self._counts[self.caller] += 1
        key = self.caller, self._counts[self.caller]
        if "randperm" in func.name():
            first = self._first.setdefault(key, out.clone())
            return out.copy_(first) if first.shape == out.shape else out
        if self._level is not None:
            return out.fill_(self._first.setdefault(key, out.flatten().sort().values[int(self._level * out.numel())]))
        # A distribution's parameters may come from other rows, and then the draw must be left to differ.
        given = [each for each in args if isinstance(each, Tensor) and each is not out and "_like" not in func.name()]
        if key not in self._first:
            self._first[key] = [each.clone() for each in (out, *given)], self._rows, self._kept
        else:
            self._copy(key, out, given)
        return out

    def _copy(self, key: Hashable, out: Tensor, given: list[Tensor]) -> None:
        (drawn, *were_given), rows, kept = self._first[key]
        if rows != self._rows or key not in self._row_dims:
            pairs = enumerate(zip(drawn.shape, out.shape, strict=True))
            self._row_dims[key] = next(
                (dim for dim, pair in pairs if pair[0] != pair[1] or pair[0] == rows == self._rows), None
            )
        dim = self._row_dims[key]

        def by_record(tensor: Tensor, count: int) -> Tensor:
            return tensor.unflatten(dim, (count, -1)).movedim(dim, 0)

        for before, now in zip(were_given, given, strict=True):
            if dim is not None and now.dim() > dim and now.shape[dim] == out.shape[dim]:
                before, now = by_record(before, rows)[kept], by_record(now, self._rows)[self._kept]
            if not torch.allclose(before, now, rtol=1e-9, atol=1e-12, equal_nan=True):
                return
        if dim is None:
            out.copy_(drawn)
        else:
            by_record(out, self._rows)[self._kept] = by_record(drawn, rows)[kept]
