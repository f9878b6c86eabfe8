"""The ops that one step's gradient depends on, in order."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dpadv.loop_check import op_kinds
from dpadv.loop_check.axes import Axis
from dpadv.loop_check.each_alone import EachAlone
from dpadv.loop_check.graph import Number, Op, Outside, Rows, Value, behind
from dpadv.loop_check.trees import leaves_of

ENOUGH_ROWS = 8  # a smaller batch may hide a dependence, so it vouches only for batches of its own size
_READABLE = 1024

Choice = Hashable  # one thing that has to be guessed
Guess = dict[Choice, int]  # the option taken for each; the first if it is not listed


class Program:
    """`goals` are calls of a private model on `size` rows. Their inputs, and the gradient at their outputs, must
    depend on each record alone. If the loop has cut `size` rows out of `whole`, the program starts from those cuts."""

    def __init__(self, goals: list[Op], size: int, whole: int) -> None:
        self.goals, self.size = goals, size
        self.backwards = {op for goal in goals for op, _ in goal.func.backwards}
        self.cuts: list[Op] = []
        pending = [*goals, *self.backwards]
        found, end = set(), max(op.order for op in pending)
        while pending:
            if (op := pending.pop()) in found or op.func is None or op.order > end:
                continue
            found.add(op)
            if size < whole and _cuts(op, size, whole):
                self.cuts.append(op)
                continue
            for value in op.operands:
                pending += filter(None, (value.op, *value.memory.writers))
        # A tensor from outside gets its op while the op that uses it is being made, so it comes first.
        self.ops = sorted(found, key=lambda op: op.order)

    def before_cuts(self) -> Program:
        """The program for the whole batch, whose goal is the tensors that are cut."""
        cut = [op.operands[0] for op in self.cuts]
        whole = cut[0].shape[0]
        goal = EachAlone([Axis(0)] * len(cut), whole, [], lambda *_: [])
        return Program([Op(goal, op_kinds.MODEL, (None, *cut), {}, cut, self.cuts[0].site)], whole, whole)

    def rows_taken(self) -> list[range] | None:
        """The rows of the whole batch that each cut takes. None if values of the batch come in by another way."""

        def past_cuts(value: Value) -> bool:
            return value.op is not None and value.op not in self.cuts and value.op.name not in (*op_kinds.SIZES, "size")

        roots = [value for op in (*self.goals, *self.backwards) for value in op.operands]
        inside = behind(roots, past_cuts)
        if any(value.op and type(value.op.func) is Rows for value in inside):
            return None
        taken = []
        for value in (*roots, *(operand for each in inside if each.op for operand in each.op.operands)):
            if value.op and value.op in self.cuts and (stride := (whole := value.op.operands[0]).stride[0]):
                start, step = (value.offset - whole.offset) // stride, max(1, value.stride[0] // stride)
                taken.append(range(start, start + step * self.size, step))
        return taken

    @cached_property
    def signature(self) -> Hashable:
        """The same for two steps if what holds for one holds for the other, whatever their batches' sizes."""
        places = {op: place for place, op in enumerate(self.ops)}

        def key(leaf: Any, name: str) -> Hashable:
            exact, is_position = name not in op_kinds.ARITHMETIC, name in op_kinds.TAKE_POSITIONS
            if type(leaf) is Value:
                return places.get(leaf.op), leaf.index  # type: ignore[arg-type]
            if type(leaf) is Number:
                return tuple(
                    reading and (key(reading[0], name), key(reading[1], name), reading[2]) for reading in leaf.readings
                )
            if type(leaf) is float or (type(leaf) is int and not exact):
                return _magnitude(leaf)
            if type(leaf) is int:  # x[:32] is the whole of a smaller batch
                return leaf, is_position and abs(leaf) < self.size
            simple = leaf is None or isinstance(leaf, int | str | torch.dtype | Axis)
            return leaf if simple else getattr(leaf, "__code__", type(leaf).__name__)

        def of_op(op: Op) -> Hashable:
            leaves = () if op in self.cuts else tuple(key(leaf, op.name) for leaf in leaves_of((op.args, op.kwargs)))
            return self._func_key(op), op.site, op.grad_enabled, op in self.backwards, leaves, *op.kwargs

        return min(self.size, ENOUGH_ROWS), *map(of_op, self.ops)

    def _func_key(self, op: Op) -> Hashable:
        func = op.func
        if type(func) is Rows:
            return func.place, func.dim, getattr(func.sample, "dtype", None), _ones(func.shape)
        if type(func) is Outside:
            tensor = func.tensor
            level = _pattern(tensor) if is_readable(tensor) else None
            is_index = tensor.is_cpu and tensor.dtype is torch.int64 and tensor.shape == (self.size,)
            counts_up = is_index and tensor.tolist() == list(range(self.size))
            return tensor.dtype, _ones(tensor.shape), self.axes_for(func), func.sized, level, counts_up
        if type(func) is EachAlone:
            outputs = tuple((out.placement, _ones(out.shape), out.dtype, out.requires_grad) for out in func.outputs)
            return tuple(func.axes), outputs, func.takes_mean, op in self.goals, len(func.backwards)
        return func

    def axes_for(self, outside: Outside) -> tuple[Axis | None, ...]:
        """The ways in which a tensor from outside could hold one row for each record."""
        shape = () if isinstance(outside.tensor, nn.Parameter) else outside.tensor.shape
        axes = [Axis(dim) for dim, extent in enumerate(shape) if extent == self.size]
        flattened = shape and shape[0] > self.size and shape[0] % self.size == 0
        return None, *axes, *([Axis(0, -1), Axis(0)] if flattened else [])

    @cached_property
    def choices(self) -> dict[Choice, tuple[int, int]]:
        """For each, the order of the op that first needs it, and how many options it has."""
        found: dict[Choice, tuple[int, int]] = {}
        for op in self.ops:
            if type(op.func) is Outside:
                found.setdefault(op.func.key, (op.order, len(self.axes_for(op.func))))
            for choice, number in numbers_in(op):
                found.setdefault(choice, (op.order, len(number.readings)))
        return {choice: options for choice, options in found.items() if options[1] > 1}

    @cached_property
    def reorders_rows(self) -> bool:
        """Whether rows may be selected or sorted, so that a position no longer says which record is there."""

        def masks(op: Op) -> bool:
            return op.name in op_kinds.INDEXING and any(dtype_of(value) is torch.bool for value in op.operands[1:])

        return any(op.name in op_kinds.REORDERING or masks(op) for op in self.ops)

    @cached_property
    def loops_over_rows(self) -> bool:
        """Whether the loop takes the rows one at a time, in Python."""
        taken = [op for op in self.ops if op.operands and op.operands[0].shape[:1] == (self.size,)]
        firsts = (leaves_of(op.args[1]) for op in taken if op.name in op_kinds.INDEXING)
        indices = {first[0] for first in firsts if first and type(first[0]) is int}
        unbound = any(op.name == "unbind" and len(op.results) == self.size for op in taken)
        return unbound or indices >= set(range(self.size))

    @cached_property
    def looks_for_gaps(self) -> bool:
        """Whether it treats NaN or infinity specially, as by isnan or x != x."""
        with_itself = (
            op for op in self.ops if op.name in op_kinds.EQUALITIES and len(set(op.operands)) < len(op.operands)
        )
        return any(op_kinds.NON_FINITE.search(op.name) for op in self.ops) or any(with_itself)

    @cached_property
    def takes_extents_from_data(self) -> bool:
        return any(op.pinned for op in self.ops)

    def numbers_given_to(self, names: frozenset[str]) -> list[Any]:
        leaves = (leaf for op in self.ops if op.name in names for leaf in leaves_of((op.args, op.kwargs)))
        numbers = (leaf.value if type(leaf) is Number else leaf for leaf in leaves)
        return list(
            dict.fromkeys(number for number in numbers if type(number) in (int, float) and math.isfinite(number))
        )

    @cached_property
    def used(self) -> set[tuple[Op | None, int]]:
        return {(value.op, value.index) for op in self.ops for value in op.operands}


