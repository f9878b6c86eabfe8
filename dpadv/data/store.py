"""`Split`: labelled images, kept in memory or read on demand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpadv.data.pixels import as_array, to_uint8, usual_white

Indices = Tensor | Sequence[int] | slice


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
        check_lengths(images, labels, "images", "labels")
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


def check_lengths(images: Any, labels: Any, images_name: str, labels_name: str) -> None:
    if len(images) != len(labels):
        raise ValueError(
            f"{images_name} has {len(images)} images but {labels_name} has {len(labels)} labels: give one for each"
        )
