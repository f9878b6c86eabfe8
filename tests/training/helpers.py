"""Tiny data, models and recipes, and real child processes that start in milliseconds."""

import json
import multiprocessing
from contextlib import contextmanager
from unittest import mock

import dp_accounting  # noqa: F401  (loaded once here, and not in every child)
import torch
import torch._dynamo  # the first optimizer imports it
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from dpadv.data import Data
from dpadv.training import Recipe, Trainer, trainer
from dpadv.training.checkpoint import digest
from dpadv.training.feed import Feed
from dpadv.training.files import RunFolder

torch.set_num_threads(1)
SEED = 918273645546372819

# A fork server, because a process that has used CUDA or threads cannot be forked safely.
CHILDREN = multiprocessing.get_context("forkserver")
CHILDREN.set_forkserver_preload([__name__, "pytest"])


def tiny_arrays(count=24, seed=0):
    """Noise, brighter in the third of the rows that the label names."""
    labels = torch.arange(count + 9) % 3
    images = torch.rand(count + 9, 3, 6, 6, generator=torch.Generator().manual_seed(seed)) / 2
    images += (torch.arange(6) // 2 == labels[:, None])[:, None, :, None] / 2
    return images[:count], labels[:count], images[count:], labels[count:]


def tiny_data(count=24, seed=0):
    return Data.from_tensors(*tiny_arrays(count, seed))


def tiny_model(num_classes=3, dropout=0.2):
    layers = nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Dropout(dropout), nn.Flatten(), nn.Linear(64, num_classes)
    return nn.Sequential(*layers)


def steady_model():
    """The same weights every time, and no randomness of its own."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return tiny_model(dropout=0.0)


def tiny_recipe(**changes):
    settings = {"model": f"{__name__}:tiny_model", "epochs": 2, "batch_size": 8, "learning_rate": 0.1, "epsilon": 2.0}
    return Recipe(**settings, attack={"radius": 0.05, "steps": 1}).replace(**changes)


def fit(recipe=None, data=None, **options):
    return Trainer(recipe or tiny_recipe(), data or tiny_data(), **{"device": "cpu", **options}).fit()


def flat(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def released(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(folder / "model.safetensors").items())])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def as_written_by_0_3_0(root):
    """Take out of a run's folder all that 0.3.0 did not write."""
    folder = RunFolder(root)
    with safe_open(folder.checkpoint, "pt") as file:
        facts = json.loads(file.metadata()["facts"])
    facts = {key: facts[key] for key in ("identity", "starting_weights", "noise_multiplier", "steps_done")}
    recipe = facts["identity"]["recipe"]
    del recipe["precision"], recipe["pretrained_on_others"]
    text, tensors = json.dumps(facts | {"format_version": 1}), _read(folder.checkpoint)
    save_file(tensors, folder.checkpoint, {"facts": text, "sha256": digest(tensors, text)})
    if folder.figures.exists():
        added = {"starting_weights_sha256", "weights_sha256", "own_epsilon", "earlier_steps", "pretrained_on_others"}
        figures = {key: value for key, value in json.loads(folder.figures.read_text()).items() if key not in added}
        folder.figures.write_text(json.dumps(figures | {"recipe": recipe}))
        save_file(_read(folder.weights), folder.weights)


def _read(path):
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


@contextmanager
def noise_multiplier(value):
    """Train with this σ, skipping the accountant."""
    with (
        mock.patch.object(trainer, "calibrate_noise", return_value=value),
        mock.patch.object(trainer, "compute_epsilon", return_value=1.0),
    ):
        yield


@contextmanager
def spy(owner, name):
    """Yields the list of (arguments, result) of every call."""
    calls, real = [], getattr(owner, name)

    def recording(*args, **kwargs):
        calls.append((args, result := real(*args, **kwargs)))
        return result

    with mock.patch.object(owner, name, recording):
        yield calls


def before_each_batch(action):
    """A patch that calls `action(batch)` on each physical batch, in the middle of its step."""
    real = Feed._to_device
    return mock.patch.object(Feed, "_to_device", lambda *args: (batch := real(*args), action(batch))[0])


@contextmanager
def crash_after(steps):
    """Expect the run inside to fail as if the process had died, once it has done that many steps in all."""
    real = trainer.TrainingState.finish_step

    def finish_step(state):
        if state.steps_done == steps:
            raise SystemExit
        real(state)

    with mock.patch.object(trainer.TrainingState, "finish_step", finish_step):
        try:
            yield
        except SystemExit:
            return
    raise AssertionError("the run ended before the crash")


def run_children(*calls):
    """Run each (function, *arguments) in a process of its own, all at once. Returns their exit codes."""
    children = [CHILDREN.Process(target=call[0], args=call[1:]) for call in calls]
    for child in children:
        child.start()
    try:
        for child in children:
            child.join(120)
        return [child.exitcode for child in children]
    finally:
        for child in children:
            child.kill()
