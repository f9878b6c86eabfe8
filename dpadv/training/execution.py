"""How a run's steps are carried out: on what device, in what precision, and whether from a recording."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dpadv.privacy.key_context import extended_history, step_context
from dpadv.replay import Replayed
from dpadv.training.feed import Feed
from dpadv_kernels import check_kernels


@dataclass
class Execution:
    device: torch.device
    bf16: bool  # for the forward and backward passes; weights, norms, sums and noise are always float32
    replay: bool
    seeded: bool = False
    history: str = ""  # of the private steps so far: see `key_context`

    def __post_init__(self) -> None:
        check_kernels(self.device)  # before the run has written or spent anything

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def scalar(self, value: float) -> Tensor:
        """A number that changes between steps, as a recording needs it."""
        return torch.full((), value, device=self.device)

    def replayed(
        self, step: Callable[..., Any], model: nn.Module, sums: Callable[[], Sequence[Tensor]]
    ) -> Callable[..., Any]:
        # A resumed run takes ordinary steps where an unbroken one replays, and with a seed they must end alike.
        return Replayed(step, model, sums, exact=self.seeded) if self.replay else step

    def history_with(self, feed: Feed) -> str:
        """Add the step whose sum is now complete to the history, and return that. All ranks call this together."""
        precision = torch.bfloat16 if self.bf16 else None
        context = step_context(self.device, precision, self.replay, feed.sizes)
        self.history = extended_history(self.history, *feed.ranks.gather(context))
        return self.history
