"""Call a model on each example alone, and lay the outputs out as one call on the whole batch would have.

Sizes alone cannot say which arguments hold the batch (a shared [T, T] mask when B = T), or where an
output holds it (a loss, an LSTM's state). Where there is doubt, the plain model is tried once on a
few copies of the first example, and the answer is remembered.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dpadv.dropin.arguments import Arguments, by_example, copies_of_first, shape_of
from dpadv.dropin.joining import Placement, place, placement_of, rescale_gradient
from dpadv.dropin.outputs import Origin
from dpadv.dropin.placement import Axis
from dpadv.gradients import PrivacyError, map_examples, plain_calls
from dpadv.gradients.forms import widened
from dpadv.gradients.guards import Snapshot
from dpadv.gradients.outputs import Rebuild, split_output
from dpadv.gradients.tape import Call

Dims = Sequence[int | None]  # for each argument, the dimension that holds the examples
_MAX_TRIALS = 32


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
            out, pooled = place(row, how, dim), how in ("mean", "sum")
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
            self.module, one, [by_example(arguments.leaves[i], d) for i, d in split.items()], call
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
            shape = shape_of(leaf)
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
                self._shared_shapes[path] = shape_of(leaf)
            elif size > 1:  # with one example, a broadcast argument looks split too
                self._batched[path, len(shape_of(leaf))] = dim
        return dims

    def _try(self, arguments: Arguments, dims: Dims) -> tuple[int, list[Tensor]] | None:
        """A count of rows that is no other size in sight, and the plain model's outputs for it."""
        sizes = {extent for leaf in arguments.leaves for extent in shape_of(leaf)}
        count = next(n for n in itertools.count(2) if n not in sizes)
        leaves = [copies_of_first(leaf, dim, count) for leaf, dim in zip(arguments.leaves, dims, strict=True)]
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
                found = [placement_of(one, many.shape, trial[0]) for one, many in zip(shapes, trial[1], strict=True)]
            else:
                found = [("cat", min(self.batch_dim, len(shape) - 1)) if shape else None for shape in shapes]
            pooling = self._pooling(arguments, dims, len(shapes)) if None in found else []
            self._placements[key] = [where or (pooling[index], 0) for index, where in enumerate(found)]
        return self._placements[key]

    def _pooling(self, arguments: Arguments, dims: Dims, count: int) -> list[str]:
        """Whether each output is a mean or a sum over the batch, from made-up data so that no record decides it."""

        def outputs(copies: int) -> list[Tensor]:
            leaves = [copies_of_first(leaf, dim, copies) for leaf, dim in zip(arguments.leaves, dims, strict=True)]
            for leaf, dim in zip(leaves, dims, strict=True):
                if dim is not None and isinstance(leaf, Tensor):
                    leaf.fill_(1)
            return self._plain_outputs(arguments, leaves, training=False) or []

        def kind(one: Tensor, many: Tensor) -> str:
            ratio = float(many.double().abs().sum() / one.double().abs().sum())
            return "mean" if abs(ratio - 1) < 0.05 else "sum" if abs(ratio / 4 - 1) < 0.05 else self.loss_reduction

        one, four = outputs(1), outputs(4)
        return list(map(kind, one, four)) if len(one) == len(four) == count else [self.loss_reduction] * count
