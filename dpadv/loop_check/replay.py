"""Runs a program again, on a batch of any size. A subclass says what the batch and the model are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from dpadv.devices import is_out_of_memory
from dpadv.gradients import PrivacyError
from dpadv.loop_check import op_kinds
from dpadv.loop_check.axes import Axis
from dpadv.loop_check.each_alone import EachAlone
from dpadv.loop_check.graph import Number, Op, Outside, Rows, Value
from dpadv.loop_check.program import Guess, Program, numbers_in
from dpadv.loop_check.trees import leaves_of, results_in, substituted

# A loop over the rows was recorded for all of them. In a smaller batch, the passes for the missing ones give this.
_ABSENT: Any = object()
_SUMS = frozenset({"add", "add_", "__add__", "__radd__", "__iadd__"})


class ReplayError(Exception):
    """An op would not run: its values are outside its domain, or a size was guessed wrongly."""

    def __init__(self, op: Op, cause: object) -> None:
        super().__init__(str(cause).partition("\n")[0])
        self.op = op


class Replay(ABC):
    def __init__(self, program: Program, guess: Guess, rows: int) -> None:
        self.program, self.guess, self.rows = program, guess, rows
        self._results: dict[Op, list[Any]] = {}
        self._outside: dict[int, Tensor] = {}

    @abstractmethod
    def batch_part(self, op: Op) -> list[Any]:
        """The results of a `Rows` op, or of a cut."""

    @abstractmethod
    def outside(self, tensor: Tensor, axis: Axis | None) -> Tensor:
        """A tensor from outside, with one row for each record if it has an axis."""

    @abstractmethod
    def each_alone(self, op: Op, rows: int, leaves: list[Any]) -> list[Any]: ...

    @abstractmethod
    def call(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def operand(self, op: Op, value: Value) -> Any:
        results = self._results.get(value.op)  # type: ignore[arg-type]
        if results is None:
            raise ValueError("it uses a tensor from another step")
        return results[value.index] if value.index < len(results) else _ABSENT

    def done(self, op: Op, results: list[Any]) -> list[Any]:
        return results

    def run(self) -> None:
        last_use = {value.op: op for op in self.program.ops for value in op.operands}
        for op in self.program.ops:
            try:
                with torch.set_grad_enabled(op.grad_enabled):
                    self._results[op] = self.done(op, self._step(op))
            except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ZeroDivisionError) as error:
                if isinstance(error, PrivacyError) or is_out_of_memory(error):
                    raise
                raise ReplayError(op, error) from error
            for value in op.operands:
                if last_use[value.op] is op:
                    self._results.pop(value.op, None)  # type: ignore[arg-type]

    def _step(self, op: Op) -> list[Any]:
        if type(op.func) is Rows or op in self.program.cuts:
            return self.batch_part(op)
        if type(op.func) is Outside:
            return [self._from_outside(op.func)]
        readings = {id(number): number.readings[self.guess.get(choice, 0)] for choice, number in numbers_in(op)}

        def given(leaf: Any) -> Any:
            if type(leaf) is not Number:
                return self.operand(op, leaf) if type(leaf) is Value else leaf
            if (reading := readings[id(leaf)]) is None:
                return leaf.value
            size, factor, divided = self.operand(op, reading[0]), *reading[1:]
            return _ABSENT if size is _ABSENT else factor / size if divided else type(leaf.value)(factor * size)

        args, kwargs = substituted((op.args, op.kwargs), given)
        if any(leaf is _ABSENT for leaf in leaves_of((args, kwargs))):
            return self._without_absent(op, args, kwargs)
        if type(op.func) is EachAlone:
            rows = op.func.rows_in(args)
            if op in self.program.goals and rows != self.rows:
                raise ValueError(f"the model got {rows} rows for {self.rows} records")
            return [*self.each_alone(op, rows, list(args[1:])), rows]
        if self._is_past_the_end(op, args):
            return [args[0]] if op.name == "__setitem__" else []
        result = self.call(op, args, kwargs)
        if op.name == "squeeze" and result.dim() + 1 == len(op.results[0][0]):
            result = result[None]  # this batch has one row where the real one had several
        return [result] if op.name == "tolist" else op_kinds.written_by(op.name, args, kwargs) or results_in(result)

    def _from_outside(self, outside: Outside) -> Tensor:
        if outside.key not in self._outside:
            tensor, axis = outside.tensor.detach(), self.program.axes_for(outside)[self.guess.get(outside.key, 0)]
            if axis and tensor.dim() == 1 and tensor.dtype is torch.int64 and _is_permutation(order := tensor.tolist()):
                made = (torch.arange if order == sorted(order) else torch.randperm)(self.rows, device=tensor.device)
                tensor = self.outside(made, None)
            else:
                tensor = self.outside(outside.tensor, axis)
            self._outside[outside.key] = tensor
        return self._outside[outside.key]

    def _is_past_the_end(self, op: Op, args: Any) -> bool:
        if op.name not in op_kinds.INDEXING or op.operands[0].shape[:1] != (self.program.size,):
            return False
        first = args[1][0] if type(args[1]) is tuple and args[1] else args[1]
        start = first.start if type(first) is slice else first
        return type(start) is int and start >= len(args[0])

    def _without_absent(self, op: Op, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        if op in self.program.goals or op in self.program.backwards:
            raise ValueError("it depends on a row that a smaller batch does not have")
        if op.name in ("stack", "cat") and (present := [each for each in args[0] if each is not _ABSENT]):
            return [self.call(op, (present, *args[1:]), kwargs)]
        if op.name in _SUMS and args[1] is _ABSENT:
            return [args[0]]
        return op_kinds.written_by(op.name, args, kwargs)


def _is_permutation(numbers: list[int]) -> bool:
    return sorted(numbers) == list(range(len(numbers)))
