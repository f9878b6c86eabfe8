"""What a file of weights has cost: as its label says or, for a run of 0.3.0, as the folder that it lies in says."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from dpadv.privacy.provenance import mark
from dpadv.privacy.spending import NOTHING, WITHOUT_PRIVACY, Spending
from dpadv.training.checkpoint import Checkpoint, digest
from dpadv.training.files import RunFolder
from dpadv.training.records import LABEL, Record, file_sha256, read_json, read_record, read_weights

_STEPS = ("noise_multiplier", "sample_rate", "steps")


@dataclass(frozen=True)
class WeightFile:
    sha256: str
    spent: Spending = NOTHING
    trained: Collection[str] = ()  # the tensors that `spent` went into
    unlabelled_recipe: Mapping[str, Any] | None = None  # for a run of 0.3.0, which did not list them

    def mark(self, model: nn.Module, loaded: Collection[str]) -> None:
        """Pass the history on to `model`, whose tensors named in `loaded` came from this file."""
        trained = self.trained if self.unlabelled_recipe is None else trained_names(model, self.unlabelled_recipe)
        mark(model, self.spent, set(trained) & set(loaded))


def describe(path: Path, visited: tuple[Path, ...] = ()) -> WeightFile:
    path = path.expanduser()
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{path}: not a readable safetensors file ({error}): check the path and format") from error
    if {"facts", "sha256"} <= metadata.keys():
        raise ValueError(
            f"{path} is a run's checkpoint, whose weights come from that run's records: give the run's "
            "model.safetensors, which says what was spent on them, or continue the run with --resume"
        )
    sha256 = file_sha256(path)
    if LABEL in metadata:
        weights, label = read_weights(path)
        try:
            own = own_spending(weights, *(label["claims"][key] for key in _STEPS))
            return WeightFile(sha256, Spending.from_json(label["earlier"]).plus(own), label["trained"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path}: its record of the privacy spent is damaged: restore a copy") from error
    if (record := _run_around(path.resolve(), sha256)) is None:
        return WeightFile(sha256)
    recipe = record.figures["recipe"]
    own = own_spending(read_weights(path)[0], *(record.figures[key] for key in _STEPS))
    return WeightFile(sha256, earlier_training(record.checkpoint, recipe, visited).plus(own), unlabelled_recipe=recipe)


def earlier_training(
    checkpoint: Checkpoint | None, recipe: Mapping[str, Any], visited: tuple[Path, ...] = ()
) -> Spending:
    """What had been spent on a run's starting weights. For a run of 0.3.0 that is read from the file that it names."""
    if checkpoint and checkpoint.earlier is not None:
        return Spending.from_json(checkpoint.earlier)
    if not recipe.get("weights") or (path := Path(recipe["weights"]).expanduser().resolve()) in visited:
        return NOTHING
    try:
        if checkpoint and not _started_from(checkpoint, path):
            return NOTHING
        return describe(path, (*visited, path)).spent
    except (OSError, ValueError):  # the file has gone, and with it the only trace
        return NOTHING


def check_started_from(checkpoint: Checkpoint, path: Path) -> None:
    if not _started_from(checkpoint, path.expanduser()):
        raise changed_weights_error(path)


def changed_weights_error(path: Path | str) -> ValueError:
    return ValueError(f"{path} has changed since the run started from it: put back the file that the run used")


def own_spending(
    weights: Mapping[str, Tensor], noise_multiplier: float | None, sample_rate: float, steps: int
) -> Spending:
    """One run's steps, named after the weights that they led to, which are public if anything of the run is."""
    taken = WITHOUT_PRIVACY if noise_multiplier is None else (noise_multiplier, sample_rate, steps)
    return Spending.of(digest(weights)[:32], [taken] if steps else [])


def trained_names(model: nn.Module, recipe: Mapping[str, Any]) -> set[str]:
    """The tensors of `model` that a run of `recipe` writes to."""
    layers = tuple(f"{layer}." for layer in recipe["train_only"])
    names = {
        name
        for name, param in model.named_parameters(remove_duplicate=False)
        if (f"{name}.".startswith(layers) if layers else param.requires_grad)
    }
    if recipe["strategy"] in ("none", "adv") and recipe["batch_norm"] != "frozen":
        names |= {name for name, _ in model.named_buffers() if name.endswith(("running_mean", "running_var"))}
    return names


def _started_from(checkpoint: Checkpoint, path: Path) -> bool:
    if checkpoint.weights_sha256 is not None:
        return file_sha256(path) == checkpoint.weights_sha256
    # 0.3.0 kept a digest of its whole first state, which can be rebuilt unless it drew a new last layer.
    given, first = read_weights(path)[0], {}
    for key, tensor in checkpoint.tensors.items():
        part, _, name = key.partition(".")
        if part in ("model", "average"):
            if name not in given or given[name].shape != tensor.shape:
                return True
            first[key] = given[name].to(tensor.dtype)
    return digest(first) == checkpoint.starting_weights


def _run_around(path: Path, sha256: str) -> Record | None:
    """The run whose weights these are, if they still lie in its folder."""
    folder = RunFolder(path.parent)
    if not (folder.figures.is_file() and folder.weights.is_file()) or file_sha256(folder.weights) != sha256:
        return None
    try:
        ours = "privacy_statement" in read_json(folder.figures)
    except ValueError:  # some other program's run.json
        return None
    return read_record(folder) if ours else None
