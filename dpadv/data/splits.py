"""`Split` and `Data`: what every loader returns, and what training and auditing read."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpadv.data.checks import fingerprints, refuse_dark_training, refuse_shared_records
from dpadv.data.labels import encode_labels
from dpadv.data.pixels import as_array, from_array, to_uint8, usual_white
from dpadv.data.survey import look_at, survey

Indices = Tensor | Sequence[int] | slice
_DIGEST_CHUNK_BYTES = 2**24


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Labelled images, held as uint8 N x H x W x C or read one at a time by a function of the row."""

    store: Tensor | Callable[[int], np.ndarray]
    rows: Tensor  # each record's row in the store, so that a subset copies no pixels
    labels: Tensor  # int64 positions in Data.classes, on the CPU
    shape: tuple[int, int, int]  # C, H, W

    @classmethod
    def of(cls, store: np.ndarray | Callable[[int], np.ndarray], labels: np.ndarray) -> Split:
        """From clean uint8 N x H x W x C pixels (or a reader of one such image) and int64 labels."""
        height, width, channels = store(0).shape if callable(store) else store.shape[1:]
        held = store if callable(store) else torch.from_numpy(np.require(store, requirements=["C", "W"]))
        return cls(held, torch.arange(len(labels)), torch.from_numpy(labels), (channels, height, width))

    @classmethod
    def from_tensors(cls, images: Tensor, labels: Tensor) -> Split:
        """From N x C x H x W images (uint8, or floats in [0, 1]) and labels that are class positions."""
        _check_lengths(images, labels, "images", "labels")
        values = as_array(images).transpose(0, 2, 3, 1)
        pixels = to_uint8(values, usual_white(values.dtype), "images")
        return cls.of(pixels, as_array(labels).astype(np.int64))

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Split({len(self)} images of shape {self.shape})"

    @property
    def in_memory(self) -> bool:
        return isinstance(self.store, Tensor)

    def pixels(self, indices: Indices) -> Tensor:
        """uint8 N x H x W x C, on the device that holds the store."""
        rows = self.rows[indices]
        if isinstance(self.store, Tensor):
            return self.store.index_select(0, rows.to(self.store.device, non_blocking=True))
        channels, height, width = self.shape
        pixels = np.empty((len(rows), height, width, channels), np.uint8)
        for position, row in enumerate(rows.tolist()):
            pixels[position] = self.store(row)
        return torch.from_numpy(pixels)

    def images(self, indices: Indices, device: torch.device | str = "cpu") -> Tensor:
        """float32 N x C x H x W in [0, 1]."""
        return to_float(self.pixels(indices).to(device), torch.contiguous_format)

    def subset(self, indices: Indices) -> Split:
        return replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def to(self, device: torch.device | str) -> Split:
        """The same records with their pixels kept on `device`. A split that is read on demand stays so."""
        return replace(self, store=self.store.to(device)) if isinstance(self.store, Tensor) else self


def to_float(pixels: Tensor, memory_format: torch.memory_format) -> Tensor:
    """uint8 N x H x W x C as float32 N x C x H x W in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=memory_format).div_(255)


@dataclass(frozen=True, eq=False)
class Data:
    """A private training split, a public test split, and the public list of classes.

    Make one with `load_data`, `from_tensors` or `from_datasets`, which check the records. The constructor
    puts together splits that were checked before, as the auditor does for its reference runs.
    """

    train: Split
    test: Split
    classes: tuple[str, ...]
    source: str | None = None  # with the next three, what `load_data` needs to load this again
    image_size: int | None = None
    pixel_max: float | None = None
    legacy: bool = False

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
        """What `reload_data` needs, as JSON."""
        return {
            "source": self.source,
            "image_size": self.image_size,
            "pixel_max": self.pixel_max,
            "legacy": self.legacy,
        }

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

        >>> images, labels = torch.rand(30, 1, 8, 8), torch.arange(30) % 2
        >>> Data.from_tensors(images[:20], labels[:20], images[20:], labels[20:], classes=["no", "yes"]).shape
        (1, 8, 8)
        """
        stored = from_array(as_array(x_train), names[0]), from_array(as_array(x_test), names[2])
        y_train, y_test = np.atleast_1d(as_array(y_train)), np.atleast_1d(as_array(y_test))
        _check_lengths(stored[0].values, y_train, names[0], names[1])
        _check_lengths(stored[1].values, y_test, names[2], names[3])
        y_train, y_test, listed = encode_labels(y_train, y_test, classes, (names[1], names[3]))
        conversion = survey([look_at(stored[1], names[2], trust_channels=True)], names[2], pixel_max)
        train, test = conversion(stored[0], names[0]), conversion(stored[1], names[2])
        if train.shape[1:] != test.shape[1:]:
            raise ValueError(
                f"{names[0]} has H x W x C {train.shape[1:]} but {names[2]} has {test.shape[1:]}: "
                "give both the same size"
            )
        data = cls(Split.of(train, y_train), Split.of(test, y_test), listed)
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

        >>> records = [(torch.rand(1, 8, 8), row % 2) for row in range(30)]
        >>> Data.from_datasets(records[:20], records[20:]).classes
        ('0', '1')
        """
        from dpadv.data.datasets import load_datasets

        return load_datasets(train, test, classes, pixel_max)

    def digest(self) -> str:
        """SHA-256 of every pixel, label and class name. It identifies the private data: never release it."""
        digest = hashlib.sha256(json.dumps([self.classes, self.shape, len(self.train)]).encode())
        chunk = max(1, _DIGEST_CHUNK_BYTES // int(np.prod(self.shape)))
        for split in (self.train, self.test):
            digest.update(split.labels.numpy().tobytes())
            for start in range(0, len(split), chunk):
                digest.update(split.pixels(slice(start, start + chunk)).cpu().numpy().data)
        return digest.hexdigest()


def _check_lengths(images: Any, labels: Any, images_name: str, labels_name: str) -> None:
    if len(images) != len(labels):
        raise ValueError(
            f"{images_name} has {len(images)} images but {labels_name} has {len(labels)} labels: give one for each"
        )
