"""From a Pillow image to the values that it shows: upright, with the palette looked up and all 16 bits kept."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from dpadv.data.limits import MAX_FILE_PIXELS
from dpadv.data.pixels import Stored

_LARGE_PIXELS = 4096**2
_ONE_LARGE_AT_A_TIME = threading.Lock()  # threads would multiply the memory that decoding takes
_FIRST_FRAME_IS_THE_PICTURE = ("MPO", "PSD")  # the rest are a camera's previews, and layers
_THUMBNAIL_OR_MASK = 0b101  # bits of a TIFF page's NewSubfileType
_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError)  # as Pillow's decoders raise them
_LIMIT = f"over the limit of {MAX_FILE_PIXELS:,} (8,192 x 8,192): shrink or remove it"


class PictureError(ValueError):
    """A picture that can be decoded, but not used."""


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """The picture in a file, not yet decoded. An error inside the block names the file."""
    try:
        with Image.open(path) as image, _ONE_LARGE_AT_A_TIME if _pixels(image) > _LARGE_PIXELS else nullcontext():
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"{path} has too many pixels, {_LIMIT}") from error
    except PictureError as error:
        raise ValueError(f"{path} {error}") from error
    except _UNREADABLE as error:
        if str(error).startswith(path):
            raise
        raise ValueError(f"{path}: not a readable image ({error}): replace or remove the file") from error


def decode(image: Image.Image, *, low_bytes: bool = True) -> Image.Image | Stored:
    """Opaque 8-bit pictures as an L or RGB image, which is quickest to resize, and the others as values.

    Without `low_bytes`, 16-bit colour keeps only its high bytes, and takes half the time.
    """
    if _pixels(image) > MAX_FILE_PIXELS:
        raise PictureError(f"has {image.width:,} x {image.height:,} pixels, {_LIMIT}")
    if isinstance(image, ImageFile.ImageFile):
        if image.fp is not None and image.tell() == 0:  # as opened, and not a page that a Dataset chose
            _refuse_several_frames(image)
            if (deep := _deep_colour(image, low_bytes)) is not None:
                return deep
        image = _upright(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values = np.asarray(image, np.uint16 if (image.format, image.mode) == ("PPM", "I") else None)
        return Stored(values[None, ..., None], alpha=False)
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            return Stored(np.asarray(image)[None], alpha=True)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def as_stored(picture: Image.Image | Stored) -> Stored:
    if isinstance(picture, Stored):
        return picture
    return Stored(np.frombuffer(picture.tobytes(), np.uint8).reshape(1, picture.height, picture.width, -1), alpha=False)


def _pixels(image: Image.Image) -> int:
    return image.width * image.height


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # a PNG's tag may follow its pixels, and loading turns a TIFF and drops its tag
    return image if image.getexif().get(ExifTags.Base.Orientation, 1) == 1 else ImageOps.exif_transpose(image)


def _refuse_several_frames(image: ImageFile.ImageFile) -> None:
    if not getattr(image, "is_animated", False) or image.format in _FIRST_FRAME_IS_THE_PICTURE:
        return
    first = image.size, image.tobytes()
    for frame in range(1, frames := getattr(image, "n_frames", 1)):
        image.seek(frame)
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
            continue
        if image.size != first[0] or image.tobytes() != first[1]:
            raise PictureError(
                f"has {frames} pages or frames, which could be records, channels or slices: "
                "save the one that you mean, or give the stack as an array"
            )
    image.seek(0)


def _deep_colour(image: ImageFile.ImageFile, low_bytes: bool) -> Stored | None:
    """16-bit colour, of which Pillow keeps only the high bytes. That would leave 12-bit pictures 16 levels."""
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "TIFF", "PPM") or not image.tile:
        return None
    assert image.fp is not None
    codec, _, offset, arguments = image.tile[0]
    if codec == "ppm" and arguments == ("RGB", 65535):
        image.fp.seek(offset)
        values = np.frombuffer(image.fp.read(6 * _pixels(image)), ">u2")
        return Stored(values.reshape(1, image.height, image.width, 3), alpha=False)
    layout = re.fullmatch(r"(RGB[AX]?|LA);16([BLN])", str(arguments[0] if isinstance(arguments, tuple) else arguments))
    if layout is None:
        return None
    low = None
    if low_bytes:
        # Decoded again with the byte order reversed, the bytes that Pillow keeps are the low ones.
        little = layout[2] == "L" or (layout[2] == "N" and sys.byteorder == "little")
        swapped = "RGBA" if layout[1] == "LA" else f"{layout[1]};16{'B' if little else 'L'}"
        twin = Image.open(image.fp)
        twin.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in twin.tile
        ]
        low = np.asarray(_upright(twin))
        low = low[..., [1, 1, 1, 3]] if layout[1] == "LA" else low
    high = np.asarray(_upright(Image.open(image.fp)))  # `image` stays unread, since a Dataset may return it again
    return Stored((high.astype(np.uint16) << 8 | (high if low is None else low))[None], alpha=image.mode == "RGBA")
