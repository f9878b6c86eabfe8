"""Image arrays as people save them: where the channels are, and how a value becomes 8 bits."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, bfloat16

from dpadv.data.limits import check_image_size

MAX_CHANNELS = 4
_CHUNK_VALUES = 2**22  # bounds the float temporaries of a large array


class Stored(NamedTuple):
    """Pictures with the values that they were saved with."""

    values: np.ndarray  # N x H x W x C
    alpha: bool | None = None  # whether the last channel is opacity; an array does not say


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def from_array(images: np.ndarray, name: str) -> Stored:
    """From N x H x W, N x H x W x C or N x C x H x W."""
    if images.ndim > 0 and images.size == 0:
        raise ValueError(f"{name} is empty: both the training and the test split need images")
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim != 4 or (images.shape[1] <= MAX_CHANNELS) == (images.shape[3] <= MAX_CHANNELS):
        raise ValueError(
            f"{name} has shape {images.shape}, which does not show where the channels are: use N x H x W, "
            f"N x H x W x C or N x C x H x W, with at most {MAX_CHANNELS} channels and larger sides"
        )
    elif images.shape[3] > MAX_CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    if images.dtype.kind not in "buif":
        raise ValueError(f"{name} holds {images.dtype} values, not pixels: save uint8, or floats in [0, 1]")
    check_image_size(images.shape[1], images.shape[2], f"an image of {name}")
    return Stored(images)


def usual_white(dtype: np.dtype) -> int:
    """The value of white, going by the type alone."""
    return 1 if dtype.kind in "bf" else 65535 if (dtype.kind, dtype.itemsize) == ("u", 2) else 255


def to_uint8(values: np.ndarray, white: float, name: str, *, clip: bool = False) -> np.ndarray:
    """Values from 0 to `white` on the scale of 0 to 255. Brighter ones are refused, or with `clip` made white."""
    if values.dtype == np.uint8 and white == 255:
        return values
    low, high = float(values.min()), float(values.max())
    if not -np.inf < low <= high < np.inf:
        raise ValueError(f"{name} holds NaN or infinite pixels: repair or remove those images")
    rounding = 1e-3 * white if values.dtype.kind == "f" else 0  # resampling leaves floats a hair outside
    if low < -rounding:
        raise ValueError(
            f"{name} holds {values.dtype} values from {low:g} to {high:g}, so the scale of an attack's radius is "
            "unknown: save uint8, or floats in [0, 1] (do not standardise)"
        )
    if high > white + rounding and not clip:
        raise ValueError(
            f"{name} holds {values.dtype} values from {low:g} to {high:g}, but its type and the test images make "
            f"{white:g} white: give the value of white as `pixel_max` (--pixel-max), or save floats in [0, 1]"
        )
    pixels = np.empty_like(values, np.uint8)  # in the same memory order, which is the quickest to fill
    source, target = (values[0], pixels[0]) if len(values) == 1 else (values, pixels)  # one picture goes by rows
    rows = max(1, _CHUNK_VALUES * len(source) // source.size)
    for start in range(0, len(source), rows):
        scaled = np.multiply(source[start : start + rows], 255 / white, dtype=np.float64)
        target[start : start + rows] = np.rint(np.minimum(scaled, 255, out=scaled) if clip else scaled, out=scaled)
    return pixels
