"""Checks of a user's training split against the test split. They can refuse the data, and change none of it."""

from collections.abc import Callable, Sequence

import numpy as np

from dpadv.data.conversion import DARK, GIVE_PIXEL_MAX
from dpadv.data.store import Split

_ROWS_AT_ONCE = 64
_PLAIN_VALUES = 8  # a picture with no more distinct values than this, such as a blank one, can recur by chance


class SharedRecordsError(ValueError):
    """The test set holds training records."""


def fingerprint(pixels: np.ndarray) -> int:
    """64 bits that tell pictures apart within this process."""
    return hash(pixels.tobytes())


def fingerprints(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For two arrays of pictures. Most differ already in their middle row, and the rest of those is not read."""
    prints = np.array([fingerprint(row) for split in (train, test) for row in split[:, split.shape[1] // 2]])
    _, group, sizes = np.unique(prints, return_inverse=True, return_counts=True)
    for row in np.flatnonzero(sizes[group] > 1).tolist():
        prints[row] = fingerprint(train[row] if row < len(train) else test[row - len(train)])
    return prints[: len(train)], prints[len(train) :]


def refuse_overlap(train: Split, test: Split) -> None:
    """`refuse_shared_records` for splits that no loader has compared."""
    names = "training record {}".format, "test record {}".format
    if train.store is test.store:  # a random transform would hide a copy from its pixels
        refuse_shared_records((train.rows.numpy(), test.rows.numpy()), test, *names)
    refuse_shared_records((_prints(train), _prints(test)), test, *names)


def refuse_shared_records(
    prints: Sequence[np.ndarray], test: Split, train_name: Callable[[int], str], test_name: Callable[[int], str]
) -> None:
    """Refuse a test split that has more pictures in common with the training split than chance explains.

    `prints` holds the fingerprints of the training and of the test records, and the names describe a row.
    """
    (trained, train_rows, copies), (tested, test_rows) = (
        np.unique(prints[0], return_index=True, return_counts=True),
        np.unique(prints[1], return_index=True),
    )
    _, in_train, in_test = np.intersect1d(trained, tested, assume_unique=True, return_indices=True)
    fewer = min(len(trained), len(tested))
    allowed = max(fewer // 100, min(3, fewer // 10), int(fewer > 1))
    # A new picture matches a training one about as often as a training picture matches another.
    plain_by_chance = 2 * len(test) * copies[copies > 1].sum() / copies.sum()
    for test_row, train_row in sorted(zip(test_rows[in_test].tolist(), train_rows[in_train].tolist(), strict=True)):
        if plain_by_chance >= 1 and len(np.unique(test.pixels([test_row]).cpu())) <= _PLAIN_VALUES:
            plain_by_chance -= 1
        elif (allowed := allowed - 1) < 0:
            raise SharedRecordsError(
                f"the test set holds training records: {len(in_test):,} of its {len(tested):,} distinct images are "
                f"also in the training set ({test_name(test_row)} is {train_name(train_row)}). Test figures are "
                "released without noise, so they would leak those records: remove them from one of the two"
            )


def refuse_dark_training(train: Split, test: Split, name: str) -> None:
    """Refuse training images that the test images' scale leaves all but black."""
    if not _any_above(train, DARK) and _any_above(test, 127):
        raise ValueError(
            f"{name} would be read as black, or nearly, on the test images' scale: "
            f"save both on one scale, or if they are, {GIVE_PIXEL_MAX}"
        )


def _prints(split: Split) -> np.ndarray:
    parts = (split.pixels(slice(start, start + _ROWS_AT_ONCE)) for start in range(0, len(split), _ROWS_AT_ONCE))
    return np.array([fingerprint(picture) for part in parts for picture in part.numpy(force=True)])


def _any_above(split: Split, level: int) -> bool:
    return any(split.pixels([row]).max() > level for row in range(len(split)))
