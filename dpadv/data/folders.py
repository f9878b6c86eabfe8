"""Image folders: `train/<class>/...` with `test/` or `val/` beside it."""

import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dpadv.data.labels import class_name, encode_labels, in_order
from dpadv.data.pixels import to_uint8
from dpadv.data.splits import Data, Split

MAX_DEFAULT_SIDE = 224
MAX_SIDE = 4096
MAX_BYTES_IN_MEMORY = 2 * 2**30  # a larger split is decoded on demand

_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "icon\r", "@eadir"}
_SIDE_FILES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".xmp", ".aae", ".pdf", ".html"}


def load_folder(root: Path, image_size: int | None = None) -> Data:
    """The classes are the names of train/'s folders; the size and channels come from the public test images."""
    if image_size is not None and not 1 <= image_size <= MAX_SIDE:
        raise ValueError(f"the image size must be between 1 and {MAX_SIDE}, not {image_size}")
    train_folder, test_folder = _find_split(root, _TRAIN_NAMES), _find_split(root, _TEST_NAMES)
    train, test = _list_images(train_folder), _list_images(test_folder)
    classes = in_order(class_name(entry.name) for entry in _entries(train_folder) if entry.is_dir())
    if untrained := in_order(set(test.values()) - set(classes)):
        raise ValueError(
            f"{test_folder} has the class {untrained[0]!r}, but {train_folder} has no folder of that name: "
            "spell both the same, or remove it from the test set"
        )
    y_train, y_test, classes = encode_labels(
        np.array(list(train.values())), np.array(list(test.values())), classes, (str(train_folder), str(test_folder))
    )
    with ThreadPoolExecutor() as pool:  # Pillow decodes without the GIL
        sizes, coloured = zip(*pool.map(_size_and_colour, test), strict=True)
        size = (image_size, image_size) if image_size else _usual_size(sizes)
        mode = "RGB" if any(coloured) else "L"
        train_split = _decode_all(_FileReader(tuple(train), size, mode), y_train, pool)
        test_split = _decode_all(_FileReader(tuple(test), size, mode), y_test, pool)
    return Data(train_split, test_split, classes)


@dataclass(frozen=True)
class _FileReader:
    files: tuple[Path, ...]
    size: tuple[int, int]  # W, H
    mode: str

    def __call__(self, row: int) -> np.ndarray:
        image = _decode(self.files[row]).convert(self.mode).resize(self.size, Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))


def _decode_all(reader: _FileReader, labels: np.ndarray, pool: ThreadPoolExecutor) -> Split:
    """Decode every file once, so that a broken one is found before training. Keep the pixels if they fit."""
    shape = (len(labels), *reader(0).shape)
    pixels = np.empty(shape, np.uint8) if math.prod(shape) <= MAX_BYTES_IN_MEMORY else None
    for start in range(0, len(labels), 256):
        images = list(pool.map(reader, range(start, min(start + 256, len(labels)))))
        if pixels is not None:
            pixels[start : start + len(images)] = images
    return Split.of(reader if pixels is None else pixels, labels)


def _decode(path: Path) -> Image.Image:
    """The upright 8-bit RGB picture in a file."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
                values = np.asarray(image, np.uint16 if (file.format, file.mode) == ("PPM", "I") else None)
                image = Image.fromarray(to_uint8(values, "it"))
            return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: not a readable image ({error}): replace or remove the file") from error


def _size_and_colour(path: Path) -> tuple[tuple[int, int], bool]:
    image = _decode(path)
    pixels = np.asarray(image)
    return image.size, bool((pixels != pixels[..., :1]).any())


def _usual_size(sizes: tuple[tuple[int, int], ...]) -> tuple[int, int]:
    width, height = Counter(sizes).most_common(1)[0][0]
    scale = min(1.0, MAX_DEFAULT_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _find_split(root: Path, names: tuple[str, ...]) -> Path:
    folders = {entry.name.lower(): entry for entry in _entries(root) if entry.is_dir()}
    for name in names:
        if name in folders:
            return folders[name]
    raise ValueError(
        f"{root} has no {names[0]}/ folder: lay the images out as train/<class>/... and test/<class>/... (or val/)"
    )


def _list_images(split: Path) -> dict[Path, str]:
    """Each image file and its class, in an order that does not depend on the file system."""
    images: dict[Path, str] = {}
    for entry in _entries(split):
        if entry.is_dir():
            images.update(dict.fromkeys(_files_under(entry), class_name(entry.name)))
        elif entry.suffix.lower() not in _SIDE_FILES and entry.suffix.lower() in Image.registered_extensions():
            raise ValueError(f"{entry} is outside every class folder, so it has no label: move it into one")
    if not images:
        raise ValueError(f"{split} holds no images: it needs <class>/<image> files")
    return images


def _files_under(folder: Path) -> Iterator[Path]:
    """All but notes and metadata, so that a picture in a format Pillow lacks is reported, not dropped."""
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files_under(entry)
        elif entry.suffix.lower() not in _SIDE_FILES:
            yield entry


def _entries(folder: Path) -> list[Path]:
    kept = (entry for entry in folder.iterdir() if entry.name[0] != "." and entry.name.lower() not in _CLUTTER)
    return sorted(kept, key=lambda entry: (class_name(entry.name), entry.name))
