"""Reading data as dpadv 0.3 did, for the runs that it made.

Nothing is checked here, and the result may be what `load_data` refuses. It is of use only where its digest is the
one in a run's checkpoint.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dpadv.data.labels import class_name, in_order
from dpadv.data.layout import TEST_NAMES, TRAIN_NAMES
from dpadv.data.npz import TEST_KEYS, TRAIN_KEYS
from dpadv.data.pixels import as_array, from_array, to_uint8, usual_white
from dpadv.data.splits import Data
from dpadv.data.store import Split

_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "icon\r", "@eadir"}
_SIDE_FILES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".xmp", ".aae", ".pdf", ".html"}
_MAX_SIDE = 224
_MAX_BYTES_IN_MEMORY = 2 * 2**30

Store = np.ndarray | Callable[[int], np.ndarray]
Classes = Sequence[object] | None


def read_as_0_3(source: Path | Sequence[Any], image_size: int | None, classes: Classes) -> Data:
    """From a path, or a (train, test) pair of Datasets or of (images, labels), for which `classes` was given."""
    if isinstance(source, Path):
        return _folder(source, image_size) if source.is_dir() else _npz(source)
    if all(isinstance(split, tuple) and len(split) == 2 for split in source):
        return _arrays([*source[0], *source[1]], classes)
    labels = [np.array([as_array(split[row][1]).tolist() for row in range(len(split))]) for split in source]
    return _labelled([_Items(split) for split in source], labels, classes)


def _npz(path: Path) -> Data:
    with np.load(path) as file:
        names = {name.lower(): name for name in file}
        train, test = ([pair for pair in pairs if set(pair) <= set(names)] for pairs in (TRAIN_KEYS, TEST_KEYS))
        classes = file[names["classes"]].ravel().tolist() if "classes" in names else None
        return _arrays([file[names[key]] for key in (*train[0], *test[0])], classes)


def _arrays(arrays: list[Any], classes: Classes) -> Data:
    train, test = _pixels(as_array(arrays[0])), _pixels(as_array(arrays[2]))
    if test.shape[3] in (2, 4) and (test[..., -1] == 255).all():
        train, test = train[..., : test.shape[3] - 1], test[..., :-1]
    return _labelled([train, test], [np.atleast_1d(as_array(labels)) for labels in arrays[1::2]], classes)


def _pixels(images: np.ndarray) -> np.ndarray:
    return to_uint8(from_array(images, "images").values, usual_white(images.dtype), "images")


class _Items:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __call__(self, row: int) -> np.ndarray:
        return _pixels(as_array(self._dataset[row][0])[None])[0]


def _labelled(stores: Sequence[Store], labels: Sequence[np.ndarray], classes: Classes) -> Data:
    flat = (each if each.ndim == 1 else each[:, 0] if each.shape[1] == 1 else each.argmax(1) for each in labels)
    names = [[class_name(label) for label in each.tolist()] for each in flat]
    listed = in_order(names[1]) if classes is None else tuple(map(class_name, classes))
    spellings = listed if set(names[1]) <= set(listed) else map(str, range(len(listed)))
    position = {spelling: index for index, spelling in enumerate(spellings)}
    train, test = (np.array([position[name] for name in each], np.int64) for each in names)
    return Data(Split.of(stores[0], train), Split.of(stores[1], test), listed)


def _folder(root: Path, image_size: int | None) -> Data:
    found = {entry.name.lower(): entry for entry in _entries(root) if entry.is_dir()}
    train, test = ([found[name] for name in names if name in found] for names in (TRAIN_NAMES, TEST_NAMES))
    folders = [[entry for entry in _entries(split) if entry.is_dir()] for split in (train[0], test[0])]
    files = [{file: folder.name for folder in each for file in _files_under(folder)} for each in folders]
    sizes, mode = Counter[tuple[int, int]](), "L"
    for image in map(_decode, files[1]):
        sizes[image.size] += 1
        mode = "RGB" if np.ptp(np.asarray(image), axis=2).any() else mode
    width, height = sizes.most_common(1)[0][0]
    scale = min(1.0, _MAX_SIDE / max(width, height))
    size = image_size or max(1, round(width * scale)), image_size or max(1, round(height * scale))
    stores = [_Files(list(each), size, mode).kept_if_small() for each in files]
    classes = in_order(class_name(folder.name) for folder in folders[0])
    return _labelled(stores, [np.array(list(each.values())) for each in files], classes)


class _Files:
    def __init__(self, files: list[Path], size: tuple[int, int], mode: str) -> None:
        self._files, self._size, self._mode = files, size, mode

    def __call__(self, row: int) -> np.ndarray:
        image = _decode(self._files[row]).convert(self._mode).resize(self._size, Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))

    def kept_if_small(self) -> Store:
        count = len(self._files)
        return self if count * self(0).nbytes > _MAX_BYTES_IN_MEMORY else np.stack([self(row) for row in range(count)])


def _decode(path: Path) -> Image.Image:
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image, np.uint16 if (file.format, file.mode) == ("PPM", "I") else None)
            image = Image.fromarray(to_uint8(values, usual_white(values.dtype), str(path)))
        return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")


def _files_under(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files_under(entry)
        elif entry.suffix.lower() not in _SIDE_FILES:
            yield entry


def _entries(folder: Path) -> list[Path]:
    kept = (entry for entry in folder.iterdir() if entry.name[0] != "." and entry.name.lower() not in _CLUTTER)
    return sorted(kept, key=lambda entry: (class_name(entry.name), entry.name))
