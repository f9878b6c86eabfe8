"""The one conversion to 8-bit pixels that files, arrays and Datasets all pass through.

Its settings come from the public test images (`survey.py`) or from the user. A training record can be
refused, but never changes how another one is read.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dpadv.data.pixels import Stored, to_uint8, usual_white
from dpadv.data.transparency import as_image, flatten

DARK = 16  # of 255: pictures that stay at or below this are all but black
GIVE_PIXEL_MAX = "give the value of white as `pixel_max` (--pixel-max)"


@dataclass(frozen=True)
class Conversion:
    byte_white: float  # the value of white in uint8
    uint16_white: float | None  # None if no test image shows it
    integer_white: float  # in the other integer types
    float_white: float
    pixel_max: float | None  # where the user named white, brighter values are white too
    masks: Literal["none", "some", "all"]  # the test pictures that hold only 0 and 1
    alpha: bool  # whether the last of an array's two or four channels is opacity
    background: int
    coloured: bool

    @property
    def keeps_bytes(self) -> bool:
        """Whether opaque uint8 values stay as they are."""
        return self.byte_white == 255 and self.masks == "none"

    @property
    def needs_low_bytes(self) -> bool:
        return self.uint16_white not in (None, 65535)

    def __call__(self, stored: Stored, name: str) -> np.ndarray:
        """uint8 N x H x W x C. An error calls the pictures `name`."""
        values, opacity = stored.values, None
        if stored.alpha or (stored.alpha is None and self.alpha and values.shape[3] in (2, 4)):
            values, opacity = values[..., :-1], to_uint8(values[..., -1], usual_white(values.dtype), name)
        white = self._white(values, name)
        pixels = to_uint8(values, white, name, clip=white == self.pixel_max)
        if self.masks != "none":
            pixels = self._brighten_masks(pixels, name)
        if opacity is not None and opacity.min() < 255:
            pixels = pixels.copy()
            for row in np.flatnonzero(opacity.min((1, 2)) < 255):
                pixels[row] = flatten(pixels[row], opacity[row], self.background)
        if stored.alpha is None:  # an array's channels need not be colours, so they are never mixed
            return pixels
        if pixels.shape[3] == 1 and self.coloured:
            return pixels.repeat(3, axis=3)
        if pixels.shape[3] == 3 and not self.coloured:
            return np.stack([np.asarray(as_image(picture).convert("L")) for picture in pixels])[..., None]
        return pixels

    def _white(self, values: np.ndarray, name: str) -> float:
        if values.dtype.kind in "bf":
            return 1 if values.dtype.kind == "b" else self.float_white
        if usual_white(values.dtype) == 255:
            return self.byte_white if values.dtype == np.uint8 else self.integer_white
        if self.uint16_white is None and 0 < (top := int(values.max())) < 2**12:
            raise ValueError(
                f"{name} holds 16-bit values no larger than {top}, and no test image is 16-bit to show "
                f"their range: {GIVE_PIXEL_MAX}"
            )
        return self.uint16_white or 65535

    def _brighten_masks(self, pixels: np.ndarray, name: str) -> np.ndarray:
        peaks = pixels.max((1, 2, 3), keepdims=True)
        if self.masks == "all" and (dim := peaks[(peaks > 1) & (peaks <= DARK)]).size:
            raise ValueError(
                f"{name} holds values up to {dim.max()}, but the test images hold only 0 and 1: {GIVE_PIXEL_MAX}"
            )
        return pixels * np.where(peaks == 1, 255, 1).astype(np.uint8)
