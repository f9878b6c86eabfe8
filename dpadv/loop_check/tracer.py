"""Runs each op that touches a private batch, and adds it to the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpadv.gradients import PrivacyError
from dpadv.gradients.class_losses import is_class_mean, mean_over_examples
from dpadv.internals import (
    compiler_is_inspecting,
    no_torch_functions,
    plain_tensor_functions,
    share_storage,
    unwrapped,
    vmap_level,
)
from dpadv.loop_check import op_kinds
from dpadv.loop_check.axes import Axis, beside
from dpadv.loop_check.each_alone import EachAlone
from dpadv.loop_check.graph import Batch, Fault, Op, Outside, Taint, Value, behind, forget, joined, track
from dpadv.loop_check.layouts import Layout, layout_of
from dpadv.loop_check.operands import CAME_BACK, UNSEEN, Operands, column_equal_to, tracked
from dpadv.loop_check.sites import calling_frame, site_of
from dpadv.loop_check.sizes import Extent
from dpadv.loop_check.trees import leaves_of, results_in, substituted
from dpadv.loop_check.vmapped import Vmapped
from dpadv.scope import scope, without_loop_modes

UNRELATED = object()


class PrivateTensor(Tensor):
    """An ordinary tensor that was computed from a private batch. Its type brings its ops here, even after the loop."""

    __module__ = "torch"  # some libraries, such as Foolbox's, tell frameworks apart by this

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = trace(func, args, kwargs or {})
        return _run(func, args, kwargs or {}) if result is UNRELATED else result

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        with no_torch_functions():
            return repr(plain(self))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with no_torch_functions():
            return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def plain(value: Any) -> Any:
    if type(value) is PrivateTensor:
        with no_torch_functions():
            return value.as_subclass(Tensor) if value.requires_grad else value.detach()
    return int(value) if type(value) is Extent else value


def mark(tensor: Tensor, op: Op | None, index: int, taint: Taint) -> Value | None:
    """Track a result. Inside the loop its watcher sees every op, so only a private one needs the type."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if type(tensor) is Tensor and (taint.private or not taint.batch.watcher.active):
        tensor.__class__ = PrivateTensor
    return track(tensor, op, index, taint)


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with plain_tensor_functions(), without_loop_modes():
        return func(*args, **kwargs)


