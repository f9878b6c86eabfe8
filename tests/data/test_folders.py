import os
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from dpadv.data import folders, limits, load_data, locate
from tests.data.test_splits import COLOUR, GREY, LABELS, assert_same, make

NAMES = ["chat noir", "dog", "été"]


def save_png(image, path):
    Image.fromarray(image).save(path.with_suffix(".png"))


def write_folder(root, images=GREY, save=save_png, test="test"):
    for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        folder = root / ("train" if index < 8 else test) / NAMES[label]
        folder.mkdir(parents=True, exist_ok=True)
        save(image, folder / f"photo {index:02d}")
    return root


def expected(images):
    order = np.concatenate([np.argsort(LABELS[:8], kind="stable"), 8 + np.argsort(LABELS[8:], kind="stable")])
    return make(images[order], LABELS[order])


def save_sideways(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: turn clockwise to view
    Image.fromarray(np.rot90(image)).save(path.with_suffix(".png"), exif=exif)


SAVERS = {
    "png": save_png,
    "upper case": lambda image, path: Image.fromarray(image).save(path.with_suffix(".BMP")),
    "no extension": lambda image, path: Image.fromarray(image).save(path, "PNG"),
    "rgba": lambda image, path: Image.fromarray(image).convert("RGBA").save(path.with_suffix(".png")),
    "sideways": save_sideways,
}
GREY_SAVERS = {
    "16-bit png": lambda image, path: save_png(image.astype(np.uint16) * 257, path),
    "16-bit tiff": lambda image, path: Image.fromarray(image.astype(np.uint16) * 257).save(path.with_suffix(".tif")),
    "16-bit pgm": lambda image, path: Image.fromarray(image.astype(np.uint16) * 257).save(path.with_suffix(".pgm")),
    "float tiff": lambda image, path: Image.fromarray(image.astype(np.float32) / 255).save(path.with_suffix(".tif")),
    "palette": lambda image, path: Image.fromarray(image).convert("P").save(path.with_suffix(".gif")),
}


@pytest.mark.parametrize("saver", [*SAVERS, *GREY_SAVERS])
def test_grey_files_as_people_save_them(tmp_path, saver):
    data = load_data(write_folder(tmp_path, GREY, (SAVERS | GREY_SAVERS)[saver]))
    assert_same(data, expected(GREY))
    assert data.classes == tuple(NAMES)


@pytest.mark.parametrize("saver", SAVERS)
def test_colour_files_as_people_save_them(tmp_path, saver):
    assert_same(load_data(write_folder(tmp_path, COLOUR, SAVERS[saver], test="Val")), expected(COLOUR))


def test_clutter_and_macos_accents_change_nothing(tmp_path):
    clean = load_data(write_folder(tmp_path)).digest()
    for folder in (tmp_path, tmp_path / "train", tmp_path / "train" / "dog"):
        for name in (".DS_Store", "Thumbs.db", "._photo 01.png", "README.txt"):
            (folder / name).write_bytes(b"clutter")
        (folder / ".ipynb_checkpoints").mkdir()
    (tmp_path / "test" / "été").rename(tmp_path / "test" / unicodedata.normalize("NFD", "été"))
    assert load_data(tmp_path).digest() == clean


def test_shape_and_classes_come_from_public_things(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "train" / "rare").mkdir()
    without = load_data(tmp_path)
    for index in range(20):
        Image.new("RGB", (40, 30), (90, 0, 0)).save(tmp_path / "train" / "rare" / f"{index}.png")
    with_rare = load_data(tmp_path)
    assert (with_rare.shape, with_rare.classes) == (without.shape, without.classes)
    assert with_rare.shape == (1, 7, 9) and len(with_rare.train) == 28


def test_mixed_sizes_are_resized(tmp_path):
    def save(image, path):
        Image.new("L", (600, 300) if path.name[-1] != "1" else (50, 90), int(image[0, 0])).save(path, "PNG")

    write_folder(tmp_path, save=save)
    assert load_data(tmp_path).shape == (1, 112, 224)
    assert_same(load_data(tmp_path, image_size=6), expected(np.broadcast_to(GREY[:, :1, :1], (12, 6, 6))))


def test_a_large_folder_is_read_on_demand(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MAX_BYTES_IN_MEMORY", 10)
    data = load_data(write_folder(tmp_path))
    assert not data.train.in_memory and torch.equal(data.train.images([4]), expected(GREY).train.images([4]))


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda root: cut(root / "train/dog/photo 04.png"), r"photo 04\.png: not a readable image"),
        (lambda root: (root / "train/dog/a.heic").write_bytes(b"1234"), r"a\.heic: not a readable image"),
        (lambda root: (root / "test/dog").rename(root / "test/Dog"), "test has the class 'Dog'"),
        (lambda root: [file.unlink() for file in (root / "train/dog").iterdir()], "'dog', which no training image"),
        (lambda root: shutil.rmtree(root / "test"), "no test/ folder"),
        (lambda root: [shutil.rmtree(folder) for folder in (root / "test").iterdir()], "test holds no images"),
        (lambda root: save_png(GREY[0], root / "train/loose"), r"loose\.png is outside every class folder"),
    ],
)
def test_broken_folders_are_refused(tmp_path, monkeypatch, damage, cause, in_memory):
    monkeypatch.setattr(folders, "MAX_BYTES_IN_MEMORY", 2**20 if in_memory else 0)
    damage(write_folder(tmp_path))
    with pytest.raises(ValueError, match=cause):
        load_data(tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda root: (root / "train/bird").symlink_to("gone"), "bird is a dangling link"),
        (lambda root: (root / "test/bird").symlink_to("bird"), "bird is a dangling link"),
        (lambda root: (root / "train/dog/a.png").symlink_to("gone"), r"a\.png is a dangling link"),
        (lambda root: (root / "train/dog/again").symlink_to("."), "are one folder"),
        (lambda root: (root / "train/wolf").symlink_to("dog"), "are one folder"),
        (lambda root: os.mkfifo(root / "train/dog/pipe"), "not an ordinary file"),
        (lambda root: (root / "train/bird.lnk").touch(), "Windows shortcut"),
        (lambda root: (root / "Train").mkdir(), "both Train/ and train/"),
        (lambda root: (root / "training").mkdir(), "both train/ and training/"),
        (lambda root: (root / "TEST").mkdir(), "both TEST/ and test/"),
        (lambda root: (root / "train/Dog").mkdir(), "'Dog' and 'dog', which may be one class"),
        (lambda root: (root / "train/-1").mkdir(), "label -1"),
    ],
)
def test_a_class_cannot_vanish_or_split(tmp_path, damage, cause):
    damage(write_folder(tmp_path))
    with pytest.raises(ValueError, match=cause):
        load_data(tmp_path)


