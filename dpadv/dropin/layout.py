"""Call a model on each example alone, and lay the outputs out as one call on the whole batch would have.

Sizes alone cannot say which arguments hold the batch (a shared [T, T] mask when B = T), or where an
output holds it (a loss, an LSTM's state). Where there is doubt, the plain model is tried once on a
few copies of the first example, and the answer is remembered.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpadv.dropin.outputs import Origin
from dpadv.dropin.placement import Axis
from dpadv.gradients import PrivacyError, map_examples, plain_calls
from dpadv.gradients.forms import widened
from dpadv.gradients.guards import Snapshot
from dpadv.gradients.outputs import Rebuild, split_output
from dpadv.gradients.tape import Call
from dpadv.internals import pytree

Dims = Sequence[int | None]  # for each argument, the dimension that holds the examples
Placement = tuple[str, int]  # ("cat" or "stack", dimension), or ("mean" or "sum", 0) if the batch shares it
_MAX_TRIALS = 32


class Arguments:
    """A call's arguments as a flat list."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._named: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        # A tokenizer's BatchEncoding and its like are mappings that pytree does not open.
        opened = {k: dict(v) if isinstance(v, Mapping) else v for k, v in self._named.items()}
        found, self._structure = pytree.tree_flatten_with_path(opened, is_leaf=_is_python_column)
        self.paths: list[Any] = [path for path, _ in found]
        self.leaves = [leaf for _, leaf in found]

    def apply(self, forward: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        named = pytree.tree_unflatten(leaves, self._structure)
        for name, given in self._named.items():
            if isinstance(given, Mapping):
                named[name] = like_mapping(given, named[name])
        args = [value for name, value in named.items() if isinstance(name, int)]
        return forward(*args, **{name: value for name, value in named.items() if isinstance(name, str)})


def like_mapping(original: Any, items: dict[Any, Any]) -> Any:
    twin = copy.copy(original)
    for key, value in items.items():
        twin[key] = value
    return twin


def _is_python_column(value: Any) -> bool:
    return type(value) in (list, tuple) and not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(value))


def _shape(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, Tensor | np.ndarray):
        return tuple(leaf.shape)
    return (len(leaf),) if _is_python_column(leaf) else ()


def _copies_of_first(leaf: Any, dim: int | None, count: int) -> Any:
    if dim is None:
        return leaf
    if isinstance(leaf, Tensor):
        return leaf.detach().narrow(dim, 0, 1).repeat_interleave(count, dim)
    return leaf.take([0] * count, dim) if isinstance(leaf, np.ndarray) else leaf[:1] * count


def _column(leaf: Any, dim: int) -> Any:
    """Something whose item b is the argument for a batch that holds only example b."""
    if isinstance(leaf, Tensor):
        return leaf.movedim(dim, 0).unsqueeze(dim + 1)
    return [leaf.take([b], dim) if isinstance(leaf, np.ndarray) else leaf[b : b + 1] for b in range(_shape(leaf)[dim])]


