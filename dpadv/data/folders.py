"""Image folders, decoded to one size."""

import math
import os
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from dpadv.data.checks import fingerprint, refuse_dark_training, refuse_shared_records
from dpadv.data.conversion import Conversion
from dpadv.data.labels import encode_labels, in_order, refuse_doubtful_names
from dpadv.data.layout import list_splits
from dpadv.data.limits import MAX_SIDE
from dpadv.data.pictures import as_stored, decode, opened
from dpadv.data.splits import Data
from dpadv.data.store import Split
from dpadv.data.survey import Look, look_at, survey
from dpadv.data.transparency import as_image

MAX_DEFAULT_SIDE = 224
MAX_BYTES_IN_MEMORY = 2 * 2**30  # a larger split is decoded on demand
_MAX_THREADS = 16
_FILES_A_TASK = 16  # handing a thread one small file costs more than decoding it

Size = tuple[int, int]  # W, H
Result = TypeVar("Result")


def load_folder(root: Path, image_size: int | None, pixel_max: float | None) -> Data:
    """The classes are the names of train/'s folders. Size, channels and scale come from the public test images."""
    if image_size is not None and not 1 <= image_size <= MAX_SIDE:
        raise ValueError(f"the image size must be between 1 and {MAX_SIDE}, not {image_size}")
    train, test = list_splits(root)
    refuse_doubtful_names(train.classes, train.folder, "rename the folder")
    if untrained := in_order(set(test.files.values()) - set(train.classes)):
        raise ValueError(
            f"{test.folder} has the class {untrained[0]!r}, but {train.folder} has no folder of that name: "
            "spell both the same, or remove it from the test set"
        )
    labels = np.array([*train.files.values()]), np.array([*test.files.values()])
    y_train, y_test, classes = encode_labels(*labels, train.classes, (train.folder, test.folder))
    train_files, test_files = tuple(train.files), tuple(test.files)
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):  # our limit is lower
        sizes, looks = zip(*_in_threads(lambda row: _look(test_files[row]), len(test_files)), strict=True)
        size = (image_size, image_size) if image_size else _usual_size(sizes)
        conversion = survey(looks, test.folder, pixel_max)
        train_split, train_prints = _decode_all(_FileReader(train_files, size, conversion), y_train)
        test_split, test_prints = _decode_all(_FileReader(test_files, size, conversion), y_test)
    if pixel_max is None:
        refuse_dark_training(train_split, test_split, train.folder)
    refuse_shared_records((train_prints, test_prints), test_split, train_files.__getitem__, test_files.__getitem__)
    return Data(train_split, test_split, classes, compared=(train_split, test_split))


@dataclass(frozen=True)
class _FileReader:
    files: tuple[str, ...]
    size: Size
    conversion: Conversion

    def __call__(self, row: int) -> np.ndarray:
        path, mode = self.files[row], "RGB" if self.conversion.coloured else "L"
        with opened(path) as file:
            picture = decode(file, low_bytes=self.conversion.needs_low_bytes)
            if not (isinstance(picture, Image.Image) and self.conversion.keeps_bytes):
                picture = as_image(self.conversion(as_stored(picture), path)[0])
            picture = picture if picture.mode == mode else picture.convert(mode)
            return np.atleast_3d(np.asarray(picture.resize(self.size, Image.Resampling.BILINEAR)))


def _look(path: str) -> tuple[Size, Look]:
    with opened(path) as file:
        stored = as_stored(decode(file))
        return (stored.values.shape[2], stored.values.shape[1]), look_at(stored, path, trust_channels=False)


def _decode_all(reader: _FileReader, labels: np.ndarray) -> tuple[Split, np.ndarray]:
    """Decode every file once, so that a broken one is found before training. Keep the pixels if they fit."""
    shape = (len(labels), *reader(0).shape)
    pixels = np.empty(shape, np.uint8) if math.prod(shape) <= MAX_BYTES_IN_MEMORY else None

    def read(row: int) -> int:
        image = reader(row)
        if pixels is not None:
            pixels[row] = image
        return fingerprint(image)

    prints = np.fromiter(_in_threads(read, len(labels)), np.int64)
    return Split.of(reader if pixels is None else pixels, labels), prints


def _in_threads(work: Callable[[int], Result], count: int) -> Iterator[Result]:
    """`work` of each row in order. Pillow decodes without the GIL. An error cancels the tasks not yet begun."""
    threads = min(_MAX_THREADS, os.cpu_count() or 1)
    step = max(1, min(_FILES_A_TASK, count // (4 * threads)))
    tasks = (range(start, min(start + step, count)) for start in range(0, count, step))
    with ThreadPoolExecutor(threads) as pool:
        for results in pool.map(lambda rows: [work(row) for row in rows], tasks):
            yield from results


def _usual_size(sizes: Sequence[Size]) -> Size:
    """The commonest size, or the median where no size leads or a few odd pictures do."""
    median = statistics.median_low(size[0] for size in sizes), statistics.median_low(size[1] for size in sizes)
    (commonest, count), *others = Counter(sizes).most_common(2)
    typical = all(middle / 2 <= side <= 2 * middle for side, middle in zip(commonest, median, strict=True))
    width, height = commonest if typical and not (others and others[0][1] == count) else median
    scale = min(1.0, MAX_DEFAULT_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))
