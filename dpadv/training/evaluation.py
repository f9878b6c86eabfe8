"""Accuracy on the public test set, and the per-epoch probe that the auditor reads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from dpadv.attacks import PGD
from dpadv.attacks.evaluation import survivors
from dpadv.data.splits import Data
from dpadv.data.store import Split, to_float
from dpadv.gradients import channels_last_ops
from dpadv.privacy.randomness import secret_rng
from dpadv.replay import Replayed
from dpadv.training.hardware import BatchTooLarge, halved, memory_guard
from dpadv.training.ranks import Ranks

T = TypeVar("T")
PROBE_SIZE = 4096
PUBLIC_KEY = bytes(32)  # for draws that protect nothing, and must not tell anything about a seed


@dataclass
class Evaluator:
    device: torch.device
    memory_format: torch.memory_format
    batch_size: int
    replay: bool
    _predictors: dict[nn.Module, Callable[[Tensor], Tensor]] = field(default_factory=dict)

    def accuracy(self, model: nn.Module, split: Split, attack: PGD | None, ranks: Ranks) -> float:
        """The share of `split` that the model gets right, under `attack` too if there is one."""
        share = split.subset(ranks.share(torch.arange(len(split))))

        def read(rows: Tensor) -> tuple[Tensor, Tensor]:
            return self._images(share, rows), share.labels[rows].to(self.device)

        correct = self._within_memory(
            lambda: survivors(model, read, len(share), attack, self.batch_size, PUBLIC_KEY, self.replay)
        )
        return sum(ranks.gather(int(correct.sum()))) / len(split)

    def probe(self, model: nn.Module, data: Data) -> dict[str, Tensor]:
        """Logits and true labels of the same few thousand records of each split. Confidential."""
        if model not in self._predictors:
            predict = partial(_logits, model)
            self._predictors[model] = Replayed(predict, model) if self.replay else predict

        def fill(logits: Tensor, split: Split, indices: Tensor) -> None:
            # Into one tensor, because a list of small results would fragment the heap.
            for out, rows in zip(logits.split(self.batch_size), indices.split(self.batch_size), strict=True):
                out.copy_(self._predictors[model](self._images(split, rows)))

        tensors: dict[str, Tensor] = {}
        for name, split in (("train", data.train), ("test", data.test)):
            indices = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:PROBE_SIZE]
            logits = torch.empty(len(indices), len(data.classes), device=self.device)
            self._within_memory(partial(fill, logits, split, indices))
            tensors |= {f"{name}_logits": logits, f"{name}_labels": split.labels[indices]}
        return tensors

    def _images(self, split: Split, rows: Tensor) -> Tensor:
        return to_float(split.pixels(rows).to(self.device), self.memory_format)

    def _within_memory(self, work: Callable[[], T]) -> T:
        while True:
            try:
                with memory_guard(), secret_rng(PUBLIC_KEY, self.device), torch.no_grad():
                    return work()
            except BatchTooLarge:
                self.batch_size = halved(self.batch_size)


def _logits(model: nn.Module, x: Tensor) -> Tensor:
    with channels_last_ops(x):
        return model(x)
