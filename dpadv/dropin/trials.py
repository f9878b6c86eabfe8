"""Tries the plain model on copies of one example, where sizes alone cannot say what holds the batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dpadv.devices import is_out_of_memory
from dpadv.dropin.arguments import Arguments, copies_of_first, shape_of
from dpadv.gradients import PrivacyError
from dpadv.gradients.guards import Snapshot
from dpadv.gradients.outputs import split_output

Dims = Sequence[int | None]  # for each argument, the dimension that holds the examples
# What torch and model code raise for arguments of the wrong shape.
_WRONG_SHAPE = (RuntimeError, ValueError, IndexError, AssertionError)


@dataclass(frozen=True)
class PlainModel:
    module: nn.Module
    forward: Callable[..., Any]

    def on_copies(self, arguments: Arguments, dims: Dims) -> tuple[int, list[Tensor]] | None:
        """A count of rows that is no other size in sight, and the outputs for it. None if the shapes do not fit."""
        sizes = {extent for leaf in arguments.leaves for extent in shape_of(leaf)}
        count = next(n for n in itertools.count(2) if n not in sizes)
        leaves = [copies_of_first(leaf, dim, count) for leaf, dim in zip(arguments.leaves, dims, strict=True)]
        outputs = self.outputs(arguments, leaves, self.module.training)
        return None if outputs is None else (count, outputs)

    def outputs(self, arguments: Arguments, leaves: list[Any], training: bool) -> list[Tensor] | None:
        """The model is left as it was."""
        snapshot = Snapshot(self.module)
        try:
            if not training:
                self.module.eval()
            return [tensor.detach() for tensor in split_output(arguments.apply(self.forward, leaves))[0]]
        except _WRONG_SHAPE as error:
            if isinstance(error, PrivacyError) or is_out_of_memory(error):
                raise
            return None
        finally:
            snapshot.restore()
