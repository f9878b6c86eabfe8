"""Turns the arguments of a call into an `Op`: which come from the batch, and whether the rest can be trusted."""

from __future__ import annotations

from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpadv.gradients.tape import leaves_behind
from dpadv.internals import in_custom_forward
from dpadv.loop_check import op_kinds
from dpadv.loop_check.graph import Batch, Fault, Op, Outside, Taint, Value, alias_of, joined, track, value_of
from dpadv.loop_check.sites import Site
from dpadv.loop_check.sizes import is_live, values_in
from dpadv.loop_check.source import is_literal
from dpadv.loop_check.trees import substituted

CAME_BACK = (
    "uses a value that left the batch through .item(), float(), NumPy or a Python list, and may be a statistic of it: "
    "one record would then change every other record's gradient. Keep the computation in torch, or put it in a "
    "function and call per_example(function)"
)
UNSEEN = (
    "uses a tensor that was computed from the batch out of sight, as in TorchScript, an extension or a torch.func "
    "transform, so it cannot be checked. Use ordinary torch ops, or put it in a function and call per_example(function)"
)
_DEFAULTS = (0, 1, -1, -100)  # torch's own functions pass these along, so they say nothing of the caller


def tracked(leaf: Any) -> Value | None:
    """The value of an argument, if it still has anything to do with a batch."""
    if not isinstance(leaf, Tensor):
        return leaf.value if is_live(leaf) else None
    value = value_of(leaf)
    if value is None and (same := alias_of(leaf)) and same.taints:
        taint = joined(same.taints, None)
        if same.op is None or not taint.batch.open:
            return track(leaf, None, 0, taint)
        op = Op(_alias, "alias", (same, leaf.grad_fn is not None, leaf.requires_grad), {}, [same], None, True)
        taint.batch.ops.add(op)
        return track(leaf, op, 0, taint)
    return value if value and value.taints else None


def _alias(tensor: Tensor, keeps_graph: bool, requires_grad: bool) -> Tensor:
    return tensor.view_as(tensor) if keeps_graph else tensor.detach().requires_grad_(requires_grad)


