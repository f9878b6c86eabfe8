"""Where each of a model's outputs would hold the examples, had it been called on the whole batch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dpadv.dropin.arguments import Arguments, copies_of_first
from dpadv.dropin.trials import Dims, PlainModel
from dpadv.gradients import PrivacyError
from dpadv.gradients.outputs import Placement


@dataclass
class OutputLayout:
    model: PlainModel
    batch_dim: int
    loss_reduction: str
    _known: dict[Any, list[Placement]] = field(default_factory=dict)

    def placements(self, arguments: Arguments, dims: Dims, shapes: list[torch.Size]) -> list[Placement]:
        """From the outputs' `shapes` for one example. A loss or an LSTM's state needs a trial, which is remembered."""
        ones = [tuple(d for d, extent in enumerate(shape) if extent == 1) for shape in shapes]
        key = tuple(arguments.paths), tuple(map(len, shapes)), tuple(ones)
        if key not in self._known:
            trial = None if ones == [(self.batch_dim,)] else self.model.on_copies(arguments, dims)
            if trial and len(trial[1]) == len(shapes):
                found = [_placement(one, many.shape, trial[0]) for one, many in zip(shapes, trial[1], strict=True)]
            else:
                found = [Placement("cat", min(self.batch_dim, len(shape) - 1)) if shape else None for shape in shapes]
            pooling = self._pooling(arguments, dims, len(shapes)) if None in found else []
            self._known[key] = [where or Placement(pooling[index]) for index, where in enumerate(found)]
        return self._known[key]

    def _pooling(self, arguments: Arguments, dims: Dims, count: int) -> list[str]:
        """Whether each output is a mean or a sum over the batch, from made-up data so that no record decides it."""

        def outputs(copies: int) -> list[Tensor]:
            leaves = [copies_of_first(leaf, dim, copies) for leaf, dim in zip(arguments.leaves, dims, strict=True)]
            for leaf, dim in zip(leaves, dims, strict=True):
                if dim is not None and isinstance(leaf, Tensor):
                    leaf.fill_(1)
            return self.model.outputs(arguments, leaves, training=False) or []

        def kind(one: Tensor, many: Tensor) -> str:
            ratio = float(many.double().abs().sum() / one.double().abs().sum())
            return "mean" if abs(ratio - 1) < 0.05 else "sum" if abs(ratio / 4 - 1) < 0.05 else self.loss_reduction

        one, four = outputs(1), outputs(4)
        return list(map(kind, one, four)) if len(one) == len(four) == count else [self.loss_reduction] * count


def _placement(one: torch.Size, many: torch.Size, count: int) -> Placement | None:
    """Where an output holds the examples, if it does, from its shape for one example and for `count`."""
    if one == many:
        return None
    for dim in range(len(many)):
        if dim < len(one) and many == (*one[:dim], one[dim] * count, *one[dim + 1 :]):
            return Placement("cat", dim)
    for dim in range(len(many)):
        if many == (*one[:dim], count, *one[dim:]):
            return Placement("stack", dim)
    raise PrivacyError(
        f"An output has shape {tuple(one)} for one example and {tuple(many)} for {count}, so it relates examples to "
        "each other, which per-example clipping cannot bound. Return one result for each example. If an argument "
        "that all examples share was split, name it in `shared_arguments`."
    )
