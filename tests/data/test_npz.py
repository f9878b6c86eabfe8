import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpadv.data import load_data
from tests.data.test_splits import GREY, LABELS, make

KERAS = {"x_train": GREY[:8], "y_train": LABELS[:8], "x_test": GREY[8:], "y_test": LABELS[8:]}


@pytest.mark.parametrize(
    "keys",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("X_train", "Y_train", "X_val", "Y_val"),
        ("train_images", "train_labels", "test_images", "test_labels"),
        ("train_images", "train_labels", "val_images", "val_labels"),
    ],
)
def test_keras_and_medmnist_keys(tmp_path, keys):
    path = tmp_path / "mes données.npz"
    np.savez_compressed(path, **dict(zip(keys, KERAS.values(), strict=True)), notes=np.array([{}]))
    data = load_data(path)
    assert data.digest() == make().digest() and data.source == str(path)


def test_a_classes_array_names_the_labels(tmp_path):
    np.savez(tmp_path / "a.npz", **KERAS, classes=["z", "y", "x"])
    assert load_data(tmp_path / "a.npz").classes == ("z", "y", "x")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"y_test": None}, "needs x_test and y_test"),
        ({"x_train": GREY[:8] * 1.0}, "x_train holds float64"),
        ({"y_train": LABELS[:8].astype(object)}, "y_train holds Python objects"),
        ({"x_test": GREY[8:, 1:]}, "the same size"),
    ],
)
def test_errors_name_the_file(tmp_path, changes, cause):
    np.savez(tmp_path / "bad.npz", **{key: value for key, value in (KERAS | changes).items() if value is not None})
    with pytest.raises(ValueError, match=f"bad.npz: .*{cause}"):
        load_data(tmp_path / "bad.npz")


@given(st.floats(0, 0.999))
def test_a_truncated_file_is_refused(tmp_path_factory, share):
    whole = io.BytesIO()
    np.savez_compressed(whole, **KERAS)
    path = tmp_path_factory.mktemp("cut") / "cut.npz"
    path.write_bytes(whole.getvalue()[: int(share * whole.tell())])
    with pytest.raises(ValueError, match=r"cut\.npz: truncated"):
        load_data(path)


def test_a_flipped_byte_is_refused(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, **KERAS)
    content = bytearray(path.read_bytes())
    content[content.index(GREY[1].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        load_data(path)


def test_a_huge_array_is_refused_by_its_header(tmp_path):
    path = tmp_path / "huge.npz"
    np.savez(path, **{key: value for key, value in KERAS.items() if key != "x_train"})
    with zipfile.ZipFile(path, "a") as archive, archive.open("x_train.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "|u1", "fortran_order": False, "shape": (2**30, 32, 32)})
    with pytest.raises(ValueError, match=r"x_train unpacks to 1024\.0 GiB, over the limit of 8 GiB"):
        load_data(path)


def test_held_back_test_labels_give_way_to_val(tmp_path):
    np.savez(tmp_path / "a.npz", **KERAS | {"y_test": np.full(4, -1)}, x_val=GREY[8:], y_val=LABELS[8:])
    assert load_data(tmp_path / "a.npz").digest() == make().digest()
