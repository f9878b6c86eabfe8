"""Runs that are killed, interrupted or starved of disk, in real processes, and the resumes that are refused."""

import itertools
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

from dpadv.privacy.mechanism import Mechanism
from dpadv.training import Trainer, algorithm, baseline, files, open_run
from dpadv.training.checkpoint import load_checkpoint
from tests.training.helpers import (
    CHILDREN,
    SEED,
    before_each_batch,
    contents,
    crash_after,
    fit,
    flat,
    noise_multiplier,
    released,
    run_children,
    spy,
    steady_model,
    tiny_arrays,
    tiny_data,
    tiny_recipe,
)

CHECKPOINT = "confidential/checkpoint.safetensors"
RECIPES = {
    "dp-adv": tiny_recipe(epochs=3, flip=True, multiplicity=2, ema_decay=0.9, training_attack={"ramp": 0.5}),
    "dp-adam": tiny_recipe(epochs=3, strategy="dp", optimizer="adamw", weight_decay=0.1, label_epsilon=2.0),
    "adv": tiny_recipe(epochs=3, strategy="adv", optimizer="adam", crop_padding=1),
}


def train_until_killed(folder, recipe, earliest_step, watched, calls):
    """SIGKILL at a chosen call or return within the watched source files: anywhere, even inside a write."""
    remaining = itertools.count(calls, -1)

    def count(frame, _event, _argument):
        armed = hasattr(trainer, "_state") and trainer._state.steps_done >= earliest_step
        if armed and frame.f_code.co_filename.startswith(watched) and next(remaining) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    trainer = Trainer(recipe, tiny_data(), out=folder, seed=SEED, resume=True, device="cpu", checkpoint_seconds=0)
    with noise_multiplier(1.5):
        sys.setprofile(count)
        trainer.fit()


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_killed_at_many_random_moments_ends_as_an_unbroken_one(tmp_path, name):
    with noise_multiplier(1.5):
        fit(RECIPES[name], out=tmp_path / "unbroken", seed=SEED)
    chance, folder, stopped_at = random.Random(name), tmp_path / "killed", []
    for attempt in itertools.count():
        watched, most = chance.choice([(files.__file__, 90), (str(Path(files.__file__).parent), 900)])
        (status,) = run_children(
            (train_until_killed, folder, RECIPES[name], attempt // 4, watched, chance.randrange(most))
        )
        if status == 0:
            break
        assert status == -signal.SIGKILL
        stopped_at.append(load_checkpoint(folder / CHECKPOINT).steps_done if (folder / CHECKPOINT).exists() else 0)
    assert stopped_at == sorted(stopped_at) and len(stopped_at) >= 20 and len(set(stopped_at)) >= 5
    expected = {path.relative_to(tmp_path / "unbroken"): data for path, data in contents(tmp_path / "unbroken").items()}
    assert {path.relative_to(folder) for path in contents(folder)} == set(expected)
    assert all((folder / path).read_bytes() == data for path, data in expected.items() if str(path) != CHECKPOINT)


def train_until_signalled(folder, numbers):
    before_each_batch(lambda batch: [signal.raise_signal(each) for each in numbers if batch.place[0] == 3]).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        fit(out=folder, seed=SEED, checkpoint_seconds=1e9)
    except KeyboardInterrupt:
        sys.exit(130)


@pytest.mark.parametrize(
    ("numbers", "status", "steps_kept"),
    [([signal.SIGTERM], -signal.SIGTERM, 4), ([signal.SIGINT], 130, 4), ([signal.SIGINT] * 2, 130, 0)],
)
def test_a_signal_saves_the_step_in_hand_and_a_second_does_not_wait(tmp_path, numbers, status, steps_kept):
    assert run_children((train_until_signalled, tmp_path, numbers)) == [status]
    assert load_checkpoint(tmp_path / CHECKPOINT).steps_done == steps_kept
    resumed, unbroken = fit(out=tmp_path, seed=SEED, resume=True), fit(seed=SEED)
    assert torch.equal(flat(resumed.model), flat(unbroken.model)) and resumed.figures == unbroken.figures


def train_until_the_disk_fills(folder, writes):
    """From the chosen write on, the kernel cuts every file short after 30 bytes."""
    real, remaining = Path.with_name, itertools.count(writes, -1)

    def with_name(path, name):
        if name.endswith(".partial") and next(remaining) == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (30, 30))
        return real(path, name)

    Path.with_name = with_name
    with pytest.raises(OSError, match=str(folder)), noise_multiplier(1.5):
        fit(tiny_recipe(epochs=1), out=folder, seed=SEED, checkpoint_seconds=0)


