"""Which entries of a tensor belong to which example, followed from a private model's output to its loss.

Sizes alone would not do: a Poisson batch is now and then exactly as large as a sequence is long.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpadv.internals import no_torch_functions
from dpadv.loop_check import op_kinds
from dpadv.loop_check.axes import Axis
from dpadv.loop_check.each_alone import EachAlone
from dpadv.loop_check.graph import Taint, Value
from dpadv.loop_check.operands import tracked
from dpadv.loop_check.sizes import Extent
from dpadv.scope import scope


class Layout(NamedTuple):
    axis: Axis | None  # if it could be followed
    size: int


def layout_of(leaf: Any) -> Layout | None:
    """Where a tensor holds its examples, if it comes from a private model's output and still has its graph."""
    value, chain = _with_graph(leaf), []
    while value and value.op and _is_modelled(value) and not isinstance(value.op.func, EachAlone):
        source = next(filter(_is_modelled, value.op.operands), None)
        chain.append((value.op.name, source, value))
        value = source
    if not value or not value.op or not _is_modelled(value):
        return None
    axis, size = value.op.func.axis_of(value), value.op.func.size
    for name, source, result in reversed(chain):
        axis = axis and source and _follow(axis, size, name, source, result)
    # Such an op's last result is its number of examples.
    return Layout(axis, Extent.of(size, Value(value.op, len(value.op.results), Taint(value.taints[0].batch))))


def dtype_before_widening(leaf: Any) -> torch.dtype | None:
    """For a private model's own output, the dtype that the model gave it."""
    value = _with_graph(leaf)
    func = value and value.op and value.op.func
    return func.outputs[value.index].dtype if value and isinstance(func, EachAlone) else None


def _with_graph(leaf: Any) -> Value | None:
    with no_torch_functions():
        return tracked(leaf) if isinstance(leaf, Tensor) and not scope.plain and leaf.requires_grad else None


def _is_modelled(value: Value) -> bool:
    return any(taint.modelled for taint in value.taints)


def _follow(axis: Axis, size: int, name: str, source: Value, result: Value) -> Axis | None:
    """Where `result` holds the examples that `source` held along `axis`, or None if that is not known."""
    dim, before, after = axis.dim, source.shape, result.shape
    if not after.numel():
        return None
    if name in op_kinds.RESHAPES:
        return _reshaped(axis.run * math.prod(before[dim + 1 :]), size, after)
    if size > 1 and result.memory is source.memory:
        steps, step = list(zip(after, result.stride, strict=True)), (before[dim], source.stride[dim])
        return Axis(steps.index(step), axis.run) if step in steps else None
    if after[: dim + 1] == before[: dim + 1]:
        either_end_gone = dim and len(after) < len(before) and before[: dim + 1] == before[1 : dim + 2]
        return None if either_end_gone else axis
    return Axis(after.index(size)) if size in after else None


def _reshaped(entries: int, size: int, shape: torch.Size) -> Axis | None:
    """For examples that take turns of `entries` in row-major order."""
    for dim, extent in enumerate(shape):
        run, rest = divmod(entries, math.prod(shape[dim + 1 :]))
        if run:
            return None if rest or extent % (run * size) else Axis(dim, run)
    return None
