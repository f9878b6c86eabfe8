"""A model's output as a list of tensors and a way to put it together again."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpadv.internals import pytree

Rebuild = Callable[[Sequence[Tensor]], Any]
Outputs = tuple[list[Tensor], Rebuild]


class Placement(NamedTuple):
    """Where a whole batch's output holds the examples."""

    how: str  # "cat" or "stack" along `dim`; or "mean" or "sum" if the batch shares it
    dim: int = 0

    def join(self, rows: Tensor) -> Tensor:
        """The batch's output from the examples' own, [B, ...]."""
        if self.how in ("cat", "stack"):
            if len(rows) == 1:  # the model's own output, which squeeze() may have left with no such dimension
                return rows[0]
            moved = rows.movedim(0, self.dim)
            return moved.flatten(self.dim, self.dim + 1) if self.how == "cat" else moved
        if not rows.is_floating_point():
            return rows[0] if self.how == "mean" and len(rows) and (rows == rows[0]).all() else rows.sum(0)
        # An example whose labels are all ignored has a loss of 0/0, and no gradient.
        total = rows.nansum(0)
        return total / max(1, len(rows)) if self.how == "mean" else total


def split_output(output: Any) -> Outputs:
    if isinstance(output, Tensor):
        return [output], lambda tensors: tensors[0]
    leaves, structure = pytree.tree_flatten(output)
    parts = [_split_leaf(leaf) for leaf in leaves]
    layout = [(len(tensors), rebuild) for tensors, rebuild in parts]

    def rebuild(tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        return pytree.tree_unflatten([make([next(remaining) for _ in range(n)]) for n, make in layout], structure)

    return [tensor for tensors, _ in parts for tensor in tensors], rebuild


def _split_leaf(leaf: Any) -> Outputs:
    if isinstance(leaf, Tensor):
        return split_output(leaf)
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        tensors, fields = split_output({field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)})

        def rebuild(values: Sequence[Tensor]) -> Any:
            twin = copy.copy(leaf)
            for name, value in fields(values).items():
                object.__setattr__(twin, name, value)
            return twin

        return tensors, rebuild
    if isinstance(leaf, torch.distributions.Distribution):
        raise ValueError("The model returns a Distribution. Return its parameters, and build it outside the model.")
    # Any other object, such as a key-value cache, would hold the tensors of a batch of one.
    kept = leaf if isinstance(leaf, bool | int | float | str) else None
    return [], lambda _: kept


def join_outputs(parts: Sequence[Outputs]) -> Outputs:
    """The outputs of several groups of examples, one after the other."""
    if len({tuple(tensor.shape[1:] for tensor in tensors) for tensors, _ in parts}) > 1:
        raise ValueError(
            "The shape of the model's output differs between examples. Pad it to a length that does not depend on "
            "the data, for instance with pad_packed_sequence's total_length."
        )
    return [torch.cat(column) for column in zip(*(tensors for tensors, _ in parts), strict=True)], parts[0][1]
