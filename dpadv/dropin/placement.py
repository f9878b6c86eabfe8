"""Which entries of a tensor belong to which example, followed from a model's output to the loss.

Sizes alone would not do: a Poisson batch is now and then exactly as large as a sequence is long.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


def torch_ops(names: str) -> frozenset[Any]:
    """The ops of these names, as methods and as functions."""
    return frozenset(getattr(home, name) for name in names.split() for home in (Tensor, torch) if hasattr(home, name))


_RESHAPES = torch_ops("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze")


class Axis(NamedTuple):
    """Along `dim`, the examples take turns of `run` entries each."""

    dim: int
    run: int = 1

    def split(self, tensor: Tensor, size: int) -> Tensor:
        """[B, ...], where item b is the tensor as it would be for example b alone."""
        turns = tensor.unflatten(self.dim, (-1, size, self.run)).movedim(self.dim + 1, 0)
        return turns.flatten(self.dim + 1, self.dim + 2)


def follow(axis: Axis | None, size: int, func: Any, source: Tensor, result: Tensor) -> Axis | None:
    """Where `result` holds the examples that `source` held along `axis`, or None if that is not known."""
    if axis is None or not result.numel():
        return None
    dim, before, after = axis.dim, source.shape, result.shape
    if func in _RESHAPES:
        return _reshaped(axis.run * math.prod(before[dim + 1 :]), size, after)
    if size > 1 and result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
        steps = list(zip(after, result.stride(), strict=True))
        step = before[dim], source.stride(dim)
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


def beside(axis: Axis, size: int, output: torch.Size, other: torch.Size) -> Axis | None:
    """Where a target, or another argument of a loss, holds the examples that `output` holds along `axis`."""
    if axis.dim > 1 and other == output[:1] + output[2:]:  # it lacks the classes
        return Axis(axis.dim - 1, axis.run)
    if other[: axis.dim + 1] == output[: axis.dim + 1]:
        return axis
    return Axis(0) if other[:1] == (size,) else None
