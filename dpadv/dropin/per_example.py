"""Code that runs on each example alone, and so cannot couple them: `per_example(fn)`, and a `criterion`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dpadv.attacks.functions import as_module
from dpadv.dropin.arguments import Arguments, by_example, map_arguments, one_made_up_example, shape_of, without_rows
from dpadv.dropin.patch import Patch
from dpadv.gradients.forms import widened
from dpadv.gradients.outputs import Placement, Rebuild
from dpadv.internals import no_torch_functions
from dpadv.loop_check.axes import Axis, beside
from dpadv.loop_check.each_alone import EachAlone, Output
from dpadv.loop_check.layouts import Layout, layout_of
from dpadv.loop_check.opaque import trace_each_alone
from dpadv.loop_check.sizes import is_live
from dpadv.loop_check.tracer import class_mean


def per_example(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that runs `function` on each example alone, so that no example can change another's result.

    Args:
        function: gets a batch of one. Each argument that is as long as the first tensor is split along dimension 0,
            so close over anything that the examples share. It may use NumPy, which makes it slower.

    Results with one row are joined into a batch, and any others are stacked: a scalar loss becomes [B].
    Gradients flow through as usual. The loop check accepts whatever happens inside.

    >>> import torch
    >>> standardise = per_example(lambda x: x / x.max())
    >>> standardise(torch.tensor([[1.0, 2.0], [1.0, 4.0]]))
    tensor([[0.5000, 1.0000],
            [0.2500, 1.0000]])
    """
    module = as_module(function)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        size = next((leaf.shape[0] for leaf in arguments.leaves if isinstance(leaf, Tensor) and leaf.dim()), None)
        if size is None:
            raise ValueError("per_example needs a tensor with one row for each example among the arguments.")
        axes = [Axis(0) if shape_of(leaf)[:1] == (size,) else None for leaf in arguments.leaves]
        return _Mapped(module, module, arguments.with_leaves([]), axes).traced(arguments.leaves, size)

    return wrapped if isinstance(function, nn.Module) else functools.wraps(function)(wrapped)


class _Mapped:
    """One call of `function` on each example, as one op of the loop's graph."""

    def __init__(self, module: nn.Module, function: Callable[..., Any], arguments: Arguments, axes: list[Any]) -> None:
        self._module, self._function, self._arguments, self._axes = module, function, arguments, axes

    def traced(self, leaves: list[Any], size: int) -> Any:
        rebuilds = []

        def compute(given: list[Any]) -> tuple[list[Tensor], EachAlone]:
            outputs, described, rebuild = self._compute(int(size), given)
            rebuilds.append(rebuild)
            return outputs, EachAlone(self._axes, int(size), described, lambda *args: self._compute(*args[:2])[0])

        outputs, _ = trace_each_alone(leaves, compute, rows=size if is_live(size) else None)
        return rebuilds[0](outputs)

    def _compute(self, size: int, leaves: list[Any]) -> tuple[list[Tensor], list[Output], Rebuild]:
        arguments = self._arguments.with_leaves(leaves if size else one_made_up_example(leaves))
        columns = {
            index: axis.split(leaf, size or 1) if isinstance(leaf, Tensor) else by_example(leaf, 0)
            for index, (leaf, axis) in enumerate(zip(arguments.leaves, self._axes, strict=True))
            if axis
        }
        rows, rebuild = map_arguments(self._module, self._function, arguments, columns, None)
        rows = rows if size else without_rows(rows, leaves)
        rows, end_to_end = [row if row.shape[1:2] == (1,) else row.unsqueeze(1) for row in rows], Placement("cat")
        described = [Output(end_to_end, row.shape[1:], row.dtype, row.requires_grad) for row in rows]
        return list(map(end_to_end.join, rows)), described, rebuild


def as_criterion(criterion: Callable[..., Tensor], loss_reduction: str) -> nn.Module:
    """Change a loss module in place, because a script goes on using its own object. A function is wrapped."""
    module = as_module(criterion)
    if isinstance(module.forward, _Criterion):
        module.forward.undo()
    _Criterion(module, loss_reduction)
    return module


class _Criterion(Patch):
    """Scores each example by itself when it is given a private model's output, and is unchanged otherwise."""

    def __init__(self, module: nn.Module, loss_reduction: str) -> None:
        super().__init__(module)
        self._loss_reduction = loss_reduction

    def __call__(self, *args: Any, shape: Any = None, **kwargs: Any) -> Any:
        """`shape` is accepted because Opacus's ghost criterion needs it for token losses."""
        arguments, criterion = Arguments(args, kwargs), self.module
        reduction = getattr(criterion, "reduction", self._loss_reduction)
        output, layout = next(((leaf, found) for leaf in arguments.leaves if (found := layout_of(leaf))), (None, None))
        if output is None or layout is None or reduction == "none":
            return self.original(*args, **kwargs)
        if layout.size == 0:
            return output.sum()
        if type(criterion) in (nn.CrossEntropyLoss, nn.NLLLoss):
            return self._class_loss(layout, *args, **kwargs)
        split = [leaf if isinstance(leaf, Tensor) and leaf.dim() else None for leaf in arguments.leaves]
        axes = [None if leaf is None else _axis_of(leaf, output, layout) for leaf in split]
        if any(axis is None and leaf is not None for leaf, axis in zip(split, axes, strict=True)):
            return self.original(*args, **kwargs)  # whose rows these are is not known, so it is checked as any loss is
        mapped = _Mapped(criterion, self._own_loss, arguments.with_leaves([]), axes)
        losses = mapped.traced(arguments.leaves, layout.size)
        return losses.sum() if reduction == "sum" else losses.mean()

    def _own_loss(self, *args: Any, **kwargs: Any) -> Tensor:
        return widened(self.original(*args, **kwargs)).mean()

    def _class_loss(self, layout: Layout, input: Tensor, target: Tensor) -> Tensor:
        """The same result as running each example alone, in a few ops for the whole batch."""
        criterion: Any = self.module
        if criterion.reduction == "sum" or target.is_floating_point():
            return self.original(input, target)
        options = {"weight": criterion.weight, "ignore_index": criterion.ignore_index}
        if isinstance(criterion, nn.NLLLoss):
            return class_mean(F.nll_loss, input, target, layout, options)
        options["label_smoothing"] = criterion.label_smoothing
        return class_mean(F.cross_entropy, input, target, layout, options)


def _axis_of(argument: Tensor, output: Tensor, layout: Layout) -> Axis | None:
    """Where one of a criterion's arguments holds the examples, given where the model's `output` does."""
    own = layout_of(argument)
    with no_torch_functions():
        axis = own.axis if own else layout.axis and beside(layout.axis, int(layout.size), output.shape, argument.shape)
        return axis and axis.for_any_length(argument.shape, int(layout.size))