@pytest.mark.parametrize("writes", range(8))  # source, four checkpoints, a probe, the weights, run.json
def test_a_full_disk_at_any_write_loses_nothing(tmp_path, writes):
    assert run_children((train_until_the_disk_fills, tmp_path, writes)) == [0]
    assert not list(tmp_path.rglob("*.partial")) and not (tmp_path / "run.json").exists()
    with noise_multiplier(1.5):
        fit(tiny_recipe(epochs=1), out=tmp_path, seed=SEED, resume=True)
        fit(tiny_recipe(epochs=1), out=tmp_path / "unbroken", seed=SEED)
    assert torch.equal(released(tmp_path), released(tmp_path / "unbroken"))


def test_an_unseeded_resume_has_the_right_epsilon_and_reuses_no_noise(tmp_path):
    with spy(Mechanism, "step") as steps:
        with crash_after(4):
            fit(out=tmp_path, checkpoint_seconds=0)
        figures = fit(out=tmp_path, resume=True).figures
    assert len({args[1] for args, _ in steps}) == len(steps) == 6 + 1  # the lost step is drawn afresh
    assert (figures["epsilon"], figures["steps"]) == (fit().figures["epsilon"], 6)


def test_labels_are_randomized_once_even_across_a_resume(tmp_path):
    data, recipe = tiny_data(), tiny_recipe(strategy="none", label_epsilon=0.1, epochs=3)
    with spy(baseline, "make_views") as calls:
        with crash_after(4):
            fit(recipe, data, out=tmp_path, checkpoint_seconds=0, cuda_graphs=False)
        fit(recipe, data, out=tmp_path, resume=True, cuda_graphs=False)
    seen = {(x.numpy().tobytes(), int(y)) for args, _ in calls for x, y in zip(args[1], args[2], strict=True)}
    true = {
        (x.numpy().tobytes(), int(y)) for x, y in zip(data.train.images(slice(None)), data.train.labels, strict=True)
    }
    assert len(seen) == 24 and seen != true


def test_resuming_a_finished_run_changes_nothing(tmp_path):
    first = fit(tiny_recipe(ema_decay=0.5), out=tmp_path)
    before = contents(tmp_path)
    again = fit(tiny_recipe(ema_decay=0.5), out=tmp_path, resume=True)
    assert contents(tmp_path) == before and again.figures == first.figures
    assert torch.equal(flat(again.model), flat(first.model))
    (tmp_path / CHECKPOINT).unlink()
    with pytest.raises(ValueError, match="no checkpoint to resume from"):
        fit(out=tmp_path, resume=True)


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset(content)] ^= 1
    path.write_bytes(content)


def from_the_future(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    metadata["facts"] = json.dumps(json.loads(metadata["facts"]) | {"format_version": 2})
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize(
    ("damage", "changes", "cause"),
    [
        (None, {"resume": False}, "already holds a run"),
        (None, {"recipe": tiny_recipe(epochs=3)}, "epochs was 2 and is now 3"),
        (None, {"data": tiny_data(seed=1)}, "the data has changed"),
        (None, {"model": nn.Sequential(nn.Flatten(), nn.Linear(108, 3))}, "the model has changed"),
        (None, {"seed": None}, "needs the seed"),
        (None, {"seed": SEED + 1}, "needs the seed"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), {}, "is damaged"),
        (lambda path: path.write_bytes(b""), {}, "is damaged"),
        (lambda path: flip_byte(path, lambda _: -9), {}, "is damaged"),
        (lambda path: flip_byte(path, lambda content: content.index(b'steps_done\\": 2') + 14), {}, "is damaged"),
        (from_the_future, {}, "format_version 2.*upgrade"),
    ],
)
def test_a_wrong_resume_is_refused_with_nothing_lost(tmp_path, damage, changes, cause):
    with crash_after(2):
        fit(model=steady_model(), out=tmp_path, seed=SEED, checkpoint_seconds=0)
    if damage:
        damage(tmp_path / CHECKPOINT)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=cause):
        fit(**{"model": steady_model(), "out": tmp_path, "seed": SEED, "resume": True, **changes})
    assert contents(tmp_path) == before
    with pytest.raises(ValueError, match="finish it with --resume"):
        open_run(tmp_path)


def as_datasets():
    x_train, y_train, x_test, y_test = tiny_arrays()
    return TensorDataset(x_train, y_train), TensorDataset(x_test, y_test)


def train_and_wait(folder, pipe):
    multiprocessing.set_start_method("fork", force=True)  # so that the Dataset's readers inherit open files
    algorithm.make_views = lambda *_: (pipe.send("training"), pipe.recv())
    fit(data=as_datasets(), out=folder)


def test_a_second_process_is_refused_until_the_first_is_dead(tmp_path):
    ours, theirs = CHILDREN.Pipe()
    child = CHILDREN.Process(target=train_and_wait, args=(tmp_path, theirs))
    child.start()
    try:
        assert ours.poll(120)
        before = contents(tmp_path)
        with pytest.raises(ValueError, match="another process"):
            fit(out=tmp_path, resume=True)
        assert contents(tmp_path) == before
    finally:
        child.kill()
        child.join()
    assert fit(data=as_datasets(), out=tmp_path, resume=True).figures["steps"] == 6
