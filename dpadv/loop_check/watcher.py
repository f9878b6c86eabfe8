"""Watches one run's loop, from the moment that a batch is handed out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dpadv.internals import DefaultDeviceMode, function_modes, no_torch_functions, set_function_modes
from dpadv.loop_check.collation import Collated, parts_of, shape_of
from dpadv.loop_check.graph import Batch, Fault, Op, Rows, Taint, Value, forget
from dpadv.loop_check.op_kinds import is_write
from dpadv.loop_check.operands import tracked
from dpadv.loop_check.python_flow import PythonFlow
from dpadv.loop_check.recent_reads import RecentReads
from dpadv.loop_check.sizes import SizesRead
from dpadv.loop_check.tracer import UNRELATED, mark, trace
from dpadv.scope import LoopMode

_SAMPLE = 256
_HOLD_NO_VALUES = (nn.Parameter, ModuleType, FunctionType, BuiltinFunctionType, type)


class Watcher(LoopMode):
    """A batch's tensors bring their own ops to the tracer. As a function mode, this brings the others that matter:
    torch.randn(len(x)), and ops on a tensor that has lost its type, as Variable(x) has."""

    def __init__(self) -> None:
        super().__init__()
        self.latest: Batch | None = None  # the batch that the loop touched last
        self.reads = PythonFlow(self._holds_records)
        self.has_read = False
        self.floats = RecentReads()
        self.sizes = SizesRead(_may_hold_values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # After the step, as in an evaluation, only a write can bring a value from the batch into another tensor.
        follows = self.active and self.latest and (self.latest.open or is_write(getattr(func, "__name__", "")))
        result = trace(func, args, kwargs or {}, self) if follows else UNRELATED
        return func(*args, **kwargs or {}) if result is UNRELATED else result

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A generator holds this open while the loop's body runs, so it cannot count on nesting with other modes."""
        modes = [mode for mode in function_modes() if mode is not self]
        below = sum(isinstance(mode, DefaultDeviceMode) for mode in modes)
        set_function_modes([*modes[:below], self, *modes[below:]])
        self.active = True
        try:
            yield
        finally:
            self.active = False
            set_function_modes([mode for mode in function_modes() if mode is not self])

    def follow(self, batch: Batch, collated: Collated) -> None:
        """Track the parts of a batch that is being handed out."""
        with no_torch_functions():
            parts = parts_of(collated.batch)
            for part in parts:
                if isinstance(part, Tensor):
                    forget(part)
            for place, part in enumerate(parts):
                if place not in collated.constants:
                    self._follow_part(batch, part, place, collated.dims.get(place, 0), collated.faults.get(place))

    def _follow_part(self, batch: Batch, part: Any, place: int, dim: int | None, fault: str | None) -> None:
        size, taint = batch.size or 0, Taint(batch, private=True, fault=Fault(None, fault) if fault else None)
        sample = _sample_of(part) if isinstance(part, Tensor) else part
        source = Op(Rows(sample, shape_of(part), dim, size, place), "rows", (), {}, [], None)
        batch.ops.add(source)
        if isinstance(part, Tensor):
            mark(part, source, 0, taint)
            return
        column = Value(source if dim == 0 else None, 0, taint)
        batch.columns[id(part)] = part, column
        if dim == 0:  # its len() cannot be seen
            batch.ops.add(length := Op(len, "size", (column,), {}, [column], None))
            self.sizes.note(size, Value(length, 0, Taint(batch)), leading=True)

    def _holds_records(self, value: Any) -> bool | None:
        return True if self.latest and id(value) in self.latest.columns else _may_hold_values(value)


def _may_hold_values(value: Any) -> bool | None:
    """False for what cannot carry a value that was read. A tracked tensor carries its own taint."""
    return False if isinstance(value, _HOLD_NO_VALUES) or (isinstance(value, Tensor) and tracked(value)) else None


def _sample_of(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        return tensor
    # An odd step, so that it does not keep to one column or one corner of the pictures.
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLE | 1].clone()
