"""What a run folder says about its run, and the checks that its files belong together."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from dpadv.training.checkpoint import Checkpoint, digest, load_checkpoint
from dpadv.training.files import RunFolder, check_format_version

LABEL = "dpadv"  # the key, in a weights file's metadata, of what the weights say about themselves
CLAIMS = ("strategy", "epsilon", "delta", "noise_multiplier", "sample_rate", "steps", "seeded")


@dataclass(frozen=True)
class Record:
    folder: RunFolder
    figures: dict[str, Any]  # run.json; empty until the run has finished
    checkpoint: Checkpoint | None  # None where only the released files are at hand

    def recipe_facts(self) -> dict[str, Any]:
        """The arguments of `Recipe.of_record`."""
        facts = {"data": self.figures.get("data"), "num_records": self.figures.get("num_records")}
        if (checkpoint := self.checkpoint) is None:
            started_from = self.figures.get("starting_weights_sha256")
            return facts | {"settings": self.figures["recipe"], "weights_sha256": started_from}
        if not self.figures and self.folder.source.exists():
            facts["data"] = read_json(self.folder.source).get("source")
        saved = {"origin": checkpoint.recipe_origin, "weights_sha256": checkpoint.weights_sha256}
        return facts | saved | {"settings": checkpoint.identity.recipe}


def read_record(folder: RunFolder) -> Record:
    """Read a run, finished or not. Files that come from different runs are refused."""
    if not folder.figures.exists():
        if not folder.checkpoint.exists():
            raise ValueError(f"{folder.root} holds no finished run: give a folder that `dpadv train` wrote")
        return Record(folder, {}, load_checkpoint(folder.checkpoint))
    figures = read_json(folder.figures)
    check_format_version(figures.get("format_version"), folder.figures)
    if missing := {"recipe", "shape", "classes", *CLAIMS} - set(figures):
        raise ValueError(f"{folder.figures} is damaged: it lacks {', '.join(sorted(missing))}")
    if not isinstance(figures["recipe"], dict):
        raise ValueError(f"{folder.figures} is damaged: its recipe is not a table")
    checkpoint = None
    # The released files are of use without a checkpoint, and whatever needs one reports its damage.
    if os.access(folder.checkpoint, os.R_OK):
        with suppress(ValueError):
            checkpoint = load_checkpoint(folder.checkpoint)
    _check_together(folder, figures, checkpoint)
    return Record(folder, figures, checkpoint)


def _check_together(folder: RunFolder, figures: dict[str, Any], checkpoint: Checkpoint | None) -> None:
    def foreign(path: Path, other: Path) -> ValueError:
        rewrite = ", or delete it and repeat the training command with --resume" if checkpoint else ""
        return ValueError(
            f"{path} and {other} are not from the same run, or one was changed, so the run's figures may not "
            f"hold for these weights: put back the run's own {path.name}{rewrite}"
        )

    if checkpoint and (
        public_recipe(figures["recipe"]) != public_recipe(checkpoint.identity.recipe)
        or (figures["noise_multiplier"], figures["steps"]) != (checkpoint.noise_multiplier, checkpoint.steps_done)
        or figures["seeded"] != (checkpoint.identity.seed_check is not None)
    ):
        raise foreign(folder.figures, folder.checkpoint)
    if not folder.weights.exists():
        return
    tensors, label = read_weights(folder.weights)
    if checkpoint and digest(tensors) != digest(checkpoint.released):
        raise foreign(folder.weights, folder.checkpoint)
    # Runs of 0.3.0 have neither a digest nor a label.
    if (label or "weights_sha256" in figures) and (
        figures.get("weights_sha256") != file_sha256(folder.weights)
        or label.get("claims") != {key: figures[key] for key in CLAIMS}
    ):
        raise (
            foreign(folder.figures, folder.weights) if checkpoint and label else foreign(folder.weights, folder.figures)
        )


def public_recipe(settings: dict[str, Any]) -> dict[str, Any]:
    """The recipe as run.json holds it. A path can name a person or a project, so only the file's name is kept."""
    return settings | {"weights": Path(settings["weights"]).name} if settings.get("weights") else settings


def read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A run's tensors, and their label."""
    try:
        with safe_open(path, "pt") as file:
            label = dict(json.loads((file.metadata() or {}).get(LABEL, "{}")))
            return {name: file.get_tensor(name) for name in file.keys()}, label  # noqa: SIM118
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is missing or damaged ({error}): restore a copy, or remove it and repeat the training command "
            "with --resume"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}): restore a copy") from error


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
