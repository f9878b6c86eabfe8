"""`.npz` files with Keras's or MedMNIST's keys."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from dpadv.data.limits import MAX_ARRAY_BYTES, check_class_count
from dpadv.data.splits import Data

# For each split, the (images, labels) keys that are looked for, in order of preference.
TRAIN_KEYS = [("x_train", "y_train"), ("train_images", "train_labels")]
TEST_KEYS = [("x_test", "y_test"), ("test_images", "test_labels"), ("x_val", "y_val"), ("val_images", "val_labels")]


def load_npz(path: Path, classes: Sequence[object] | None = None, pixel_max: float | None = None) -> Data:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
            labelled = [pair for pair in TEST_KEYS if _has_labels(archive, members, pair)]
            keys = [*_find(TRAIN_KEYS, members), *_find(labelled or TEST_KEYS, members)]
            wanted = [*keys, "classes"] if "classes" in members else keys
            for key in wanted:
                _check_header(archive, members[key], key)
            arrays = {key: npy.read_array(archive.open(members[key]), allow_pickle=False) for key in wanted}
        if "classes" in arrays:
            classes = arrays["classes"].ravel().tolist()
        return Data.from_tensors(*(arrays[key] for key in keys), classes=classes, pixel_max=pixel_max, names=keys)
    except (zipfile.BadZipFile, zlib.error, EOFError, TokenError) as error:
        raise ValueError(f"{path}: truncated, damaged or not an .npz file ({error}): save or copy it again") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _find(choices: list[tuple[str, str]], members: dict[str, str]) -> tuple[str, str]:
    for images, labels in choices:
        if images in members and labels in members:
            return images, labels
    expected = ", or ".join(" and ".join(pair) for pair in choices)
    raise ValueError(f"has the arrays {sorted(members)[:12]}, but needs {expected}")


def _has_labels(archive: zipfile.ZipFile, members: dict[str, str], pair: tuple[str, str]) -> bool:
    """Competitions fill the labels that they hold back with −1 or NaN."""
    if not set(pair) <= set(members):
        return False
    _check_header(archive, members[pair[1]], pair[1])
    labels = npy.read_array(archive.open(members[pair[1]]), allow_pickle=False)
    return labels.dtype.kind not in "if" or bool((labels >= 0).any()) or len(np.unique(labels)) > 1


def _check_header(archive: zipfile.ZipFile, member: str, key: str) -> None:
    """Refuse an array by what its header declares, before any of it is unpacked."""
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(
            f"{key} holds Python objects, and loading those can run code: save a plain array "
            "(for labels, `labels.astype(str)`; for images of mixed sizes, use an image folder)"
        )
    if key == "classes":
        check_class_count(math.prod(shape), "`classes`")
    if (size := math.prod(shape) * dtype.itemsize) > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{key} unpacks to {size / 2**30:.1f} GiB, over the limit of {MAX_ARRAY_BYTES / 2**30:g} GiB for one "
            "array: save it as uint8, or use an image folder or a Dataset, which are read on demand"
        )
