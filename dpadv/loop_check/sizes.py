"""Sizes that a loop reads from its batch, so that its ops can be run again on a batch of another size."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from dpadv.loop_check.graph import Batch, Number, Op, Taint, Value
from dpadv.loop_check.python_flow import PythonFlow, is_literal
from dpadv.loop_check.sites import calling_frame, site_of

_REMEMBERED = 16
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
            explained = not is_literal(number, frame) and batch.watcher.sizes.explain(int(number), batch, frame, False)
            return explained or int(number)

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
        fits = [
            (leading, (value, *multiple))
            for size, value, leading in self._latest
            if (leading or scales) and (multiple := _as_multiple(number, size)) and value.own_taint == Taint(batch)
        ]
        if not fits:
            return None
        follows = self._flow.reaches(frame)
        fits.sort(key=lambda fit: (fit[1][1] != 1, not fit[0]))
        # Nearly any round fraction is some k / size, so that needs the source to bear it out.
        likely = (fit for leading, fit in fits if follows or (leading and (fit[1] == 1 or not fit[2])))
        if not (readings := list(likely)[:3]):
            return None
        if follows and scales and readings[0][1] == 1:
            return Number(number, tuple(reading for reading in readings if reading[1] == 1))
        return Number(number, (*readings, None) if follows else (None, *readings))


def _as_multiple(number: float, size: int) -> tuple[float, bool] | None:
    """(k, False) if the number is k × size for a whole k, and (k, True) if it is k / size for a round k."""
    if not 0 < number < math.inf:
        return None
    if (whole := round(number / size)) and math.isclose(number, whole * size, rel_tol=1e-6):
        return whole, False
    rounded = float(f"{number * size:.3g}")
    is_round = isinstance(number, float) and number < 1 and math.isclose(number * size, rounded, rel_tol=1e-12)
    return (rounded, True) if is_round else None
