import shutil

import numpy as np
import pytest
from torchvision.datasets import ImageFolder

from dpadv.data import Data
from tests.data.test_folders import write_folder
from tests.data.test_splits import GREY, LABELS, make

AS_TEXT = sorted(map(str, range(12)))  # "0", "1", "10", "11", "2", ...
IMAGES, TWELVE = np.random.default_rng(0).integers(0, 256, (24, 5, 5), np.uint8), np.arange(12)


def names(split, data):
    return [data.classes[label] for label in split.labels]


@pytest.mark.parametrize("classes", [AS_TEXT, np.array(AS_TEXT), list(map(int, AS_TEXT))])
def test_one_hot_columns_are_positions(classes):
    data = Data.from_tensors(IMAGES[:12], np.eye(12), IMAGES[12:], np.eye(12), classes=classes)
    assert names(data.train, data) == names(data.test, data) == AS_TEXT


def test_each_split_may_have_its_own_form_of_label():
    for y_train, y_test in ((np.eye(12), np.array(AS_TEXT)), (np.array(AS_TEXT), np.eye(12))):
        data = Data.from_tensors(IMAGES[:12], y_train, IMAGES[12:], y_test, classes=AS_TEXT)
        assert names(data.train, data) == names(data.test, data) == AS_TEXT


def test_numbers_that_could_be_names_or_positions_are_refused():
    with pytest.raises(ValueError, match="could be the class '10' or the one at that position, '8'"):
        Data.from_tensors(IMAGES[:12], TWELVE, IMAGES[12:], TWELVE, classes=AS_TEXT)
    for labels, classes in ((LABELS + 1, "321"), (LABELS, [2, 1, 0]), (LABELS.astype(str), "210")):
        data = make(labels=labels, classes=classes)
        assert names(data.train, data) == labels[:8].astype(str).tolist()


def test_an_image_folder_with_numbered_classes(tmp_path):
    write_folder(tmp_path)
    for split in ("train", "test"):
        for old, new in (("chat noir", "1"), ("dog", "10"), ("été", "2")):
            (tmp_path / split / old).rename(tmp_path / split / new)
    train, test = ImageFolder(tmp_path / "train"), ImageFolder(tmp_path / "test")
    data = Data.from_datasets(train, test, classes=train.classes)
    assert names(data.test, data) == ["1", "10", "2", "2"]
    shutil.rmtree(tmp_path / "test" / "1")
    data = Data.from_datasets(train, ImageFolder(tmp_path / "test"))
    assert names(data.test, data) == ["10", "2", "2"]


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ([-1, 0, 1, 2], "label -1, which often marks"),
        ([-1, 0, 0, 1, 1, 1], "label -1, which often marks"),
        ([-1, 0, 1], "label -1, which often marks"),
        ([-1, 0], "label -1, which often marks"),
        ([-100, -1, 0, 1], "label -100, which often marks"),
        ([-100, 0, 1], "label -100, which often marks"),
        (["-1", "cat", "dog"], "label -1, which often marks"),
        (["nan", "cat", "dog"], "'nan', which is what a missing label becomes"),
        (["Cat", "cat", "dog"], "'Cat' and 'cat'"),
        (["sea lion", "sea_lion", "dog"], "'sea lion' and 'sea_lion'"),
        (["01", "1", "2"], "'01' and '1'"),
    ],
)
def test_doubtful_classes_are_refused_unless_they_are_listed(listed, cause):
    labels = np.resize(listed, 12)
    with pytest.raises(ValueError, match=cause):
        Data.from_tensors(IMAGES[:12], labels, IMAGES[12:], labels)
    classes = tuple(map(str, dict.fromkeys(listed)))
    assert Data.from_tensors(IMAGES[:12], labels, IMAGES[12:], labels, classes=classes).classes == classes


@pytest.mark.parametrize("listed", [[-1, 1], ["-1", "+1"], [-2, -1, 0, 1], ["A", "a"], ["B", "B-", "B+"]])
def test_signed_scales_and_letters_are_classes(listed):
    labels = np.resize(listed, 12)
    assert len(Data.from_tensors(IMAGES[:12], labels, IMAGES[12:], labels).classes) == len(listed)


@pytest.mark.parametrize(
    ("labels", "classes", "cause"),
    [
        (np.array(["a", None, "b"], object)[LABELS], None, "blank label in row 1"),
        (np.array(["a", np.nan, "b"], object)[LABELS], None, "blank label in row 1"),
        (np.eye(3)[LABELS], "abcd", "3 one-hot columns but `classes` has 4"),
        (LABELS, range(100_000), "100,000 classes, over the limit"),
    ],
)
def test_labels_that_do_not_fit_are_refused(labels, classes, cause):
    with pytest.raises(ValueError, match=cause):
        make(GREY, labels, classes=classes)


def test_too_many_distinct_labels_are_refused():
    images, labels = np.broadcast_to(GREY[0], (100_000, 7, 9)), np.arange(100_000)
    with pytest.raises(ValueError, match="100,000 classes, over the limit of 10,000"):
        Data.from_tensors(images, labels, images, labels)
