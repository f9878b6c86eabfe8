"""Reading a finished run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from dpadv.data import NAMED_SETS, Data
from dpadv.data.sources import BuiltIn
from dpadv.models import BUILT_IN, names_code
from dpadv.training.checkpoint import load_checkpoint
from dpadv.training.files import RunFolder
from dpadv.training.preparation import architecture, lay_out
from dpadv.training.recipe import Recipe
from dpadv.training.records import read_json, read_record, read_weights
from dpadv.training.release import with_earlier
from dpadv.training.run_data import Source, data_digest, data_for
from dpadv.training.weight_files import check_started_from, describe, earlier_training


@dataclass(frozen=True)
class Probe:
    """The model's outputs after one epoch, on records that are the same for every epoch. Confidential."""

    epoch: int  # counts from 1
    train_logits: Tensor
    train_labels: Tensor
    test_logits: Tensor
    test_labels: Tensor


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    recipe: Recipe
    figures: dict[str, Any]  # run.json

    def load_model(self, *, model: nn.Module | None = None, trust_code: bool = False) -> nn.Module:
        """See `dpadv.load_model`."""
        if model is None and names_code(self.recipe.model) and not trust_code:
            raise ValueError(
                f"{self.folder.figures} names the code {self.recipe.model!r}, and importing that would run it: "
                "pass trust_code=True (--trust-code) if you trust it, or build the model yourself and pass `model=`"
            )
        with torch.random.fork_rng(devices=[]):
            loaded = architecture(self.recipe, tuple(self.figures["shape"]), len(self.figures["classes"]), model)
        weights = read_weights(self.folder.weights)[0]
        try:
            loaded.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"{self.folder.weights} does not fit the model: {error}") from error
        describe(self.folder.weights).mark(loaded, weights)
        if model is None and self.recipe.model in BUILT_IN:
            lay_out(loaded, torch.channels_last)
        return loaded.eval()

    @property
    def source(self) -> str | None:
        """The name or path that the data came from; None for tensors and Datasets."""
        return self._origin()["source"]

    def load_data(self, source: Source | None = None) -> Data:
        """The data that the run trained on, from `source` if it has moved. Any other data is refused."""
        origin = self._origin()
        if not (source := source or (BuiltIn(self.source) if self.source in NAMED_SETS else self.source)):
            raise ValueError(f"{self.folder.root} was trained on data passed in from Python: pass the same data again")
        data = data_for(source, self.folder, origin["image_size"], origin.get("pixel_max"))
        if data_digest(data) != load_checkpoint(self.folder.checkpoint).identity.data:
            raise ValueError(
                f"{data.source or 'this'} is not the data that {self.folder.root} was trained on: give that"
            )
        return data

    def check_starting_weights(self) -> None:
        """Refuse a file of starting weights that is no longer the one that the run used."""
        if self.recipe.weights is not None and (path := Path(self.recipe.weights).expanduser()).exists():
            check_started_from(load_checkpoint(self.folder.checkpoint), path)

    def probes(self) -> list[Probe]:
        epochs = range(1, self.recipe.epochs + 1)
        return [Probe(epoch, **_read_tensors(self.folder.probe(epoch))) for epoch in epochs]

    def _origin(self) -> dict[str, Any]:
        if not self.folder.source.exists():
            raise ValueError(f"{self.folder.source} is missing: this needs the run's confidential/ folder")
        return read_json(self.folder.source)


def open_run(directory: str | Path) -> Run:
    """A finished run. Its weights, run.json and checkpoint, as far as they are there, must belong together."""
    folder = RunFolder(Path(directory).expanduser())
    if not folder.figures.exists() and folder.checkpoint.exists():
        raise ValueError(f"{folder.root} holds no finished run: finish it with --resume")
    record = read_record(folder)
    try:
        recipe, figures = Recipe.of_record(**record.recipe_facts()), record.figures
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder.figures}: {error}") from error
    # 0.3.0 took all starting weights for public.
    if "earlier_steps" not in figures and (earlier := earlier_training(record.checkpoint, figures["recipe"])).runs:
        figures = with_earlier(figures, earlier)
    return Run(folder, recipe, figures)


def load_model(directory: str | Path, *, model: nn.Module | None = None, trust_code: bool = False) -> nn.Module:
    """A run's trained model, on the CPU and in eval mode. It takes N x C x H x W in [0, 1].

    Only run.json and model.safetensors are needed, and files from different runs are refused. If they name a
    `package.module:factory`, it is imported only with `trust_code=True`. Given a `model`, the weights are loaded
    into that instead. Either way the model carries what was spent on it into any further training by dpadv.

        model = load_model("runs/a")
        predictions = model(images).argmax(1)
    """
    return open_run(directory).load_model(model=model, trust_code=trust_code)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{path} is missing or damaged ({error}): restore a copy") from error
