"""A run's files belong together, stay the run's own, and say nothing of where they were made."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from dpadv import Recipe, load_model
from dpadv.audit.run import audit_run
from dpadv.privacy.accounting import compute_epsilon
from dpadv.training import open_run
from dpadv.training.checkpoint import load_checkpoint
from dpadv.training.files import RunFolder
from dpadv.training.statement import rounded_up
from tests.training.helpers import (
    SEED,
    as_written_by_0_3_0,
    before_each_batch,
    contents,
    crash_after,
    fit,
    flat,
    tiny_data,
    tiny_model,
    tiny_recipe,
)

PRIVATE = tiny_recipe(strategy="dp", model="tanh-cnn", ema_decay=0.5)
OPENINGS = [
    open_run,
    load_model,
    Recipe.load,
    lambda folder: audit_run(folder, data=tiny_data()),
    lambda folder: fit(PRIVATE, out=folder, resume=True),
]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    for name, recipe in {"dp": PRIVATE, "twin": PRIVATE, "none": PRIVATE.replace(strategy="none")}.items():
        fit(recipe, out=folder / name)
    return folder


@pytest.fixture(params=["now", "0.3.0"])
def runs(request, made, tmp_path):
    folder = shutil.copytree(made, tmp_path / "runs")
    for run in folder.iterdir() if request.param == "0.3.0" else ():
        as_written_by_0_3_0(run)
    return folder


@pytest.mark.parametrize(
    "swapped",
    [
        ["none/model.safetensors"],
        ["twin/model.safetensors"],
        ["none/run.json"],
        ["twin/run.json", "twin/model.safetensors"],
        ["twin/confidential/checkpoint.safetensors"],
    ],
)
def test_another_runs_files_are_refused_wherever_a_run_is_opened(runs, swapped):
    for name in swapped:
        shutil.copy(runs / name, runs / "dp" / name.partition("/")[2])
    before = contents(runs)
    for opening in OPENINGS:
        with pytest.raises(ValueError, match="not from the same run"):
            opening(runs / "dp")
    assert contents(runs) == before


@pytest.mark.parametrize("change", ["model.safetensors", "run.json", "epsilon"])
def test_the_released_files_vouch_for_each_other(made, tmp_path, change):
    folder = shutil.copytree(made / "dp", tmp_path / "run", ignore=shutil.ignore_patterns("confidential"))
    if change == "epsilon":
        (folder / "run.json").write_text(json.dumps(open_run(folder).figures | {"epsilon": 0.1}))
    else:
        shutil.copy(made / "twin" / change, folder)
    with pytest.raises(ValueError, match="not from the same run"):
        load_model(folder)


def test_resuming_a_finished_run_restores_its_weights(runs):
    before = contents(runs)
    (runs / "dp/model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"missing.*--resume"):
        load_model(runs / "dp")
    fit(Recipe.load(runs / "dp"), out=runs / "dp", resume=True)
    assert contents(runs) == before


def test_an_unfinished_run_of_0_3_0_resumes_though_recipes_have_new_keys(tmp_path):
    with crash_after(2):
        fit(PRIVATE, out=tmp_path, seed=SEED, checkpoint_seconds=0)
    as_written_by_0_3_0(tmp_path)
    model, figures = fit(PRIVATE, out=tmp_path, seed=SEED, resume=True)
    assert figures["epsilon"] == pytest.approx(2, rel=0.01) and torch.equal(flat(load_model(tmp_path)), flat(model))


@pytest.mark.parametrize("old", [False, True])
def test_starting_weights_may_move_but_not_change(tmp_path, old):
    path, folder = tmp_path / "public.safetensors", tmp_path / "run"
    save_file(tiny_model().state_dict(), path)
    with crash_after(2):
        fit(tiny_recipe(weights=str(path)), out=folder, checkpoint_seconds=0)
    if old:
        as_written_by_0_3_0(folder)
    moved = shutil.copy(path, tmp_path / "moved.safetensors")
    save_file(tiny_model().state_dict(), path)
    with pytest.raises(ValueError, match=r"public\.safetensors has changed"):
        fit(tiny_recipe(weights=str(path)), out=folder, resume=True)
    fit(tiny_recipe(weights=str(moved)), out=folder, resume=True)

    save_file(tiny_model().state_dict(), moved)
    with pytest.raises(ValueError, match=r"moved\.safetensors has changed"):
        audit_run(folder, data=tiny_data(), trust_code=True)
    with pytest.raises(ValueError, match=r"moved\.safetensors has changed"):
        fit(Recipe.load(folder))


def test_the_released_files_hold_no_path_and_no_digest_of_the_data(tmp_path):
    save_file(tiny_model().state_dict(), tmp_path / "public.safetensors")
    fit(tiny_recipe(weights=str(tmp_path / "public.safetensors")), out=tmp_path / "run", seed=SEED)
    folder = RunFolder(tmp_path / "run")
    released = folder.figures.read_bytes() + folder.weights.read_bytes()
    for secret in (tmp_path.name, load_checkpoint(folder.checkpoint).identity.data[:16], str(SEED)):
        assert secret.encode() not in released


@pytest.mark.parametrize("replaced", [False, True])
def test_a_job_whose_folder_was_deleted_leaves_the_place_alone(made, tmp_path, replaced):
    folder, left = tmp_path / "run", {}

    def delete(batch):
        if batch.place[0] == 1:
            shutil.rmtree(folder)
            if replaced:
                left.update(contents(shutil.copytree(made / "none", folder)))

    with before_each_batch(delete), pytest.raises(ValueError, match="was deleted or moved"):
        fit(PRIVATE, out=folder, physical_batch=24)
    assert folder.exists() == replaced and contents(tmp_path) == left


def test_each_progress_line_has_its_own_epochs_epsilon(capsys):
    figures = fit(PRIVATE.replace(epochs=3), progress=True).figures
    settings = {key: figures[key] for key in ("noise_multiplier", "sample_rate", "delta")}
    for epoch, line in enumerate(capsys.readouterr().err.splitlines()[:3], 1):
        assert f"epoch {epoch}/3  ε spent ≤ {rounded_up(compute_epsilon(steps=3 * epoch, **settings))} " in line
