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

from dpadv.data.labels import encode_labels
from dpadv.data.pixels import channels_last, clean_images, to_uint8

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
        pixels = to_uint8(_as_array(images).transpose(0, 2, 3, 1), "images")
        return cls.of(pixels, _as_array(labels).astype(np.int64))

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
    """A private training split, a public test split, and the public list of classes."""

    train: Split
    test: Split
    classes: tuple[str, ...]
    source: str | None = None  # with image_size, what `load_data` needs to load this again
    image_size: int | None = None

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

    @classmethod
    def from_tensors(
        cls,
        x_train: Any,
        y_train: Any,
        x_test: Any,
        y_test: Any,
        *,
        classes: Sequence[object] | None = None,
        names: Sequence[str] = ("x_train", "y_train", "x_test", "y_test"),
    ) -> Data:
        """From tensors or arrays in any common layout, scale and label type. Errors call them by `names`."""
        train, test = clean_images(_as_array(x_train), names[0]), clean_images(_as_array(x_test), names[2])
        y_train, y_test = np.atleast_1d(_as_array(y_train)), np.atleast_1d(_as_array(y_test))
        _check_lengths(train, y_train, names[0], names[1])
        _check_lengths(test, y_test, names[2], names[3])
        if test.shape[3] in (2, 4) and (test[..., -1] == 255).all():  # an opaque alpha channel
            train, test = train[..., : test.shape[3] - 1], test[..., :-1]
        if train.shape[1:] != test.shape[1:]:
            raise ValueError(
                f"{names[0]} has H x W x C {train.shape[1:]} but {names[2]} has {test.shape[1:]}: "
                "give both the same size"
            )
        y_train, y_test, listed = encode_labels(y_train, y_test, classes, (names[1], names[3]))
        return cls(Split.of(train, y_train), Split.of(test, y_test), listed)

    @classmethod
    def from_datasets(cls, train: Any, test: Any, *, classes: Sequence[object] | None = None) -> Data:
        """From two map-style Datasets of (image, label). Each is checked in one pass, then read on demand."""
        names = ("the training Dataset", "the test Dataset")
        for dataset, name in zip((train, test), names, strict=True):
            if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset):
                raise ValueError(f"{name} is not map-style: Poisson sampling needs `len()` and access by index")
            if len(dataset) == 0:
                raise ValueError(f"{name} is empty: both splits need images")
        shape = _DatasetReader(test, names[1], None)(0).shape
        readers = _DatasetReader(train, names[0], shape), _DatasetReader(test, names[1], shape)
        y_train, y_test, listed = encode_labels(readers[0].scan(), readers[1].scan(), classes, names)
        return cls(Split.of(readers[0], y_train), Split.of(readers[1], y_test), listed)

    def digest(self) -> str:
        """SHA-256 of every pixel, label and class name. It identifies the private data: never release it."""
        digest = hashlib.sha256(json.dumps([self.classes, self.shape, len(self.train)]).encode())
        chunk = max(1, _DIGEST_CHUNK_BYTES // int(np.prod(self.shape)))
        for split in (self.train, self.test):
            digest.update(split.labels.numpy().tobytes())
            for start in range(0, len(split), chunk):
                digest.update(split.pixels(slice(start, start + chunk)).cpu().numpy().data)
        return digest.hexdigest()


@dataclass(frozen=True)
class _DatasetReader:
    dataset: Any
    name: str
    shape: tuple[int, ...] | None

    def __call__(self, row: int) -> np.ndarray:
        return self._record(row)[0]

    def scan(self) -> np.ndarray:
        """Check every record, and return the labels."""
        return np.array([self._record(row)[1] for row in range(len(self.dataset))])

    def _record(self, row: int) -> tuple[np.ndarray, Any]:
        name, record = f"record {row} of {self.name}", self.dataset[row]
        if not isinstance(record, tuple | list) or len(record) != 2:
            raise ValueError(f"{name} is a {type(record).__name__}, not a pair: return (image, label)")
        image = to_uint8(channels_last(_as_array(record[0])[None], name), name)[0]
        if self.shape is not None and image.shape != self.shape:
            raise ValueError(f"{name} has H x W x C {image.shape}, the first test image {self.shape}: resize them")
        return image, _as_array(record[1]).tolist()


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _check_lengths(images: Any, labels: Any, images_name: str, labels_name: str) -> None:
    if len(images) != len(labels):
        raise ValueError(
            f"{images_name} has {len(images)} images but {labels_name} has {len(labels)} labels: give one for each"
        )
