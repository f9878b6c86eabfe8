"""Image arrays as people save them, turned into uint8 N x H x W x C.

Every pixel is converted by a rule that its dtype fixes. Values can get an array refused, but never
change how another record is read.
"""

import numpy as np

MAX_CHANNELS = 4
_CHUNK_PIXELS = 2**22  # bounds the float temporaries of a large array


def to_uint8(values: np.ndarray, name: str) -> np.ndarray:
    """Pixels on the 0 to 255 scale, from uint8, wider integers, 16-bit, booleans or floats in [0, 1]."""
    kind = values.dtype.kind
    if values.dtype == np.uint8:
        return values
    if kind not in "buif":
        raise ValueError(f"{name} holds {values.dtype} values, not pixels: save uint8, or floats in [0, 1]")
    low, high = values.min(), values.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        raise ValueError(f"{name} holds NaN or infinite pixels: repair or remove those images")
    white = 1 if kind in "bf" else 65535 if _is_16_bit(values) else 255
    rounding = 1e-3 if kind == "f" else 0  # resampling leaves floats a hair outside [0, 1]
    if low < -rounding or high > white + rounding:
        raise ValueError(
            f"{name} holds {values.dtype} values from {float(low):g} to {float(high):g}, so the scale of an attack's "
            "radius is unknown: save uint8, or floats in [0, 1] (divide by 255, and do not standardise)"
        )
    pixels = np.empty(values.shape, np.uint8)
    rows = max(1, _CHUNK_PIXELS * len(values) // values.size)
    for start in range(0, len(values), rows):
        pixels[start : start + rows] = np.rint(values[start : start + rows].astype(np.float64) * (255 / white))
    return pixels


def channels_last(images: np.ndarray, name: str) -> np.ndarray:
    """N x H x W x C, from N x H x W, N x H x W x C or N x C x H x W."""
    if images.ndim > 0 and images.size == 0:
        raise ValueError(f"{name} is empty: both the training and the test split need images")
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and (images.shape[1] <= MAX_CHANNELS) != (images.shape[3] <= MAX_CHANNELS):
        return images if images.shape[3] <= MAX_CHANNELS else images.transpose(0, 2, 3, 1)
    raise ValueError(
        f"{name} has shape {images.shape}, which does not show where the channels are: use N x H x W, "
        f"N x H x W x C or N x C x H x W, with at most {MAX_CHANNELS} channels and larger sides"
    )


def clean_images(images: np.ndarray, name: str) -> np.ndarray:
    """A whole split as uint8 N x H x W x C."""
    images = channels_last(images, name)
    if images.dtype.kind in "ui":
        high = images.max()
        if 0 < high <= (255 if _is_16_bit(images) else 1):
            raise ValueError(
                f"{name} holds {images.dtype} values no larger than {high}, which would be read as black: "
                "save uint8 from 0 to 255, or floats in [0, 1]"
            )
    return to_uint8(images, name)


def _is_16_bit(values: np.ndarray) -> bool:
    return values.dtype.kind == "u" and values.dtype.itemsize == 2
