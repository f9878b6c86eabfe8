"""Which of a model's arguments hold the batch, and in which dimension.

A shared [T, T] mask looks like a batch when B = T. Where there is doubt, each way is tried once and remembered.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dpadv.dropin.arguments import Arguments, shape_of
from dpadv.dropin.trials import Dims, PlainModel
from dpadv.gradients import PrivacyError

_MAX_TRIALS = 32


@dataclass
class InputLayout:
    model: PlainModel
    batch_dim: int
    shared: Collection[str | int]
    _batched: dict[Any, int] = field(default_factory=dict)
    _shared_shapes: dict[Any, tuple[int, ...]] = field(default_factory=dict)

    def leader(self, arguments: Arguments) -> tuple[int, int]:
        """The first tensor argument, which always holds the batch, and the dimension in which it does."""
        for index, (path, leaf) in enumerate(zip(arguments.paths, arguments.leaves, strict=True)):
            if isinstance(leaf, Tensor) and leaf.dim() and path[0].key not in self.shared:
                return index, min(self.batch_dim, leaf.dim() - 1)
        raise PrivacyError("The private model was called with no tensor, so its examples cannot be told apart.")

    def batch_size(self, arguments: Arguments) -> int:
        index, dim = self.leader(arguments)
        return arguments.leaves[index].shape[dim]

    def dims(self, arguments: Arguments) -> Dims:
        size, options = self.batch_size(arguments), self._options(arguments)
        dims: Dims = [choices[0] for choices in options]
        if any(len(choices) > 1 for choices in options):
            trials = itertools.islice(itertools.product(*options), _MAX_TRIALS)
            # If no way fits, the model takes only one example at a time, or its own error is about to be seen.
            dims = next((trial for trial in trials if self.model.on_copies(arguments, trial)), dims)
        for path, leaf, dim in zip(arguments.paths, arguments.leaves, dims, strict=True):
            if dim is None:
                self._shared_shapes[path] = shape_of(leaf)
            elif size > 1:  # with one example, a broadcast argument looks split too
                self._batched[path, len(shape_of(leaf))] = dim
        return dims

    def _options(self, arguments: Arguments) -> list[list[int | None]]:
        (leader, leader_dim), size = self.leader(arguments), self.batch_size(arguments)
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
        return options
