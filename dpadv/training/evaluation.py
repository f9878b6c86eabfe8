"""Accuracy on the public test set, and the per-epoch probe that the auditor reads."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dpadv.attacks import PGD, survives
from dpadv.data.splits import Data, Split, to_float
from dpadv.privacy.randomness import Secrets, secret_rng
from dpadv.training.hardware import BatchTooLarge, halved, memory_guard
from dpadv.training.ranks import Ranks

PROBE_SIZE = 4096
PUBLIC_KEY = bytes(32)  # for draws that protect nothing, and must not tell anything about a seed


@dataclass
class Evaluator:
    device: torch.device
    memory_format: torch.memory_format
    batch_size: int

    def accuracy(self, model: nn.Module, split: Split, attack: PGD | None, ranks: Ranks) -> float:
        """The share of `split` that the model gets right, under `attack` too if there is one."""
        starts = Secrets(0)

        def right(x: Tensor, indices: Tensor) -> Tensor:
            key = starts.key("evaluation", int(indices[0]))
            return survives(model, x, split.labels[indices].to(self.device), attack, batch_size=len(x), key=key)

        share = ranks.share(torch.arange(len(split)))
        correct = self._fill(torch.empty(len(share), dtype=torch.bool), right, split, share)
        return sum(ranks.gather(int(correct.sum()))) / len(split)

    def probe(self, model: nn.Module, data: Data) -> dict[str, Tensor]:
        """Logits and true labels of the same few thousand records of each split. Confidential."""
        tensors = {}
        for name, split in (("train", data.train), ("test", data.test)):
            indices = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:PROBE_SIZE]
            logits = torch.empty(len(indices), len(data.classes), device=self.device)
            tensors[f"{name}_logits"] = self._fill(logits, lambda x, _: model(x), split, indices)
            tensors[f"{name}_labels"] = split.labels[indices]
        return tensors

    def _fill(self, out: Tensor, function: Callable[[Tensor, Tensor], Tensor], split: Split, indices: Tensor) -> Tensor:
        """Set `out` to `function(images, indices)`, batch by batch. A list of small results would fragment the heap."""
        done = 0
        with secret_rng(PUBLIC_KEY, self.device), torch.no_grad():
            while len(part := indices[done : done + self.batch_size]):
                try:
                    with memory_guard():
                        images = to_float(split.pixels(part).to(self.device), self.memory_format)
                        out[done : done + len(part)] = function(images, part)
                    done += len(part)
                except BatchTooLarge:
                    self.batch_size = halved(self.batch_size)
        return out
