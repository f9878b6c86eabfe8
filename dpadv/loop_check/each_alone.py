"""Ops that keep examples apart by construction: a private model, an attack, `per_example`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpadv.gradients.outputs import Placement
from dpadv.gradients.tape import Call, Tape
from dpadv.loop_check.axes import Axis
from dpadv.loop_check.graph import Op, Taint, Value

# Runs the op again, given the number of examples and other arguments. A model records its gradients on the tape,
# and uses no dropout if the flag is set.
Rerun = Callable[[int, list[Any], Tape, bool], list[Tensor]]


class Output(NamedTuple):
    placement: Placement
    shape: torch.Size  # for one example
    dtype: torch.dtype
    requires_grad: bool


@dataclass(eq=False)
class EachAlone:
    """The `func` of such an op, whose first argument is the number of examples, or None.

    It must not hold the op's tensors: their storages hold the graph, and that cycle could never be collected.
    """

    axes: list[Axis | None]  # for each argument; None if every example gets the whole of it
    size: int
    outputs: list[Output]
    rerun: Rerun
    # The rest is for a private model whose gradients are being taken.
    call: Callable[[], Call | None] = lambda: None
    takes_mean: bool = False
    backwards: list[tuple[Op, Taint]] = field(default_factory=list)  # those whose gradients the call still holds
    seen: int = 0  # how many of its gradients those account for

    def rows_in(self, args: tuple[Any, ...]) -> int:
        leaf, axis = next(
            (leaf, axis) for leaf, axis in zip(args[1:], self.axes, strict=True) if axis and isinstance(leaf, Tensor)
        )
        return leaf.shape[axis.dim] if args[0] is None else args[0]

    def axis_of(self, value: Value) -> Axis | None:
        how, dim = self.outputs[value.index].placement
        pooled = how in ("mean", "sum") or not self.size or dim >= len(value.shape)
        return None if pooled else Axis(dim, value.shape[dim] // self.size)

    def recorded(self) -> int:
        return call.recorded if (call := self.call()) else 0

    def note_backward(self, op: Op, taint: Taint, before: int) -> None:
        if not before:
            self.backwards, self.seen = [], 0
        if self.recorded() > before:
            self.backwards.append((op, taint))
            self.seen += self.recorded() - before
