"""A run finds the data that it trained on, read just as it was then."""

import json

import numpy as np
import torch

from dpadv import Recipe, Trainer
from dpadv.data import load_data, reload_data
from dpadv.training import open_run
from tests.data.test_conversion import arrays, at_depth, files  # noqa: F401
from tests.data.test_folders import write_folder
from tests.data.test_splits import COLOUR, GREY, assert_same

RECIPE = Recipe.load("fast", strategy="none", epochs=1)


def fit(data, out, **options):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(63, 3))
    return Trainer(RECIPE, data, model=model, out=out, device="cpu", **options).fit()


def test_a_run_remembers_the_value_of_white(tmp_path):
    data = load_data(write_folder(tmp_path / "scans", at_depth(GREY, 11)), pixel_max=2047)
    fit(data, tmp_path / "run")
    assert_same(open_run(tmp_path / "run").load_data(), data)


def test_a_run_on_a_built_in_set_ignores_a_folder_of_its_name(tmp_path, monkeypatch):
    origin = load_data("digits").origin
    monkeypatch.chdir(write_folder(tmp_path / "digits").parent)
    assert len(reload_data(json.loads(json.dumps(origin))).train) == 1437


def test_a_run_of_0_3_opens_and_resumes_on_the_pixels_that_it_saw(tmp_path):
    folder = write_folder(tmp_path / "scans", at_depth(GREY, 14))
    fit(data := load_data(folder, legacy=True), tmp_path / "run")
    assert data.train.pixels(slice(None)).max() == 64
    (tmp_path / "run/confidential/source.json").write_text(json.dumps({"source": str(folder), "image_size": None}))
    assert_same(open_run(tmp_path / "run").load_data(), data)
    fit(folder, tmp_path / "run", resume=True)


def test_the_rules_of_0_3_drop_alpha_and_take_the_first_size(files):  # noqa: F811
    assert files([*GREY[:8], *(GREY[8 + row, : 2 + row] for row in range(4))], legacy=True).shape == (1, 2, 9)
    assert_same(files(np.concatenate([COLOUR, GREY[..., None]], -1), legacy=True), arrays(COLOUR))
