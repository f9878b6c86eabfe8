"""Training a run's recipe again on other records: reference models and the canary run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from dpadv.audit.cache import fingerprint
from dpadv.data import Data, Split
from dpadv.privacy.randomness import Secrets, secret_rng
from dpadv.training import Recipe, Run, Trainer
from dpadv.training.files import FolderLock


@dataclass(frozen=True)
class Retrainer:
    """Each training is an ordinary run in a folder of its own, so it resumes from its last checkpoint."""

    recipe: Recipe
    data: Data
    folder: Path
    scope: str  # identifies the audited model and its data
    device: torch.device
    build_model: Callable[[], nn.Module] | None
    progress: bool
    lock: FolderLock

    def reference(self, train_rows: np.ndarray, test_rows: np.ndarray) -> nn.Module:
        own, added = (
            self.data.train.subset(torch.from_numpy(train_rows)),
            self.data.test.subset(torch.from_numpy(test_rows)),
        )
        return self._train("reference", joined(own, added), train_rows.tobytes(), test_rows.tobytes())[0]

    def with_canaries(self, canaries: Split) -> tuple[nn.Module, float | None]:
        facts = canaries.pixels(slice(None)).numpy().tobytes(), canaries.labels.tolist()
        return self._train("canaries", joined(self.data.train, canaries), *facts)

    def _train(self, kind: str, train: Split, *facts: object) -> tuple[nn.Module, float | None]:
        name = fingerprint(self.scope, kind, *facts)
        # These models never leave confidential/, so they can be seeded: a resumed audit then ends as an unbroken one.
        seed = int(name, 16)
        with secret_rng(Secrets(seed).key("model"), self.device):
            model = self.build_model() if self.build_model else None
        # Nobody reads such a model's test accuracy, and attacking the whole test set for it would take minutes.
        data = Data(train, self.data.test.subset(slice(1)), self.data.classes)
        self.lock.check()
        out = self.folder / f"{kind}-{name}"
        trained, figures = Trainer(
            self.recipe, data, model=model, out=out, seed=seed, resume=True, device=self.device, progress=self.progress
        ).fit()
        return trained, figures["epsilon"]


def repeated_recipe(run: Run) -> Recipe:
    """The run's own steps, with its batch size, rate and noise whatever the number of records.

    The starting weights' history stays out of it: they never saw the canaries, and nothing here is released.
    """
    settings = run.recipe.model_dump() | {"pretrained_on_others": True}
    if run.recipe.private and run.figures.get("earlier_steps"):
        settings["epsilon"] = run.figures["own_epsilon"]
    return Recipe(**settings)


def joined(first: Split, second: Split) -> Split:
    """One split after the other. Images that are read on demand stay so."""
    labels = torch.cat([first.labels, second.labels]).numpy()
    if first.in_memory and second.in_memory:
        return Split.of(
            np.concatenate([part.pixels(slice(None)).numpy(force=True) for part in (first, second)]), labels
        )

    def read(row: int) -> np.ndarray:
        part, row = (first, row) if row < len(first) else (second, row - len(first))
        return part.pixels(slice(row, row + 1))[0].numpy(force=True)

    return Split.of(read, labels)
