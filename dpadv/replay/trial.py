"""Recording on made-up inputs, and checking the result against ordinary PyTorch. No record's data is involved."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dpadv.internals import pytree
from dpadv.replay.errors import ReplayMismatch, Unrecordable
from dpadv.replay.op_list import OpList

_ROUNDING = 1e-3  # of the results' norm: what a replay may always differ by
_UNREPEATABLE = 0.1  # where two ordinary runs differ by more, a comparison tells nothing


@dataclass(frozen=True)
class Trial:
    """A step whose `inputs` are stand-ins. It adds to `sums`, and may update `buffers`."""

    inputs: Sequence[Tensor]
    sums: Sequence[Tensor]
    buffers: Sequence[Tensor]

    def op_list(self) -> OpList:
        return OpList(self.inputs[0].device, (*self.inputs, *self.sums, *self.buffers))

    @contextmanager
    def made_up(self, seed: int) -> Iterator[None]:
        """Fill the inputs, empty the sums and seed the generators. Afterwards all is as it was.

        A single number is a setting, and is only halved on odd seeds, so that it stays valid. Integers are 0 or 1,
        which any classifier takes as labels.
        """
        device = self.inputs[0].device
        settings = [tensor for tensor in self.inputs if not tensor.dim()]
        saved = [(tensor, tensor.clone()) for tensor in (*settings, *self.sums, *self.buffers)]
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        state = generator.get_state()
        try:
            generator.manual_seed(seed)
            for tensor in self.inputs:
                if tensor.dim():
                    tensor.uniform_() if tensor.is_floating_point() else tensor.random_(2)
                elif tensor.is_floating_point():
                    tensor.div_(1 + seed % 2)
            for total in self.sums:
                total.zero_()
            torch.clear_autocast_cache()  # a cached copy of a weight would pass for a constant
            yield
        finally:
            generator.set_state(state)
            for tensor, before in saved:
                tensor.copy_(before)

    def check(self, work: Callable[[], Any], replay: Callable[[], Any], exact: bool) -> None:
        """Raise unless `replay`, recorded under seed 0, gives what `work` gives on other inputs and random draws."""
        expected = self._results(work)
        error = _distance(self._results(replay), expected)
        if not error:
            return

        def watched() -> Any:
            with self.op_list():
                return work()

        # A GPU may add in any order, and an attack's sign step enlarges that. A second run shows by how much.
        noise = _distance(self._results(watched), expected)
        if error > _ROUNDING + 4 * noise:
            raise ReplayMismatch(
                f"On made-up inputs, the recorded step differs from the ordinary one by {error:.2%}, so the run has "
                "stopped before using it. Train with ordinary steps: cuda_graphs=False, or --no-replay."
            )
        if exact or noise > _UNREPEATABLE:
            raise Unrecordable("its recording does not round exactly as an ordinary step does")

    def _results(self, run: Callable[[], Any]) -> Tensor:
        with self.made_up(seed=1):
            outputs = [leaf for leaf in pytree.tree_leaves(run()) if isinstance(leaf, Tensor)]
            results = torch.cat([tensor.detach().flatten().float() for tensor in (*outputs, *self.sums, *self.buffers)])
        return results.nan_to_num_(0.0, 0.0, 0.0)


def _distance(actual: Tensor, expected: Tensor) -> float:
    if torch.equal(actual, expected):
        return 0.0
    difference, size = (torch.linalg.vector_norm(x, dtype=torch.float64).item() for x in (actual - expected, expected))
    return difference / max(size, difference)
