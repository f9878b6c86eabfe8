"""Map-style Datasets of (image, label): checked in one pass, then read on demand."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset, Subset

from dpadv.data.checks import fingerprint, refuse_dark_training, refuse_shared_records
from dpadv.data.conversion import Conversion
from dpadv.data.labels import class_name, encode_labels, refuse_doubtful_names
from dpadv.data.limits import MAX_RECORDS, check_image_size
from dpadv.data.pictures import PictureError, as_stored, decode
from dpadv.data.pixels import Stored, as_array, from_array
from dpadv.data.store import Split
from dpadv.data.survey import look_at, survey

_MAX_KEPT_BYTES = 2**28  # of test records, kept from the survey so that they need not be read again

Record = tuple[Stored, Any]  # an image and its label
_NAMES = ("the training Dataset", "the test Dataset")


def load_datasets(
    train: Any, test: Any, classes: Sequence[object] | None, pixel_max: float | None
) -> tuple[tuple[Split, Split], tuple[str, ...]]:
    """The two splits and the list of classes."""
    for dataset, name in zip((train, test), _NAMES, strict=True):
        if not hasattr(dataset, "__len__") or isinstance(dataset, IterableDataset):
            raise ValueError(f"{name} is not map-style: Poisson sampling needs `len()` and access by index")
        if len(dataset) == 0:
            raise ValueError(f"{name} is empty: both splits need images")
        if len(dataset) > MAX_RECORDS:
            raise ValueError(f"{name} has {len(dataset):,} records, over the limit of {MAX_RECORDS:,}: use a Subset")
    conversion, shape, surveyed = _survey(test, pixel_max)
    readers = _Reader(train, _NAMES[0], conversion, shape), _Reader(test, _NAMES[1], conversion, shape)
    (y_test, test_prints), (y_train, train_prints) = readers[1].scan(surveyed), readers[0].scan([])

    y_train, y_test, classes = _match_class_folders(train, y_train, test, y_test, classes)
    y_train, y_test, listed = encode_labels(y_train, y_test, classes, _NAMES)
    splits = Split.of(readers[0], y_train), Split.of(readers[1], y_test)

    if pixel_max is None:
        refuse_dark_training(*splits, _NAMES[0])
    for prints in ((train_prints, test_prints), (_origins(train), _origins(test))):
        refuse_shared_records(prints, splits[1], readers[0].describe, readers[1].describe)
    return splits, listed


def dataset_behind(split: Split) -> Any:
    """The Dataset that `split` reads, or None."""
    return split.store.dataset if isinstance(split.store, _Reader) else None


def _survey(test: Any, pixel_max: float | None) -> tuple[Conversion, tuple[int, int], list[Record]]:
    looks, sizes, kept, room = [], Counter[tuple[int, int]](), [], _MAX_KEPT_BYTES
    for row in range(len(test)):
        name = f"record {row} of {_NAMES[1]}"
        image, label = _pair(test[row], name)
        stored = _stored(image, name, low_bytes=True)
        # The model of someone who hands over RGB expects three channels. A palette says nothing of the kind.
        looks.append(look_at(stored, name, trust_channels=not isinstance(image, Image.Image) or image.mode == "RGB"))
        sizes[stored.values.shape[1:3]] += 1
        if (room := room - stored.values.nbytes) >= 0:
            kept.append((stored._replace(values=stored.values.copy()), as_array(label).tolist()))
    return survey(looks, _NAMES[1], pixel_max), sizes.most_common(1)[0][0], kept


@dataclass(frozen=True)
class _Reader:
    dataset: Any
    name: str
    conversion: Conversion
    size: tuple[int, int]  # H, W

    def __call__(self, row: int) -> np.ndarray:
        return self._convert(self._read(row)[0], row)

    def describe(self, row: int) -> str:
        return f"record {row} of {self.name}"

    def scan(self, known: Sequence[Record]) -> tuple[np.ndarray, np.ndarray]:
        """Check every record, and return the labels and the fingerprints. `known` are the first, already read."""
        labels, prints, channels = [], [], self(0).shape[2]
        for row in range(len(self.dataset)):
            stored, label = known[row] if row < len(known) else self._read(row)
            image = self._convert(stored, row)
            if image.shape[2] != channels:
                raise ValueError(
                    f"{self.describe(row)} has {image.shape[2]} channels, but record 0 has {channels}: make them alike"
                )
            labels.append(label if type(label) is int else as_array(label).tolist())
            prints.append(fingerprint(image))
        return np.array(labels), np.array(prints)

    def _read(self, row: int) -> Record:
        name = self.describe(row)
        image, label = _pair(self.dataset[row], name)
        return _stored(image, name, self.conversion.needs_low_bytes), label

    def _convert(self, stored: Stored, row: int) -> np.ndarray:
        name = self.describe(row)
        if (size := stored.values.shape[1:3]) != self.size:
            raise ValueError(f"{name} has H x W {size}, but the test images {self.size}: resize them")
        return self.conversion(stored, name)[0]


def _pair(record: Any, name: str) -> Sequence[Any]:
    if not isinstance(record, tuple | list) or len(record) != 2:
        raise ValueError(f"{name} is a {type(record).__name__}, not a pair: return (image, label)")
    return record


def _stored(image: Any, name: str, low_bytes: bool) -> Stored:
    if not isinstance(image, Image.Image):
        return from_array(as_array(image)[None], name)
    check_image_size(image.height, image.width, name)
    try:
        return as_stored(decode(image, low_bytes=low_bytes))
    except PictureError as error:
        raise ValueError(f"{name} {error}") from error


def _unwrap(dataset: Any) -> tuple[Any, np.ndarray]:
    """The Dataset under any Subsets, and the rows of it that they take."""
    if not isinstance(dataset, Subset):
        return dataset, np.arange(len(dataset))
    whole, rows = _unwrap(dataset.dataset)
    return whole, rows[as_array(dataset.indices).astype(np.int64)]


def _match_class_folders(
    train: Any, y_train: np.ndarray, test: Any, y_test: np.ndarray, classes: Sequence[object] | None
) -> tuple[np.ndarray, np.ndarray, Sequence[object] | None]:
    """Each ImageFolder numbers its own class folders, so one that is missing from a split shifts the others."""
    trained, tested = _class_names(train), _class_names(test)
    if not trained or not tested:
        return y_train, y_test, classes
    if classes is None:
        refuse_doubtful_names(trained, _NAMES[0], "list the classes as `classes`")
        if trained == tested:
            return y_train, y_test, None
        classes = trained
    if set(trained) <= set(map(class_name, classes)):
        return np.array(trained)[y_train], np.array(tested)[y_test], classes
    if trained != tested:
        raise ValueError(
            "the two ImageFolders have different class folders, so a position in `classes` means another class "
            "in each: give the folders' names as `classes`, or leave it out"
        )
    return y_train, y_test, classes


def _class_names(dataset: Any) -> tuple[str, ...]:
    """What the labels stand for, if the Dataset is a torchvision ImageFolder that returns them unchanged."""
    whole, _ = _unwrap(dataset)
    if not _is_image_folder(whole) or whole.target_transform is not None:
        return ()
    numbers = whole.class_to_idx
    return tuple(map(class_name, numbers)) if list(numbers.values()) == list(range(len(numbers))) else ()


def _is_image_folder(dataset: Any) -> bool:
    return getattr(type(dataset).__getitem__, "__module__", "") == "torchvision.datasets.folder"


def _origins(dataset: Any) -> np.ndarray:
    """Fingerprints of what each record is made from, since a random transform hides a copy from its pixels."""
    whole, rows = _unwrap(dataset)
    if _is_image_folder(whole):
        return np.array([hash(os.path.abspath(whole.samples[row][0])) for row in rows.tolist()])
    from_torchvision = type(whole).__module__.startswith("torchvision.")
    if from_torchvision and getattr(getattr(whole, "data", None), "ndim", 0) >= 3:
        stored = as_array(whole.data)
        return np.array([fingerprint(stored[row]) for row in rows])
    return rows % len(whole) ^ hash(str(id(whole)))
