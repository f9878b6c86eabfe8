import json
import shutil
import sys
from dataclasses import replace

import pytest
import torch

from dpadv import Recipe, load_model
from dpadv.training.checkpoint import load_checkpoint, save_checkpoint
from dpadv.training.files import RunFolder
from dpadv.training.statement import privacy_statement
from tests.training.helpers import SEED, crash_after, fit, flat, noise_multiplier, tiny_data, tiny_recipe


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, fit(tiny_recipe(model="tanh-cnn"), out=folder)


@pytest.fixture
def folder(trained, tmp_path):
    """The released files alone."""
    return shutil.copytree(trained[0], tmp_path / "run", ignore=shutil.ignore_patterns("confidential"))


def edit(folder, change):
    figures = json.loads((folder / "run.json").read_text())
    change(figures)
    (folder / "run.json").write_text(json.dumps(figures))


def test_loading_needs_the_released_files_only_and_draws_no_randomness(trained, folder):
    before = torch.get_rng_state()
    assert torch.equal(flat(load_model(str(folder))), flat(trained[1].model))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_loaded_model_keeps_its_pixel_threshold(tmp_path):
    model, _ = fit(tiny_recipe(model="tanh-cnn", pixel_threshold=0.4), out=tmp_path)
    images = tiny_data().test.images(torch.arange(9))
    assert model[0].level == 0.4
    torch.testing.assert_close(load_model(tmp_path)(images), model(images))


def test_seeded_runs_that_differ_only_in_pixel_threshold_share_no_noise():
    with noise_multiplier(1e4):  # at this σ the weights are all noise
        low, high = (
            flat(fit(tiny_recipe(model="tanh-cnn", pixel_threshold=level), seed=SEED).model) for level in (0.3, 0.6)
        )
    assert (low - high).norm() > high.norm()


def test_a_run_folder_gives_its_recipe(trained, folder, tmp_path):
    recipe = Recipe(**trained[1].figures["recipe"])
    assert Recipe.load(trained[0]) == Recipe.load(folder) == recipe
    assert Recipe.load(str(folder), epochs=9) == recipe.replace(epochs=9)
    with pytest.raises(ValueError, match="holds no finished run"):
        Recipe.load(tmp_path)


def test_a_run_from_before_pixel_threshold_resumes_and_loads(tmp_path):
    with crash_after(2):
        fit(tiny_recipe(model="tanh-cnn"), out=tmp_path, seed=SEED, checkpoint_seconds=0)
    path = RunFolder(tmp_path).checkpoint
    checkpoint = load_checkpoint(path)
    older = {key: value for key, value in checkpoint.identity.recipe.items() if key != "pixel_threshold"}
    save_checkpoint(path, replace(checkpoint, identity=replace(checkpoint.identity, recipe=older)))

    with pytest.raises(ValueError, match="Give the folder itself as the recipe"):
        fit(tiny_recipe(model="tanh-cnn", pixel_threshold=0.5), out=tmp_path, seed=SEED, resume=True)
    model, figures = fit(Recipe.load(tmp_path), out=tmp_path, seed=SEED, resume=True)
    assert figures["recipe"] == older
    assert torch.equal(flat(load_model(tmp_path)), flat(model))


def test_code_named_in_a_run_folder_is_imported_only_on_request(trained, folder, tmp_path, monkeypatch):
    code = "from dpadv.models import build_model\ndef make(): return build_model('tanh-cnn', (3, 6, 6), 3)"
    (tmp_path / "someones_code.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    edit(folder, lambda figures: figures["recipe"].update(model="someones_code:make"))
    with pytest.raises(ValueError, match="trust_code"):
        load_model(folder)
    assert "someones_code" not in sys.modules
    assert torch.equal(flat(load_model(folder, trust_code=True)), flat(trained[1].model))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit(folder, lambda figures: figures.update(format_version=2)), "upgrade dpadv"),
        (lambda folder: edit(folder, lambda figures: figures.pop("shape")), "lacks shape"),
        (lambda folder: edit(folder, lambda figures: figures["classes"].pop()), "does not fit the model"),
        (lambda folder: (folder / "run.json").write_text('{"format'), r"run\.json is damaged"),
        (lambda folder: (folder / "run.json").unlink(), "no finished run"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"123"), "missing or damaged"),
    ],
)
def test_a_damaged_folder_is_refused(folder, damage, cause):
    damage(folder)
    with pytest.raises(ValueError, match=cause):
        load_model(folder)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"delta": 1 / 24}, "not below 1/N"),
        ({"seeded": True}, "seed stays secret"),
        ({"epsilon": None}, "without differential privacy"),
        ({"epsilon": None, "recipe": {"label_epsilon": 1.0}}, "protects labels only"),
        ({"epsilon": 1.2341}, "ε = 1.235 "),
    ],
)
def test_the_statement_says_what_applies(trained, changes, phrase):
    figures = trained[1].figures
    assert phrase in " ".join(privacy_statement(figures | changes))
    assert phrase not in " ".join(figures["privacy_statement"])
