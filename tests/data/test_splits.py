import doctest

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ChainDataset, TensorDataset

from dpadv.data import Data, Split, sources, splits

RNG = np.random.default_rng(0)
GREY = RNG.integers(0, 256, (12, 7, 9), np.uint8)
COLOUR = RNG.integers(0, 256, (12, 7, 9, 3), np.uint8)
LABELS = np.arange(12) % 3


def make(images=GREY, labels=LABELS, **options):
    return Data.from_tensors(images[:8], labels[:8], images[8:], labels[8:], **options)


def assert_same(found, expected):
    assert found.shape == expected.shape
    for a, b in ((found.train, expected.train), (found.test, expected.test)):
        assert torch.equal(a.images(slice(None)), b.images(slice(None)))
        assert torch.equal(a.labels, b.labels)


def test_images_are_nchw_floats_from_zero_to_one():
    data = make(COLOUR)
    images = data.train.images([3, 1])
    assert data.shape == (3, 7, 9) and images.dtype == torch.float32 and images.is_contiguous()
    assert torch.equal(images, torch.from_numpy(COLOUR[[3, 1]]).permute(0, 3, 1, 2) / 255)
    assert data.train.labels.tolist() == LABELS[:8].tolist() and data.classes == ("0", "1", "2")


FORMS = {
    "float32": lambda x: x.astype(np.float32) / 255,
    "float16": lambda x: (x / 255).astype(np.float16),
    "int64": lambda x: x.astype(np.int64),
    "16-bit": lambda x: x.astype(np.uint16) * 257,
    "big-endian 16-bit": lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
    "8 bits in 16": lambda x: x.astype(np.uint16),
    "fortran order": np.asfortranarray,
    "channels last": lambda x: x.reshape(12, 7, 9, -1),
    "channels first": lambda x: x[:, None] if x.ndim == 3 else x.transpose(0, 3, 1, 2),
    "opaque alpha": lambda x: np.concatenate([x.reshape(12, 7, 9, -1), np.full((12, 7, 9, 1), 255, np.uint8)], -1),
    "tensor with grad": lambda x: (torch.from_numpy(x) / 255).requires_grad_(),
}


@pytest.mark.parametrize("images", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("form", FORMS)
def test_images_as_people_save_them(images, form):
    assert_same(make(FORMS[form](images)), make(images))


@pytest.mark.parametrize(
    "labels",
    [
        LABELS[:, None],
        LABELS.astype(np.float32),
        LABELS + 1,
        LABELS - 2,
        np.array(["2", "9", "10"])[LABELS],
        np.array(["cat", "chat noir", "été"])[LABELS],
        np.array([b"a", b"b", b"c"])[LABELS],
        np.array(["a", "b ", "c"], object)[LABELS],
        np.eye(3)[LABELS],
        LABELS.tolist(),
    ],
)
def test_labels_as_people_save_them(labels):
    assert_same(make(labels=labels), make())


@given(st.permutations(range(8)))
def test_class_order_ignores_the_training_records(order):
    names = np.array(["b", "c", "a"])[LABELS]
    data = Data.from_tensors(GREY[order], names[order], GREY[8:], names[8:])
    assert data.classes == ("a", "b", "c")
    assert [data.classes[label] for label in data.train.labels] == names[order].tolist()


def test_one_training_record_cannot_add_a_class():
    labels = LABELS.copy()
    labels[0] = 7
    with pytest.raises(ValueError, match=r"y_train has the label '7'.*`classes`"):
        make(labels=labels)
    assert make(labels=labels, classes=[0, 1, 2, 7]).classes == make(classes=[0, 1, 2, 7]).classes


def test_given_classes_name_positions_or_fix_the_order():
    assert make(classes=["x", "y", "z"]).train.labels.tolist() == LABELS[:8].tolist()
    assert make(labels=np.array(["x", "y", "z"])[LABELS], classes="zyx").train.labels.tolist() == [*2 - LABELS[:8]]


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (GREY.astype(np.float32), LABELS, "x_train holds float32 values from 0 to 255"),
        (GREY / 128 - 1, LABELS, "x_train holds float64 values from -1"),
        (np.where(GREY[9, 0, 0] == GREY, np.nan, 0.5), LABELS, "NaN"),
        (GREY.astype(str), LABELS, "not pixels"),
        (GREY.reshape(12, -1), LABELS, "where the channels are"),
        (COLOUR[:, :3], LABELS, "where the channels are"),
        (GREY[:8], LABELS[:8], "x_test is empty"),
        (GREY, LABELS[:11], "x_test has 4 images but y_test has 3 labels"),
        (GREY, LABELS + 0.5, "y_train has 0.5 in row 0"),
        (GREY, np.where(np.arange(12) == 2, np.nan, LABELS), "y_train has nan in row 2"),
        (GREY, np.array(["a", " ", "b"])[LABELS], "blank label in row 1"),
        (GREY, np.ones((12, 3)), "not one-hot"),
        (GREY, np.array([*LABELS[:11], 5]), "y_test has the class '5', which no training image has"),
        (GREY, LABELS * 0, "at least two"),
    ],
)
def test_broken_or_ambiguous_arrays_are_refused(images, labels, cause):
    with pytest.raises(ValueError, match=cause):
        make(images, labels)


def test_datasets_equal_arrays():
    tensors = TensorDataset(torch.from_numpy(COLOUR[:8]).permute(0, 3, 1, 2) / 255, torch.from_numpy(LABELS[:8]))
    pictures = [(Image.fromarray(image), int(label)) for image, label in zip(COLOUR[8:], LABELS[8:], strict=True)]
    data = Data.from_datasets(tensors, pictures)
    assert not data.train.in_memory
    assert_same(data, make(COLOUR))
    assert data.digest() == make(COLOUR).digest()


@pytest.mark.parametrize(
    ("record", "cause"),
    [((GREY[0, 1:], 0), "resize them"), ((GREY[0] / 100, 0), "values from"), ({"image": GREY[0]}, "not a pair")],
)
def test_a_bad_record_is_found_before_training(record, cause):
    good = list(zip(GREY, LABELS, strict=True))
    with pytest.raises(ValueError, match=f"record 12 of the training Dataset.*{cause}"):
        Data.from_datasets([*good, record], good)


def test_a_stream_cannot_be_sampled():
    with pytest.raises(ValueError, match="not map-style"):
        Data.from_datasets(ChainDataset([]), [])


def test_subsets_compose():
    train = make().train
    part = train.subset([5, 2, 7]).subset(torch.tensor([False, True, True]))
    assert torch.equal(part.images([0, 1]), train.images([2, 7])) and part.labels.tolist() == [2, 1]
    assert torch.equal(Split.from_tensors(part.images([0, 1]), part.labels).pixels([0, 1]), part.pixels([0, 1]))


def test_the_digest_sees_one_pixel_and_one_label():
    pixel, label = GREY.copy(), LABELS.copy()
    pixel[3, 0, 0] ^= 1
    label[3] = 1
    assert len({make().digest(), make(pixel).digest(), make(labels=label).digest()}) == 3


def test_the_digest_is_the_one_that_earlier_runs_stored():
    assert make(COLOUR).digest() == "76834a4dab986d3d3a9b176354140bded37319607759066a9bdfbcc91d331225"


@pytest.mark.parametrize("module", [sources, splits])
def test_the_examples_in_docstrings(module):
    assert doctest.testmod(module).failed == 0