class Operands:
    """Builds the op for one call. `known` has the values of the tracked arguments, by id."""

    def __init__(self, name: str, known: dict[int, Value], taint: Taint, frame: FrameType, site: Site) -> None:
        self._name, self._known, self._frame, self._site = name, known, frame, site
        self._has_settings = name == op_kinds.FUNCTION_OF_EACH  # which are not among its arguments
        self.taint = taint
        self.outside: list[tuple[Tensor, Value]] = []
        self._values: list[Value] = []
        self._unexplained: list[Any] = []

    def op(self, func: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Op:
        batch, self._written = self.taint.batch, written
        pinned = self._extents_from_data(args)
        args, kwargs = substituted((args, kwargs), self._placeholder, batch.columns)
        if batch.checked and self.taint.fault is None and (reason := self._distrusted()):
            self.taint = self.taint._replace(fault=Fault(self._site, reason))
        custom = in_custom_forward()
        op = Op(func, self._name, args, kwargs, self._values, self._site, torch.is_grad_enabled() or custom, custom)
        op.pinned = pinned
        if batch.records:
            on = (kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind))
            op.autocast = next(((kind, torch.get_autocast_dtype(kind)) for kind in on), None)
        if self._name not in op_kinds.SIZES:
            batch.watcher.reads.note_tensor(self._frame)
            batch.watcher.sizes.note_tensor(self._frame)
        batch.ops.add(op)
        return op

    def _extents_from_data(self, args: Any) -> dict[Value, int]:
        """A tensor that is used as a length, as in arange(lengths.max()). The op reads it anyway."""
        if self._name == "arange":
            ends = args
        elif self._name == "__getitem__" and type(args[1]) is tuple:
            ends = [part.stop for part in args[1][1:] if type(part) is slice]
        else:
            return {}
        tensors = (end for end in ends if isinstance(end, Tensor) and id(end) in self._known)
        return {self._known[id(end)]: int(end) for end in tensors}

    def _placeholder(self, leaf: Any) -> Any:
        batch = self.taint.batch
        value = self._known.get(id(leaf))
        if value is None and id(leaf) in batch.columns and not isinstance(leaf, int | float):
            value = batch.columns[id(leaf)][1]
            self.taint = joined([self.taint, *value.taints], self._site)
        if isinstance(leaf, bool | str) or leaf is None:
            return leaf
        if value is None and not batch.checked:
            return leaf
        if value is None and isinstance(leaf, int | float | np.number):
            return self._number(leaf.item() if isinstance(leaf, np.number) else leaf)
        if value is None and isinstance(leaf, range | list | np.ndarray):
            self._unexplained.append(leaf)
            is_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
            if is_array or self._name in op_kinds.INDEXING:
                value = self._outside(torch.tensor(np.array(leaf), device="cpu"))
        elif value is None and isinstance(leaf, Tensor):
            value = self._known[id(leaf)] = column_equal_to(leaf, batch) or self._outside(leaf)
            self.taint = joined([self.taint, *value.taints], self._site)
        if value is None:
            return leaf
        self._values.append(value)
        return value

    def _number(self, number: float) -> Any:
        number = float(number) if isinstance(number, float) else int(number)
        scales, is_default = self._name in op_kinds.SCALINGS, number in _DEFAULTS
        if not is_default and not is_literal(number, self._frame):
            self._unexplained.append(number)
        elif is_default and not scales:
            return number
        batch = self.taint.batch
        guess = batch.watcher.sizes.explain(number, batch, self._frame, scales)
        self._values += values_in(guess)
        return guess or number

    def _outside(self, tensor: Tensor) -> Value:
        batch, is_weight = self.taint.batch, isinstance(tensor, nn.Parameter)
        if not is_weight:
            self._unexplained.append(tensor)
        changes = not is_weight and (
            any(tensor is each for each in self._written) or tensor.is_leaf * tensor.requires_grad
        )
        held = tensor.detach().clone().requires_grad_(tensor.requires_grad) if changes else tensor
        sized = not is_weight and batch.size in tensor.shape and batch.watcher.sizes.reach(self._frame)
        op = Op(Outside(held, id(tensor), sized), "outside", (), {}, [], self._site)
        batch.ops.add(op)
        if changes:  # so that its later uses and its .grad are followed
            value = track(tensor, op, 0, Taint(batch))
        else:
            value = Value(op, 0, None, shape=tensor.shape, requires_grad=tensor.requires_grad)
        self.outside.append((tensor, value))
        return value

    def _distrusted(self) -> str | None:
        batch = self.taint.batch
        if any(value.op is None for value in self._values):
            return UNSEEN
        with_graph = [tensor for tensor, _ in self.outside if tensor.grad_fn is not None]
        if with_graph and not batch.anchors.isdisjoint(leaves_behind(with_graph)):
            return UNSEEN
        if any(map(batch.watcher.floats.explain, self._unexplained)):
            return CAME_BACK
        if not (self._unexplained or self._has_settings) or not (batch.watcher.has_read or batch.columns):
            return None
        reaches = batch.watcher.reads.reaches(self._frame, into_functions=self._has_settings)
        if reaches is None:  # with no source to follow, anything that comes after a read may be from it
            lengths = [
                each for each in self._unexplained if isinstance(each, int) and batch.watcher.sizes.is_length(each)
            ]
            reaches = batch.was_read and self._name in op_kinds.ARITHMETIC and len(lengths) < len(self._unexplained)
        return CAME_BACK if reaches else None


def column_equal_to(tensor: Tensor, batch: Batch) -> Value | None:
    """The tensor's value, if it is one of the batch's arrays or lists: torch.from_numpy(x) cannot be seen."""
    for column, value in batch.columns.values():
        alike = value.op and tensor.is_cpu and not tensor.requires_grad and tensor.shape[:1] == (len(column),)
        if alike and tensor.dtype != torch.bfloat16 and np.array_equal(tensor.numpy(), column):
            op = Op(torch.as_tensor, "as_tensor", (value,), {"dtype": tensor.dtype}, [value], None)
            batch.ops.add(op)
            return track(tensor, op, 0, Taint(batch, private=True))
    return None
