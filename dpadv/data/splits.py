"""`Data`: the two splits that every loader returns, and that training and auditing read."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dpadv.data.checks import fingerprints, refuse_dark_training, refuse_overlap, refuse_shared_records
from dpadv.data.datasets import load_datasets
from dpadv.data.labels import encode_labels
from dpadv.data.pixels import as_array, from_array
from dpadv.data.store import Split, check_lengths
from dpadv.data.survey import look_at, survey

_DIGEST_CHUNK_BYTES = 2**24


@dataclass(frozen=True, eq=False)
class Data:
    """A private training split, a public test split, and the public list of classes.

    Make one with `load_data`, `from_tensors` or `from_datasets`, which check the records. Splits that are put
    together by the constructor, or by `dataclasses.replace`, are compared when a `Trainer` gets them.
    """

    train: Split
    test: Split
    classes: tuple[str, ...]
    source: str | None = None  # with the next two, what `load_data` needs to load this again
    image_size: int | None = None
    pixel_max: float | None = None
    legacy_fault: str | None = None  # for data that is read as a run of dpadv 0.3 read it: why it no longer is
    compared: tuple[Split, ...] = field(default=(), repr=False)  # the pair that `check_apart` need not read again

    def __post_init__(self) -> None:
        if self.train.shape != self.test.shape:
            raise ValueError(f"training images have shape {self.train.shape} but test images {self.test.shape}")
        for name, split in (("training", self.train), ("test", self.test)):
            if len(split) == 0:
                raise ValueError(f"the {name} split is empty: both splits need images")
            if split.labels.min() < 0 or split.labels.max() >= len(self.classes):
                raise ValueError(f"{name} labels must be positions among the {len(self.classes)} classes")

    @property
    def shape(self) -> tuple[int, int, int]:
        """C, H, W."""
        return self.test.shape

    @property
    def origin(self) -> dict[str, Any]:
        """What a run keeps to load this again, as JSON."""
        return {
            "source": self.source,
            "image_size": self.image_size,
            "pixel_max": self.pixel_max,
            "legacy": self.legacy_fault is not None,
        }

    def check_apart(self) -> None:
        """Refuse a test split that holds training records."""
        if self.compared != (self.train, self.test):
            refuse_overlap(self.train, self.test)

    @classmethod
    def from_tensors(
        cls,
        x_train: Any,
        y_train: Any,
        x_test: Any,
        y_test: Any,
        *,
        classes: Sequence[object] | None = None,
        pixel_max: float | None = None,
        names: Sequence[str] = ("x_train", "y_train", "x_test", "y_test"),
    ) -> Data:
        """From tensors or arrays in any common layout, scale and label type.

        Args:
            x_train, y_train: the private images and labels.
            x_test, y_test: the public ones. They may not hold training records.
            classes: the classes in order, if they are not just the test labels. Labels are its names or positions.
            pixel_max: the value of white, if the type and the test images do not show it.
            names: what errors call the four arrays.

        No training record changes the classes, the shape or how another record is read.

        >>> images, labels = np.random.rand(30, 1, 8, 8), np.arange(30) % 2
        >>> Data.from_tensors(images[:20], labels[:20], images[20:], labels[20:], classes=["no", "yes"]).shape
        (1, 8, 8)
        """
        stored = from_array(as_array(x_train), names[0]), from_array(as_array(x_test), names[2])
        y_train, y_test = np.atleast_1d(as_array(y_train)), np.atleast_1d(as_array(y_test))
        check_lengths(stored[0].values, y_train, names[0], names[1])
        check_lengths(stored[1].values, y_test, names[2], names[3])
        y_train, y_test, listed = encode_labels(y_train, y_test, classes, (names[1], names[3]))
        conversion = survey([look_at(stored[1], names[2], trust_channels=True)], names[2], pixel_max)
        train, test = conversion(stored[0], names[0]), conversion(stored[1], names[2])
        if train.shape[1:] != test.shape[1:]:
            raise ValueError(
                f"{names[0]} has H x W x C {train.shape[1:]} but {names[2]} has {test.shape[1:]}: "
                "give both the same size"
            )
        splits = Split.of(train, y_train), Split.of(test, y_test)
        data = cls(*splits, listed, compared=splits)
        if pixel_max is None:
            refuse_dark_training(data.train, data.test, names[0])
        refuse_shared_records(
            fingerprints(train, test), data.test, lambda row: f"{names[0]}[{row}]", lambda row: f"{names[2]}[{row}]"
        )
        return data

    @classmethod
    def from_datasets(
        cls, train: Any, test: Any, *, classes: Sequence[object] | None = None, pixel_max: float | None = None
    ) -> Data:
        """From two map-style Datasets of (image, label). Every record is checked, then read on demand.

        An image is a tensor, an array or a Pillow image. The rest is as in `from_tensors`.

        >>> records = [(np.random.rand(1, 8, 8), row % 2) for row in range(30)]
        >>> Data.from_datasets(records[:20], records[20:]).classes
        ('0', '1')
        """
        splits, listed = load_datasets(train, test, classes, pixel_max)
        return cls(*splits, listed, compared=splits)

    def digest(self) -> str:
        """SHA-256 of every pixel, label and class name. It identifies the private data: never release it."""
        digest = hashlib.sha256(json.dumps([self.classes, self.shape, len(self.train)]).encode())
        chunk = max(1, _DIGEST_CHUNK_BYTES // int(np.prod(self.shape)))
        for split in (self.train, self.test):
            digest.update(split.labels.numpy().tobytes())
            for start in range(0, len(split), chunk):
                digest.update(split.pixels(slice(start, start + chunk)).cpu().numpy().data)
        return digest.hexdigest()