def test_too_many_class_folders_are_refused_before_any_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CLASSES", 2)
    with pytest.raises(ValueError, match="train has 3 classes, over the limit"):
        load_data(write_folder(tmp_path, save=lambda image, path: path.touch()))


@pytest.mark.parametrize("inside", [None, "", "unknown", "images"])
def test_an_unlabelled_test_folder_gives_way_to_val(tmp_path, inside):
    (write_folder(tmp_path, test="val") / "test" / (inside or "")).mkdir(parents=True)
    if inside is not None:
        save_png(GREY[0], tmp_path / "test" / inside / "0")
    assert_same(load_data(tmp_path), expected(GREY))


@pytest.mark.parametrize(
    "suffix", [":Zone.Identifier", "\uf03aZone.Identifier", "Zone.Identifier", ":com.dropbox.attrs"]
)
def test_windows_streams_are_skipped(tmp_path, suffix):
    for file in list(write_folder(tmp_path).rglob("*")):
        file.with_name(file.name + suffix).write_text("[ZoneTransfer]\nZoneId=3\n")
    assert_same(load_data(tmp_path), expected(GREY))


def test_ones_own_folder_comes_before_the_built_in_set_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "digits" / "dp" / "confidential").mkdir(parents=True)  # a study's output
    assert load_data("digits").source == "digits"
    write_folder(tmp_path / "digits")
    assert load_data("digits").source == str(tmp_path / "digits")
    assert load_data(locate("builtin:digits")).source == "digits"
    (tmp_path / "mnist" / "7").mkdir(parents=True)
    save_png(GREY[0], tmp_path / "mnist" / "7" / "0")
    with pytest.raises(ValueError, match="mnist has no train/ folder"):
        load_data("mnist")