def numbers_in(op: Op) -> Iterator[tuple[Choice, Number]]:
    """One choice serves every pass of a loop through the same line."""
    for place, leaf in enumerate(leaves_of((op.args, op.kwargs))):
        if type(leaf) is Number:
            yield (op.site, op.name, place, len(leaf.readings)), leaf


def dtype_of(value: Value) -> torch.dtype | None:
    func = value.op and value.op.func
    held = func.tensor if type(func) is Outside else func.sample if type(func) is Rows else None
    if isinstance(held, Tensor):
        return held.dtype
    return value.op.results[value.index][1] if value.op and value.index < len(value.op.results) else None


def _cuts(op: Op, size: int, whole: int) -> bool:
    if op.name not in op_kinds.SLICING or op.operands[0].shape[:1] != (whole,):
        return False
    by_position = not any(value.shape for value in op.operands[1:])
    return by_position and any(shape[:1] == (size,) for shape, _ in op.results)


def is_readable(constant: Tensor) -> bool:
    """Whether its values go into the signature. A weight of zero hides what it multiplies, and equal class weights
    hide their normaliser, until they change. On a GPU reading them would wait, so there a probe makes them up."""
    return constant.is_cpu and 0 < constant.numel() <= _READABLE and not isinstance(constant, nn.Parameter)


def _pattern(constant: Tensor) -> Hashable:
    values = constant.detach().flatten().tolist()
    return _magnitude(abs(values[0])) if len(values) == 1 else (len(set(values)) == 1, any(values))


def _ones(shape: Any) -> tuple[bool, ...]:
    return tuple(extent == 1 for extent in shape)


def _magnitude(number: float) -> Hashable:
    """A scheduled weight is checked again when it leaves 0 or 1, or grows fourfold."""
    if number in (0, 1) or not math.isfinite(number):
        return str(float(number))
    return "+" if number > 0 else "-", math.frexp(number)[1] // 2