def trace(func: Any, args: Any, kwargs: dict[str, Any], watcher: Any = None) -> Any:
    """The op's result, or UNRELATED, without running it, if it has nothing to do with a batch."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(trace)(func, args, kwargs, watcher)
    name = op_kinds.name_of(func)
    if name in op_kinds.METADATA or compiler_is_inspecting():
        return UNRELATED
    with no_torch_functions():
        if scope.plain:
            return _refuse_if_sealed(name, args, kwargs)
        transformed = vmap_level() is not None
        # Whether a label is ignored may rest on one rare record, so this loss is made right and not refused.
        unweighted_mean = not transformed and is_class_mean(func, args, kwargs) and kwargs["weight"] is None
        if not (layout := layout_of(args[0]) if unweighted_mean else None):
            call = (_TransformedCall if transformed else TracedCall)(func, name, args, kwargs)
            if not call.begin(watcher and watcher.latest):
                return UNRELATED
    if layout:
        return class_mean(func, args[0], args[1], layout, kwargs)
    if name == "backward":
        return _backward(call)
    result = _run(func, args, kwargs)
    with no_torch_functions():
        return call.finish(result)


def _refuse_if_sealed(name: str, args: Any, kwargs: dict[str, Any]) -> object:
    if scope.sealed and name not in op_kinds.SIZES:
        measured = op_kinds.only_measured(name, args)
        for leaf in leaves_of((args, kwargs)):
            value = type(leaf) is PrivateTensor and all(leaf is not each for each in measured) and tracked(leaf)
            if value and any(taint.private for taint in value.taints):
                reason = (
                    "runs for each example alone, but uses a tensor from the batch that was not passed as an "
                    "argument, so each example would see the others. Pass it as one, alone or in a dict, list or tuple"
                )
                raise PrivacyError(str(value.taints[-1].fault or Fault(site_of(calling_frame()), reason)))
    return UNRELATED


class TracedCall:
    """One call: `begin` before it runs, and `finish` after."""

    def __init__(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.name, self.args, self.kwargs = func, name, args, kwargs
        self.written = op_kinds.written_by(name, args, kwargs)
        self.known: dict[int, Value] = {}
        self.op: Op | None = None
        self.outside: list[tuple[Tensor, Value]] = []

    def begin(self, latest: Batch | None, base: Taint | None = None, fault: str | None = None) -> bool:
        """Whether the call concerns a batch. It does if an operand does, or if `base` is given."""
        if self.name in op_kinds.OVERWRITES:
            self._forget_overwritten()
        taints = self._taints(latest) or ([base] if base else self._taints_by_python(latest))
        if not taints:
            return False
        self.frame = calling_frame()
        self.site = site_of(self.frame)
        self.taint = joined(taints, self.site)
        if fault:
            self.taint = self.taint._replace(fault=self.taint.fault or Fault(self.site, fault))
        batch = self.taint.batch
        if batch.open:
            batch.watcher.latest = batch
            if not fault and (self.name not in op_kinds.READS or self.name == "tolist"):
                operands = Operands(self.name, self.known, self.taint, self.frame, self.site)
                self.op = operands.op(self.func, self.args, self.kwargs, self.written)
                self.taint, self.outside = operands.taint, operands.outside
        return True

    def _forget_overwritten(self) -> None:
        for tensor in self.written:
            value = tracked(tensor)
            if value and not value.taints[0].batch.open and tensor.nbytes == tensor.untyped_storage().nbytes():
                forget(tensor)

    def _taints(self, latest: Batch | None) -> list[Taint]:
        columns = latest.columns if latest else {}
        measured, taints = op_kinds.only_measured(self.name, self.args), []
        for leaf in leaves_of((self.args, self.kwargs), columns):
            value = columns[id(leaf)][1] if id(leaf) in columns and not isinstance(leaf, int) else tracked(leaf)
            if value is None:
                if type(leaf) is PrivateTensor:
                    leaf.__class__ = Tensor  # type: ignore[assignment]  # nothing private is left in it
            elif not any(leaf is each for each in measured):
                self.known[id(leaf)] = value
                taints += value.taints
            elif (batch := value.taints[0].batch).open:
                self.known[id(leaf)] = value
                taints.append(Taint(batch))
        if self.name == "grad" and taints and (passes := next(iter(self.known.values())).memory.grad_taint):
            taints.append(passes)
        return taints

    def _taints_by_python(self, latest: Batch | None) -> list[Taint]:
        """For a call with no tracked tensor, which may still be given a size or a value from the batch."""
        if latest is None or self.name in op_kinds.READS or self.name in op_kinds.SIZES:
            return []
        leaves = leaves_of((self.args, self.kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        # Other ops' results are followed by their names. These may be kept where no name leads, as in a module.
        stores = self.written or (latest.open and (not tensors or self.name in op_kinds.CONVERSIONS))
        if (
            stores
            and (latest.was_read or latest.columns)
            and self._uses_a_read(latest, leaves, frame := calling_frame())
        ):
            if any(column_equal_to(tensor, latest) for tensor in tensors):
                return self._taints(latest)
            if not any(isinstance(tensor, nn.Parameter) for tensor in tensors):
                return [Taint(latest, private=True, fault=Fault(site_of(frame), CAME_BACK))]
        sized = latest.open and any(type(leaf) is int and latest.watcher.sizes.is_length(leaf) for leaf in leaves)
        return [Taint(latest)] if sized else []

    @staticmethod
    def _uses_a_read(latest: Batch, leaves: list[Any], frame: FrameType) -> bool:
        return any(map(latest.watcher.floats.explain, leaves)) or bool(latest.watcher.reads.reaches(frame))

    def finish(self, result: Any) -> Any:
        if self.name in op_kinds.READS:
            self._note_read(result)
        elif self.name in op_kinds.SIZES:
            return self._sizes(result)
        else:
            self.mark_results(self.written or results_in(result))
            if self.name == "unbind" and self.op and self.op.operands:  # as iterating over a tensor does
                length = Op(len, "size", self.op.operands[:1], {}, self.op.operands[:1], self.site)
                self.taint.batch.ops.add(length)
                self.taint.batch.watcher.sizes.note(len(result), Value(length, 0, Taint(self.taint.batch)), True)
        return result

    def mark_results(self, results: Sequence[Any]) -> None:
        op, taint = self.op, self.taint
        for tensor, source in self.outside:
            shared = any(isinstance(each, Tensor) and share_storage(tensor, each) for each in results)
            if shared or source.own_taint:  # a write to the view would change it too
                mark(tensor, source.op, 0, Taint(taint.batch))
        for index, tensor in enumerate(results):
            if not isinstance(tensor, Tensor):
                if op:
                    op.results.append((torch.Size(), torch.bool))
                continue
            if op:
                op.results.append((tensor.shape, tensor.dtype))
            if self.name == "grad" and (earlier := tracked(tensor)):
                taint = joined([taint, *earlier.taints], self.site)
            value = mark(tensor, op, index, taint)
            if value and op and op.in_custom_function:
                value.requires_grad = True  # as it will once the Function returns
            if value and self.written:
                value.memory.taint = taint
                value.memory.writers = [*(each for each in value.memory.writers if each.func), *filter(None, [op])]

    def _note_read(self, result: Any) -> None:
        batch = self.taint.batch
        if self.taint.private:
            batch.was_read = batch.watcher.has_read = True
            batch.watcher.reads.note_read(self.frame)
            batch.watcher.floats.note(result)
        source = next(iter(self.known.values()))
        if not batch.open or batch.size is None:  # with no loader, nothing would ever let go of them
            return
        # Lengths, say, may go to the model as a list.
        if self.name == "tolist" and self.op and len(source.shape) == 1:
            batch.columns[id(result)] = result, Value(self.op, 0, self.taint)
        elif not isinstance(result, np.ndarray):
            return
        batch.lent.append((result, result.copy(), source, self.site))

    def _sizes(self, result: Any) -> Any:
        if self.op is None:
            return result
        batch, whole = self.taint.batch, isinstance(result, torch.Size)
        batch.watcher.sizes.note_read(self.frame)
        source, is_batch_size = self.op.operands[0].op, not whole and result == batch.size
        if source and source.name in op_kinds.SHAPED_BY_VALUES and self.taint.private and not is_batch_size:
            self._note_read(result)  # len(y.unique()) is a statistic
        extents, sizes = [], batch.watcher.sizes
        for index, size in enumerate(result if whole else [result]):
            first = index == 0 if whole else self.name == "__len__" or self.args[1:] == (0,)
            # One that cannot vary stays a plain int, which anything can save.
            if first or batch.padded or not batch.size or size % batch.size == 0 or sizes.is_length(size):
                size = Extent.of(size, Value(self.op, index, Taint(batch)))
                sizes.note(int(size), size.value, leading=first or size == batch.size)
            extents.append(size)
        return torch.Size(extents) if whole else extents[0]


class _TransformedCall(TracedCall):
    """A call under torch.func. One torch.vmap is followed, as an op on the tensors that it maps."""

    def __init__(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self._dims: list[list[int | None]] = []

        def bare(leaf: Any) -> Any:
            leaf, dims = unwrapped(leaf) if isinstance(leaf, Tensor) else (leaf, [])
            self._dims.append(dims)
            return leaf

        args, kwargs = substituted((args, kwargs), bare)
        super().__init__(Vmapped(func, tuple(next(iter(dims), None) for dims in self._dims)), name, args, kwargs)

    def begin(self, latest: Batch | None, base: Taint | None = None, fault: str | None = None) -> bool:
        followed = all(len(dims) <= 1 and None not in dims for dims in self._dims)
        return self.name not in op_kinds.SIZES and super().begin(None, fault=None if followed else UNSEEN)

    def mark_results(self, results: Sequence[Any]) -> None:
        bare = [unwrapped(each) if isinstance(each, Tensor) else (each, []) for each in results]
        if self.op and not self.written:
            self.op.func = Vmapped(self.func.func, self.func.dims, tuple(next(iter(dims), 0) for _, dims in bare))
        super().mark_results([tensor for tensor, _ in bare])


def _backward(call: TracedCall) -> None:
    """Run a backward pass, and note it on each model call and leaf that it reaches."""
    op, taint = call.op, call.taint
    if op is None:
        return _run(call.func, call.args, call.kwargs)
    reached = behind(op.operands, lambda value: value.requires_grad)
    models = {value.op.func: None for value in reached if value.op and isinstance(value.op.func, EachAlone)}
    before = [model.recorded() for model in models]
    _run(call.func, call.args, call.kwargs)
    for model, count in zip(models, before, strict=True):
        model.note_backward(op, taint, count)
    with no_torch_functions():
        for value in reached:
            if value.keeps_grad:
                value.memory.writers.append(op)
                value.memory.grad_taint = taint
            # An optimizer that steps on this gradient makes the weight private, so that using it again is refused.
            meets_records = value.own_taint and value.own_taint.private
            for operand in value.op.operands if value.op and meets_records else ():
                weight = operand.op.func.tensor if operand.op and isinstance(operand.op.func, Outside) else None
                if isinstance(weight, nn.Parameter) and weight.grad is not None:
                    mark(weight.grad, None, 0, Taint(taint.batch, private=True))


def class_mean(
    func: Callable[..., Tensor], scores: Tensor, target: Tensor, layout: Layout, options: dict[str, Any]
) -> Tensor:
    """torch's mean cross-entropy on a private model's output, with each example divided by its own count of targets."""
    axis, size = layout
    with no_torch_functions():
        axis = beside(axis, int(size), scores.shape, target.shape) if axis and target.numel() > size else None
        by_example = (axis.for_any_length(target.shape, int(size)), size) if axis else (None, 0)
    return trace(_class_mean, (scores, target, func, *by_example), options)


def _class_mean(scores: Tensor, target: Tensor, func: Any, axis: Axis | None, size: int, **options: Any) -> Tensor:
    return mean_over_examples(func, scores, target, axis and (lambda tensor: axis.split(tensor, size)), **options)
