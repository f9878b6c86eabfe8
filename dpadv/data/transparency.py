"""Transparent pictures, laid on a background that does not hide them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

BLACK, WHITE = 0, 255
_SAMPLED_SIDE = 2048  # of a larger picture, a sample of the pixels tells enough
_FAINT = 32  # grey levels from the background, within which ink is as good as lost


class Ink(NamedTuple):
    """The shares of a picture's visible pixels that would be lost on black and on white."""

    dark: float
    light: float
    stored_on_black: bool  # its wholly transparent pixels hold black


def look_at_ink(colour: np.ndarray, opacity: np.ndarray) -> Ink:
    """From uint8 H x W x C and H x W."""
    step = 1 + max(opacity.shape) // _SAMPLED_SIDE
    colour, opacity = colour[::step, ::step], opacity[::step, ::step]
    visible = Image.fromarray(opacity > opacity.max() // 2)
    shades = as_image(colour).convert("L").histogram(visible)
    count = max(1, sum(shades))
    on_black = not colour.any(where=(opacity == 0)[..., None]) and not opacity.all()
    return Ink(sum(shades[:_FAINT]) / count, sum(shades[-_FAINT:]) / count, bool(on_black))


def choose_background(inks: Sequence[Ink]) -> int:
    """White, unless the test pictures are light, or are cut-outs that were stored on black and show well on it."""
    if not inks:
        return WHITE
    dark, light, stored_on_black = np.transpose(inks)
    return BLACK if light.mean() > max(dark.mean(), 0.5) or (stored_on_black.all() and dark.max() <= 0.25) else WHITE


def flatten(colour: np.ndarray, opacity: np.ndarray, background: int) -> np.ndarray:
    """One picture on `background`, or on its opposite if the picture would vanish. Others play no part."""
    if not opacity.any() and (colour != colour[0, 0]).any():
        return colour  # some programs write zeros into a channel that they do not use
    ink = look_at_ink(colour, opacity)
    if (ink.light if background == WHITE else ink.dark) > 0.99:
        background = WHITE - background
    front = as_image(colour)
    paper = Image.new(front.mode, front.size, (background,) * colour.shape[2])
    paper.paste(front, mask=Image.fromarray(opacity))
    return np.atleast_3d(np.asarray(paper))


def as_image(pixels: np.ndarray) -> Image.Image:
    """From uint8 H x W x 1 or H x W x 3."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
