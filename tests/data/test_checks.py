"""A test set that holds training records is refused, and chance duplicates are not."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from dpadv import Recipe, Trainer
from dpadv.data import Data, Split, load_data
from tests.data.test_folders import write_folder

IMAGES = np.random.default_rng(0).integers(0, 256, (1400, 6, 6), np.uint8)
LABELS = np.arange(1400) % 2
LEAK = "the test set holds training records"


def from_arrays(train, test):
    return Data.from_tensors(train, LABELS[: len(train)], test, LABELS[: len(test)])


def from_datasets(train, test):
    return Data.from_datasets(*(list(zip(images, LABELS, strict=False)) for images in (train, test)))


@pytest.fixture(params=[from_arrays, from_datasets])
def load(request):
    return request.param


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (IMAGES[:1000], IMAGES[:1000]),
        (IMAGES[:1000], IMAGES[999:500:-3] / 255),
        (IMAGES[:1000], IMAGES[990:1200]),
        (IMAGES[:20], IMAGES),
        (IMAGES[:4], IMAGES[2:4]),
        (IMAGES[:300].repeat(3, 0), IMAGES[200:400].repeat(2, 0)),
        (IMAGES[:1000] // 128, IMAGES[900:1100] // 128),
    ],
    ids=["all", "reordered floats", "5%", "small training set", "tiny", "oversampled", "binary"],
)
def test_training_records_in_the_test_set_are_refused(load, train, test):
    with pytest.raises(ValueError, match=LEAK):
        load(train, test)


def test_chance_duplicates_pass(load):
    load(IMAGES[:1000], IMAGES[997:1200])
    blanks = IMAGES * (np.arange(1400) % 5 > 0).astype(np.uint8)[:, None, None]
    load(blanks[:1000], blanks[1000:])
    few_possible = np.eye(36, dtype=bool)[IMAGES[:, 0, 0] % 36].reshape(-1, 6, 6)
    load(few_possible[:1000], few_possible[1000:])


def test_the_error_names_a_pair_in_an_npz_file(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES[:50], y_train=LABELS[:50], x_test=IMAGES[40:60], y_test=LABELS[:20])
    with pytest.raises(ValueError, match=r"10 of its 20 distinct .*x_test\[2\] is x_train\[42\]"):
        load_data(tmp_path / "a.npz")


def test_renamed_copies_in_a_folder_are_refused(tmp_path):
    for row, file in enumerate(sorted(write_folder(tmp_path).glob("train/*/*"))):
        shutil.copy(file, tmp_path / "test" / "dog" / f"{9 - row}.png")
    with pytest.raises(ValueError, match=f"{LEAK}.*test/dog/.* is .*train/"):
        load_data(tmp_path)


def noisy(picture):
    return to_tensor(picture) * torch.rand(())


def test_a_random_transform_does_not_hide_a_copy(tmp_path):
    augmented, plain = (ImageFolder(write_folder(tmp_path) / "train", transform) for transform in (noisy, to_tensor))
    with pytest.raises(ValueError, match=LEAK):
        Data.from_datasets(augmented, plain)
    with pytest.raises(ValueError, match=LEAK):
        Data.from_datasets(augmented, Subset(augmented, [0, 3, 6]))
    Data.from_datasets(Subset(augmented, [1, 2, 4, 5, 7]), Subset(plain, [0, 3, 6]))


def test_splits_that_were_put_together_by_hand_are_compared_before_training(tmp_path):
    data, recipe = from_arrays(IMAGES[:40], IMAGES[40:60]), Recipe.load("fast", strategy="none", epochs=1)
    copy = Split.of(IMAGES[:40:2, ..., None], LABELS[:20])
    augmented = ImageFolder(write_folder(tmp_path) / "train", noisy)
    lazy = Data.from_datasets(augmented, ImageFolder(tmp_path / "test", to_tensor))
    for leaking in (Data(data.train, copy, data.classes), replace(data, test=copy), replace(lazy, test=lazy.train)):
        with pytest.raises(ValueError, match=LEAK):
            Trainer(recipe, leaking, device="cpu")

    def accuracy(test):
        return Trainer(recipe, Data(data.train, test, data.classes), device="cpu").fit().figures["test_accuracy"]

    assert accuracy(data.test) is not None
    assert accuracy(copy.subset(slice(1))) is None  # as in a reference run


class Flipped:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return IMAGES[row, :, :: -1 if self.draw() < 0.5 else 1], LABELS[row]


def test_a_private_run_refuses_a_dataset_with_a_generator_of_its_own():
    def trainer(draw, strategy="dp"):
        data = Flipped(draw), list(zip(IMAGES[40:50], LABELS, strict=False))
        return Trainer(Recipe.load("fast", strategy=strategy), data, device="cpu")

    with pytest.raises(ValueError, match="generator or other state of its own"):
        trainer(np.random.default_rng(0).random)
    trainer(np.random.default_rng(0).random, "none")
    for draw in (random.random, np.random.random, lambda: torch.rand(())):
        trainer(draw)
