"""Where a tensor holds the examples."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Axis(NamedTuple):
    """Along `dim`, the examples take turns of `run` entries each. With a run of -1 each has one turn, however long."""

    dim: int
    run: int = 1

    def split(self, tensor: Tensor, size: int) -> Tensor:
        """[B, ...], where item b is the tensor as it would be for example b alone."""
        turns = tensor.unflatten(self.dim, (1, size, -1) if self.run < 0 else (-1, size, self.run))
        return turns.movedim(self.dim + 1, 0).flatten(self.dim + 1, self.dim + 2)

    def joined(self, rows: Tensor) -> Tensor:
        """The tensor that `split` would give `rows` for."""
        turns = rows.unflatten(self.dim + 1, (1, -1) if self.run < 0 else (-1, self.run))
        return turns.movedim(0, self.dim + 1).flatten(self.dim, self.dim + 2).contiguous()

    def for_any_length(self, shape: torch.Size, size: int) -> Axis:
        return Axis(self.dim, -1) if shape[self.dim] == size * self.run else self


def beside(axis: Axis, size: int, output: torch.Size, other: torch.Size) -> Axis | None:
    """Where a target, or another argument of a loss, holds the examples that `output` holds along `axis`."""
    if axis.dim > 1 and other == output[:1] + output[2:]:  # it lacks the classes
        return Axis(axis.dim - 1, axis.run)
    if other[: axis.dim + 1] == output[: axis.dim + 1]:
        return axis
    return Axis(0) if other[:1] == (size,) else None
