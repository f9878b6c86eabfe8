"""What the public test images show about how all the images are to be read."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np

from dpadv.data.conversion import DARK, GIVE_PIXEL_MAX, Conversion
from dpadv.data.pixels import Stored, to_uint8, usual_white
from dpadv.data.transparency import Ink, choose_background, look_at_ink

_DEPTHS = (255, 1023, 4095, 16383, 65535)  # white at 8, 10, 12, 14 and 16 bits
_COUNTED_ABOVE = (0, 255, 1023, 4095)
_MASK_SHARE = 0.05  # fewer pictures of 0 and 1 than this are taken to be dark ones

Kind = Literal["bool", "byte", "uint16", "integer", "float"]


@dataclass(frozen=True)
class Look:
    """A summary of one or more test pictures."""

    kind: Kind
    lows: list[float]  # each picture's least and greatest value
    peaks: list[float]
    counts: tuple[int, ...]  # of wide integers above each of _COUNTED_ABOVE
    opaque: bool | None  # for arrays of two or four channels, whether the last is white all over
    ink: Ink | None
    coloured: bool


def look_at(stored: Stored, name: str, *, trust_channels: bool) -> Look:
    """With `trust_channels`, three channels count as colour even if they are equal."""
    values, ink, opaque = stored.values, None, None
    white = usual_white(values.dtype)
    if stored.alpha:
        values, opacity = values[..., :-1], to_uint8(values[..., -1], white, name)
        ink = look_at_ink(to_uint8(values, white, name)[0], opacity[0]) if opacity.min() < 255 else None
    elif values.shape[3] in (2, 4):
        opaque = abs(float(values[..., -1].min()) / white - 1) < 0.5 / 255
        values = values[..., :-1] if opaque else values
    kind: Kind = "uint16" if white == 65535 else "byte" if values.dtype == np.uint8 else "integer"
    kind = "bool" if values.dtype.kind == "b" else "float" if values.dtype.kind == "f" else kind
    wide = kind in ("uint16", "integer")
    counts = tuple(int(np.count_nonzero(values > level)) for level in _COUNTED_ABOVE) if wide else ()
    coloured = values.shape[3] == 3 and (trust_channels or _has_colour(values))
    return Look(kind, values.min((1, 2, 3)).tolist(), values.max((1, 2, 3)).tolist(), counts, opaque, ink, coloured)


def survey(test: Iterable[Look], name: str, pixel_max: float | None) -> Conversion:
    """The conversion for a data set whose test images are `test`. `pixel_max` is the user's value of white."""
    if pixel_max is not None and not (isinstance(pixel_max, Real) and 0 < pixel_max < math.inf):
        raise ValueError(f"pixel_max is {pixel_max!r}, but it is the value of white: give a positive number, like 4095")
    looks = list(test)

    def white(kind: Kind, usual: int) -> float:
        own = [look for look in looks if look.kind == kind]
        top = max((max(look.peaks) for look in own), default=0)
        if pixel_max is None:
            return _depth(own, top, name) if top and kind in ("uint16", "integer") else usual
        # A folder may mix 8-bit and 12-bit files, and 4095 is meant for those that need it.
        return pixel_max if pixel_max <= usual or top > 1.001 * usual else usual

    whites = {"bool": 1.0, "byte": white("byte", 255), "integer": white("integer", 255), "float": white("float", 1)}
    whites["uint16"] = white("uint16", 65535)
    uint16_known = pixel_max is not None or any(look.kind == "uint16" for look in looks)
    return Conversion(
        byte_white=whites["byte"],
        uint16_white=whites["uint16"] if uint16_known else None,
        integer_white=whites["integer"],
        float_white=whites["float"],
        pixel_max=pixel_max,
        masks="none" if pixel_max is not None else _masks(looks, whites, name),
        alpha={look.opaque for look in looks} - {None} == {True},
        background=choose_background([look.ink for look in looks if look.ink is not None]),
        coloured=any(look.coloured for look in looks),
    )


def _has_colour(values: np.ndarray) -> bool:
    return any(not np.array_equal(values[..., 0], values[..., channel]) for channel in (1, 2))


def _depth(looks: Sequence[Look], top: float, name: str) -> int:
    """White at the least usual bit depth that holds every test pixel."""
    if looks[0].kind == "integer" and top < 512:
        return 255  # a little over 255 is more likely an overshoot than 10 bits, and is then refused
    white = next((white for white in _DEPTHS if top <= white), _DEPTHS[-1])
    above = dict(zip(_COUNTED_ABOVE, np.sum([look.counts for look in looks], axis=0), strict=True))
    level = max(255, white // 16)
    if white > 255 and above[level] < above[0] / 100:
        raise ValueError(
            f"{name} holds values up to {top:g}, but 99% of them are at most {level}, so a few bright pixels "
            f"would leave the rest dark: {GIVE_PIXEL_MAX}"
        )
    return white


def _masks(looks: Sequence[Look], whites: dict[str, float], name: str) -> Literal["none", "some", "all"]:
    """How many of the test pictures hold only 0 and 1. A set that is dark in another way is refused."""
    ranges = [
        (low * 255 / whites[look.kind], peak * 255 / whites[look.kind])
        for look in looks
        if look.ink is None
        for low, peak in zip(look.lows, look.peaks, strict=True)
        if peak > 0
    ]
    if not ranges:
        return "none"
    lows, peaks = np.transpose(ranges)
    is_mask, varied = np.abs(peaks - 1) < 0.01, lows < peaks
    if is_mask.all():
        return "all"
    if peaks.max() < DARK + 0.5 and varied.any() and all(look.ink is None for look in looks):
        raise ValueError(
            f"{name} holds values no larger than {max(max(look.peaks) for look in looks):g}, which would be read as "
            f"almost black. They may be dark pictures, or on a scale of their own: {GIVE_PIXEL_MAX}"
        )
    return "some" if (is_mask & varied).mean() >= _MASK_SHARE else "none"
