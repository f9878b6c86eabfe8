"""Sizes that a loop reads from its batch, so that its ops can be run again on a batch of another size."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from dpadv.loop_check.graph import Batch, Number, Op, Taint, Value
from dpadv.loop_check.python_flow import PythonFlow
from dpadv.loop_check.sites import calling_frame, site_of
from dpadv.loop_check.source import is_literal

_REMEMBERED, _MAX_READINGS = 16, 3
_LARGEST_OFFSET = 8  # T - 1 is a size, but a count of the records seen so far is not


class Extent(int):
    """An int from `shape` or `size()` that remembers where it was read."""

    value: Value

    @classmethod
    def of(cls, number: int, value: Value) -> Extent:
        extent = cls(number)
        extent.value = value
        return extent

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


torch.serialization.add_safe_globals([int])  # so that a checkpoint which holds one still loads


def is_live(number: Any) -> bool:
    return type(number) is Extent and bool(number.value.taints)


def values_in(operand: Any) -> list[Value]:
    if type(operand) is Number:
        return [reading[0] for reading in operand.readings if reading]
    return [operand] if type(operand) is Value else []


def _arithmetic(func: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Extent, Any], Any]:
    def method(extent: Extent, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        pair = (other, extent) if reflected else (extent, other)
        result = func(*map(int, pair))
        counts_on = func is operator.add and not is_live(other) and (type(other) is Extent or other > _LARGEST_OFFSET)
        if not is_live(extent) or counts_on:
            return result
        batch, frame = extent.value.taints[0].batch, calling_frame()

        def operand(number: Any) -> Any:
            if is_live(number):
                return number.value
            return batch.watcher.sizes.explain(int(number), batch, frame, scales=False) or int(number)

        args = list(map(operand, pair))
        op = Op(func, "size", args, {}, [value for each in args for value in values_in(each)], site_of(frame))
        batch.ops.add(op)
        return Extent.of(result, Value(op, 0, extent.value.own_taint))

    return method


for _func in (operator.add, operator.sub, operator.mul, operator.floordiv):
    setattr(Extent, f"__{_func.__name__}__", _arithmetic(_func, reflected=False))
    setattr(Extent, f"__r{_func.__name__}__", _arithmetic(_func, reflected=True))


class SizesRead:
    """The latest sizes that a loop has read, to explain the plain numbers that len() and float() leave."""

    def __init__(self, judge: Callable[[Any], bool | None]) -> None:
        self._flow = PythonFlow(judge)
        self._latest: deque[tuple[int, Value, bool]] = deque(maxlen=_REMEMBERED)

    def note(self, size: int, value: Value, leading: bool) -> None:
        if size > 1:
            self._latest.appendleft((size, value, leading))

    def note_read(self, frame: FrameType) -> None:
        self._flow.note_read(frame)

    def note_tensor(self, frame: FrameType) -> None:
        self._flow.note_tensor(frame)

    def reach(self, frame: FrameType) -> bool:
        """Whether the expression that `frame` is running may use a size that was read."""
        return self._flow.reaches(frame) is not False

    def is_length(self, number: int) -> bool:
        return any(leading and size == number and value.taints for size, value, leading in self._latest)

    def explain(self, number: float, batch: Batch, frame: FrameType, scales: bool) -> Number | None:
        """The ways in which `number` could come from a size. `scales` is for an operand of × or ÷."""
        sizes = [each for each in self._latest if (each[2] or scales) and each[1].own_taint == Taint(batch)]
        if not sizes or not 0 < number < math.inf or not (scales or any(number % size == 0 for size, *_ in sizes)):
            return None
        literal = is_literal(number, frame)
        if literal and number != 1 and not any(number % size == 0 or number * size == 1 for size, *_ in sizes):
            return None
        follows = self._flow.reaches(frame)
        if literal and not follows:
            return None
        fits = [
            (leading, (value, *reading))
            for size, value, leading in sizes
            for reading in _readings(number, size, scales and bool(follows) and leading)
            if leading or follows
        ]
        fits.sort(key=lambda fit: (fit[1][1] != 1, not fit[0]))
        exact = [reading for leading, reading in fits if leading and reading[1] == 1]
        if follows and scales and exact and not literal:
            return Number(number, tuple(exact[:_MAX_READINGS]))  # so that mean * len(x) cannot pass as a constant
        distinct: dict[Any, tuple[Value, float, bool]] = {}
        for leading, reading in fits:
            distinct.setdefault((leading, *reading[1:]), reading)
        readings = list(distinct.values())[:_MAX_READINGS]
        return Number(number, (*readings, None) if follows and not literal else (None, *readings)) if readings else None


def _readings(number: float, size: int, any_factor: bool) -> Iterator[tuple[float, bool]]:
    """(k, False) for k × size, and (k, True) for k / size. Any float is some k / size, so that needs more evidence."""
    factor = round(number / size, 2 if any_factor and isinstance(number, float) else None)
    if math.isclose(number, factor * size, rel_tol=1e-6):
        yield factor, False
    if math.isclose(number * size, 1):
        yield 1, True
    elif any_factor and isinstance(number, float):
        yield number * size, True