@dataclass
class Layout:
    """What is known of one module's arguments and outputs."""

    module: nn.Module
    forward: Callable[..., Any]
    batch_dim: int
    loss_reduction: str
    shared: Collection[str | int]
    _batched: dict[Any, int] = field(default_factory=dict)
    _shared_shapes: dict[Any, tuple[int, ...]] = field(default_factory=dict)
    _placements: dict[Any, list[Placement]] = field(default_factory=dict)

    def batch_size(self, arguments: Arguments) -> int:
        index, dim = self._leader(arguments)
        return arguments.leaves[index].shape[dim]

    def run(self, arguments: Arguments, call: Call | None, scale: int) -> tuple[list[tuple[Tensor, Origin]], Rebuild]:
        """The outputs, whose gradients are multiplied by `scale` as they enter the model.

        That happens in float32: a mean's 1/B, rounded to 16 bits, would let one record change all the others.
        """
        size = self.batch_size(arguments)
        rows, placements, rebuild = self._rows(arguments, call) if size else self._no_rows(arguments, call)
        placed = []
        for row, (how, dim) in zip(rows, placements, strict=True):
            narrow = row.dtype
            if row.requires_grad and self.loss_reduction == "mean":
                row = rescale_gradient(widened(row), scale)
            out, pooled = _place(row, how, dim), how in ("mean", "sum")
            axis = Axis(dim, out.shape[dim] // size) if size and not pooled and dim < out.dim() else None
            reduction = how if pooled else None
            placed.append((out, Origin(size, self.loss_reduction, axis, pooled, narrow, reduction=reduction)))
        return placed, rebuild

    def _leader(self, arguments: Arguments) -> tuple[int, int]:
        """The first tensor argument, which always holds the batch, and the dimension in which it does."""
        for index, (path, leaf) in enumerate(zip(arguments.paths, arguments.leaves, strict=True)):
            if isinstance(leaf, Tensor) and leaf.dim() and path[0].key not in self.shared:
                return index, min(self.batch_dim, leaf.dim() - 1)
        raise PrivacyError("The private model was called with no tensor, so its examples cannot be told apart.")

    def _rows(self, arguments: Arguments, call: Call | None) -> tuple[list[Tensor], list[Placement], Rebuild]:
        dims = self._argument_dims(arguments)
        leader, _ = self._leader(arguments)
        split = {index: dim for index, dim in [(leader, dims[leader]), *enumerate(dims)] if dim is not None}

        def one(*example: Any) -> Any:
            own = dict(zip(split, example, strict=True))
            return arguments.apply(self.forward, [own.get(i, leaf) for i, leaf in enumerate(arguments.leaves)])

        rows, rebuild = map_examples(
            self.module, one, [_column(arguments.leaves[i], d) for i, d in split.items()], call
        )
        return rows, self._output_placements(arguments, dims, [row.shape[1:] for row in rows]), rebuild

    def _no_rows(self, arguments: Arguments, call: Call | None) -> tuple[list[Tensor], list[Placement], Rebuild]:
        """Many models fail on an empty batch, so the output's shapes come from one made-up example."""
        made_up = copy.copy(arguments)
        made_up.leaves = [
            leaf.new_ones([extent or 1 for extent in leaf.shape]) if isinstance(leaf, Tensor) and not leaf.numel()
            else [""] if isinstance(leaf, list | tuple) and not leaf
            else leaf
            for leaf in arguments.leaves
        ]  # fmt: skip
        rows, placements, rebuild = self._rows(made_up, None)
        # backward() and an attack's autograd.grad must still find a graph.
        empty = [leaf.sum() for leaf in arguments.leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        zero = 0 * sum(empty, call.anchor if call else torch.zeros(()))
        return [row.detach()[:0] + zero if row.is_floating_point() else row[:0] for row in rows], placements, rebuild

    def _argument_dims(self, arguments: Arguments) -> Dims:
        leader, leader_dim = self._leader(arguments)
        size = arguments.leaves[leader].shape[leader_dim]
        options: list[list[int | None]] = []
        for index, (path, leaf) in enumerate(zip(arguments.paths, arguments.leaves, strict=True)):
            shape = _shape(leaf)
            # Splitting comes first: a shared argument that held examples would let each see the others.
            matches = sorted((d for d, extent in enumerate(shape) if extent == size), key=lambda d: d != self.batch_dim)
            if index == leader:
                options.append([leader_dim])
            elif not matches or path[0].key in self.shared or self._shared_shapes.get(path) == shape:
                options.append([None])
            elif self._batched.get((path, len(shape))) in matches:
                options.append([self._batched[path, len(shape)]])
            else:
                options.append([*matches, None])
        dims: Dims = [choices[0] for choices in options]
        if any(len(choices) > 1 for choices in options):
            trials = itertools.islice(itertools.product(*options), _MAX_TRIALS)
            dims = next((trial for trial in trials if self._try(arguments, trial)), dims)
        for path, leaf, dim in zip(arguments.paths, arguments.leaves, dims, strict=True):
            if dim is None:
                self._shared_shapes[path] = _shape(leaf)
            elif size > 1:  # with one example, a broadcast argument looks split too
                self._batched[path, len(_shape(leaf))] = dim
        return dims

    def _try(self, arguments: Arguments, dims: Dims) -> tuple[int, list[Tensor]] | None:
        """A count of rows that is no other size in sight, and the plain model's outputs for it."""
        sizes = {extent for leaf in arguments.leaves for extent in _shape(leaf)}
        count = next(n for n in itertools.count(2) if n not in sizes)
        leaves = [_copies_of_first(leaf, dim, count) for leaf, dim in zip(arguments.leaves, dims, strict=True)]
        outputs = self._plain_outputs(arguments, leaves, self.module.training)
        return None if outputs is None else (count, outputs)

    def _plain_outputs(self, arguments: Arguments, leaves: list[Any], training: bool) -> list[Tensor] | None:
        snapshot = Snapshot(self.module)
        try:
            if not training:
                self.module.eval()
            with plain_calls():
                return [tensor.detach() for tensor in split_output(arguments.apply(self.forward, leaves))[0]]
        except Exception:
            return None
        finally:
            snapshot.restore()

    def _output_placements(self, arguments: Arguments, dims: Dims, shapes: list[torch.Size]) -> list[Placement]:
        ones = [tuple(d for d, extent in enumerate(shape) if extent == 1) for shape in shapes]
        key = tuple(arguments.paths), tuple(map(len, shapes)), tuple(ones)
        if key not in self._placements:
            trial = None if ones == [(self.batch_dim,)] else self._try(arguments, dims)
            if trial and len(trial[1]) == len(shapes):
                found = [_placement(one, many.shape, trial[0]) for one, many in zip(shapes, trial[1], strict=True)]
            else:
                found = [("cat", min(self.batch_dim, len(shape) - 1)) if shape else None for shape in shapes]
            pooling = self._pooling(arguments, dims, len(shapes)) if None in found else []
            self._placements[key] = [where or (pooling[index], 0) for index, where in enumerate(found)]
        return self._placements[key]

    def _pooling(self, arguments: Arguments, dims: Dims, count: int) -> list[str]:
        """Whether each output is a mean or a sum over the batch, from made-up data so that no record decides it."""

        def outputs(copies: int) -> list[Tensor]:
            leaves = [_copies_of_first(leaf, dim, copies) for leaf, dim in zip(arguments.leaves, dims, strict=True)]
            for leaf, dim in zip(leaves, dims, strict=True):
                if dim is not None and isinstance(leaf, Tensor):
                    leaf.fill_(1)
            return self._plain_outputs(arguments, leaves, training=False) or []

        def kind(one: Tensor, many: Tensor) -> str:
            ratio = float(many.double().abs().sum() / one.double().abs().sum())
            return "mean" if abs(ratio - 1) < 0.05 else "sum" if abs(ratio / 4 - 1) < 0.05 else self.loss_reduction

        one, four = outputs(1), outputs(4)
        return list(map(kind, one, four)) if len(one) == len(four) == count else [self.loss_reduction] * count


class _RescaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad * ctx.scale, None


def rescale_gradient(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else _RescaledGradient.apply(tensor, scale)


def _place(rows: Tensor, how: str, dim: int) -> Tensor:
    if how in ("cat", "stack"):
        if len(rows) == 1:
            return rows[0]
        moved = rows.movedim(0, dim)
        return moved.flatten(dim, dim + 1) if how == "cat" else moved
    if not rows.is_floating_point():
        return rows[0] if how == "mean" and len(rows) and (rows == rows[0]).all() else rows.sum(0)
    # An example whose labels are all ignored has a loss of 0/0, and no gradient.
    total = rows.nansum(0)
    return total / max(1, len(rows)) if how == "mean" else total


def _placement(one: torch.Size, many: torch.Size, count: int) -> Placement | None:
    """Where an output holds the examples, if it does, from its shape for one example and for `count`."""
    if one == many:
        return None
    for dim in range(len(many)):
        if dim < len(one) and many == (*one[:dim], one[dim] * count, *one[dim + 1 :]):
            return "cat", dim
    for dim in range(len(many)):
        if many == (*one[:dim], count, *one[dim:]):
            return "stack", dim
    raise PrivacyError(
        f"An output has shape {tuple(one)} for one example and {tuple(many)} for {count}, so it relates examples to "
        "each other, which per-example clipping cannot bound. Return one result for each example. If an argument "
        "that all examples share was split, name it in `shared_arguments`."
    )
