"""Labels as people save them, turned into positions in a public list of classes."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np


def class_name(label: object) -> str:
    """One spelling for a label, whether it came as 3, 3.0, "3" or b"3", or with decomposed accents."""
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    if isinstance(label, bool | float) and float(label).is_integer():
        label = int(label)
    return unicodedata.normalize("NFC", str(label)).strip()


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Distinct names, whole numbers first and by value, so that "10" follows "9" as 10 follows 9."""
    return tuple(sorted(set(names), key=lambda n: (0, int(n), n) if n.removeprefix("-").isdecimal() else (1, 0, n)))


def encode_labels(
    train: np.ndarray, test: np.ndarray, classes: Sequence[object] | None, names: tuple[str, str]
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Both splits' labels as positions in the list of classes, and that list.

    The list is released with the model, so it is never read off the private training labels: it is
    `classes` if given (labels are then its names or positions), and otherwise the test set's labels.
    """
    (train_found, train_rows), (test_found, test_rows) = _distinct(train, names[0]), _distinct(test, names[1])
    listed = in_order(test_found) if classes is None else tuple(map(class_name, classes))
    if len(set(listed)) != len(listed):
        raise ValueError(f"the classes given for {names[1]} repeat a name: list each class once")
    spellings = listed if set(test_found) <= set(listed) else map(str, range(len(listed)))
    position = {spelling: index for index, spelling in enumerate(spellings)}

    for found, name in ((test_found, names[1]), (train_found, names[0])):
        if unlisted := in_order(set(found) - set(position)):
            remedy = "add it to `classes`" if classes is not None else "add a test image of it, or give `classes`"
            raise ValueError(
                f"{name} has the label {unlisted[0]!r}, which is not a listed class. The list is public, "
                f"so it comes from the test labels or from `classes`: {remedy}"
            )
    if untrained := in_order(set(test_found) - set(train_found)):
        raise ValueError(
            f"{names[1]} has the class {listed[position[untrained[0]]]!r}, which no training image has, "
            "so it cannot be learnt: add training images of it, or remove it from the test set"
        )
    if len(listed) < 2:
        raise ValueError(f"{names[1]} has the one class {listed[0]!r}: a classifier needs at least two")
    train_positions = np.array([position[label] for label in train_found], np.int64)
    test_positions = np.array([position[label] for label in test_found], np.int64)
    return train_positions[train_rows], test_positions[test_rows], listed


def _distinct(labels: np.ndarray, name: str) -> tuple[list[str], np.ndarray]:
    """The names of the distinct labels, and which of them each record has."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise ValueError(f"{name} has shape {labels.shape} and is not one-hot: give one class for each image")
    if labels.dtype.kind == "O":
        labels = np.array([class_name(label) for label in labels])
    if labels.dtype.kind == "f" and not (whole := np.isfinite(labels) & (labels == np.rint(labels))).all():
        row = int(whole.argmin())
        raise ValueError(f"{name} has {labels[row]} in row {row}, which is not a class: use whole numbers or names")
    values, rows = np.unique(labels, return_inverse=True)
    found = [class_name(value) for value in values.tolist()]
    if "" in found:
        raise ValueError(f"{name} has a blank label in row {int((rows == found.index('')).argmax())}: name its class")
    return found, rows
