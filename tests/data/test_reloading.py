"""A run finds the data that it trained on, read just as it was then."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from dpadv import Recipe, Trainer, load_model
from dpadv.audit import audit_run
from dpadv.data import Data, Split, load_data
from dpadv.training import open_run
from tests.audit.helpers import NO_TRAINING
from tests.data.test_conversion import at_depth
from tests.data.test_folders import NAMES, write_folder
from tests.data.test_splits import COLOUR, GREY, LABELS, assert_same
from tests.training.helpers import as_written_by_0_3_0, crash_after

RECIPE = Recipe.load("fast", strategy="none", epochs=2)
BY_FOLDER = np.concatenate([np.argsort(LABELS[:8], kind="stable"), 8 + np.argsort(LABELS[8:], kind="stable")])
OPAQUE = np.concatenate([COLOUR, np.full_like(GREY, 255)[..., None]], -1)


def fit(data, out, **options):
    return Trainer(RECIPE, data, out=out, device="cpu", checkpoint_seconds=0, **options).fit()


def test_a_run_remembers_the_value_of_white(tmp_path):
    data = load_data(write_folder(tmp_path / "scans", at_depth(GREY, 11)), pixel_max=2047)
    fit(data, tmp_path / "run")
    assert_same(open_run(tmp_path / "run").load_data(), data)


def test_a_run_on_a_built_in_set_ignores_a_folder_of_its_name(tmp_path, monkeypatch):
    Trainer(RECIPE.replace(epochs=1), "digits", out=tmp_path / "run", device="cpu").fit()
    monkeypatch.chdir(write_folder(tmp_path / "digits").parent)
    assert len(open_run(tmp_path / "run").load_data().train) == 1437


def seen(images, classes=("0", "1", "2"), order=slice(None)):
    """Data with just these pixels, which no loader has checked."""
    images, labels = images.reshape(12, 7, 9, -1)[order], LABELS[order]
    splits = Split.of(images[:8], labels[:8]), Split.of(images[8:], labels[8:])
    return Data(*splits, tuple(classes), compared=splits)


def twelve_bits(folder):
    write_folder(folder, at_depth(GREY, 12))
    return folder, seen(np.rint(at_depth(GREY, 12) / 257).astype(np.uint8), NAMES, BY_FOLDER)


def transparent(folder):
    return write_folder(folder, np.concatenate([COLOUR, GREY[..., None]], -1)), seen(COLOUR, NAMES, BY_FOLDER)


def two_spellings(folder):
    for split in write_folder(folder).iterdir():
        (split / NAMES[0]).rename(split / "Dog")
    return folder, seen(GREY, ["Dog", *NAMES[1:]], BY_FOLDER)


def dangling_link(folder):
    (write_folder(folder) / "train" / "fox").symlink_to(folder / "gone")
    return folder, seen(GREY, NAMES, BY_FOLDER)


def unlabelled(folder):
    np.savez(path := f"{folder}.npz", x_train=GREY[:8], y_train=LABELS[:8] - 1, x_test=GREY[8:], y_test=LABELS[8:] - 1)
    return path, seen(GREY, ["-1", "0", "1"])


def datasets(images):
    records = list(zip(images, LABELS, strict=True))
    return lambda _: (Data.from_datasets(records[:8], records[8:]), seen(OPAQUE))


def deep_arrays(_):
    images = at_depth(GREY, 12)
    return ((images[:8], LABELS[:8]), (images[8:], LABELS[8:])), seen(np.rint(images / 257).astype(np.uint8))


def run_of_0_3(source, then, out, finished):
    with nullcontext() if finished else crash_after(1):
        fit(then, out)
    as_written_by_0_3_0(out)
    path = None if isinstance(source, Data | tuple) else str(source)
    (out / "confidential/source.json").write_text(json.dumps({"source": path, "image_size": None}))
    return None if path else source


def alarms(out, data):
    findings = audit_run(out, NO_TRAINING, data=data, device="cpu")["verdict"]["findings"]
    return " ".join(f"{each['headline']} {each['detail']}" for each in findings if each["tone"] == "bad")


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("case", "fault"),
    [
        (twelve_bits, "another scale"),
        (transparent, "another scale, transparency"),
        (two_spellings, "'Dog' and 'dog'"),
        (dangling_link, "dangling link"),
        (unlabelled, "the label -1"),
        (datasets(OPAQUE), "transparency"),
        (datasets([Image.fromarray(image) for image in OPAQUE]), "transparency"),
        (deep_arrays, "another scale"),
    ],
)
def test_a_run_of_0_3_goes_on_with_the_data_that_it_saw_and_its_audit_names_the_fault(tmp_path, case, fault, finished):
    (source, then), out = case(tmp_path / "data"), tmp_path / "run"
    again = run_of_0_3(source, then, out, finished)
    assert fit(source, out, resume=True).figures["classes"] == list(then.classes)
    assert_same(open_run(out).load_data(again), then)
    assert load_model(out)(then.test.images([0])).shape == (1, 3)
    assert fault in alarms(out, again)


@pytest.mark.parametrize("finished", [False, True])
def test_a_run_of_0_3_whose_test_set_holds_training_records_releases_no_more_test_figures(tmp_path, finished):
    images, out = np.concatenate([GREY[:8], GREY[[2, 0, 1, 5]]]), tmp_path / "run"
    folder = write_folder(tmp_path / "data", images)
    run_of_0_3(folder, seen(images, NAMES, BY_FOLDER), out, finished)
    fit(folder, out, resume=True)
    figures, found = json.loads((out / "run.json").read_text()), alarms(out, None)
    assert [figures[key] is None for key in ("test_accuracy", "robust_accuracy")] == [not finished] * 2
    assert "The test set holds training records" in found and ("do not release them" in found) == finished
    with pytest.raises(ValueError, match="the test set holds training records"):
        fit(open_run(out).load_data(), tmp_path / "new")


def test_a_run_of_0_3_on_sound_data_raises_no_alarm_and_other_data_is_refused(tmp_path):
    folder, out = write_folder(tmp_path / "data"), tmp_path / "run"
    run_of_0_3(folder, replace(load_data(folder), source=None), out, finished=True)
    assert alarms(out, None) == ""
    shutil.copy(folder / "train/dog/photo 01.png", folder / "train/dog/again.png")
    with pytest.raises(ValueError, match="is not the data that"):
        open_run(out).load_data()
    (folder / "train/Dog").mkdir()
    with pytest.raises(ValueError, match="'Dog' and 'dog'"):
        open_run(out).load_data()
