"""Labels as people save them, turned into positions in a public list of classes."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dpadv.data.limits import check_class_count

_MISSING_AS_TEXT = ("nan", "NaN", "<NA>")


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


def refuse_doubtful_names(names: Sequence[str], owner: str, remedy: str) -> None:
    """Refuse two spellings of what may be one class, and a label that may mean "no label"."""
    spellings: dict[str, str] = {}
    for name in names:
        if (twin := spellings.setdefault(_loosely(name), name)) != name:
            raise ValueError(
                f"{owner} has the classes {twin!r} and {name!r}, which may be one class spelt in two ways: "
                f"merge them, or if they differ, {remedy}"
            )
    if missing := [name for name in names if name in _MISSING_AS_TEXT]:
        raise ValueError(
            f"{owner} has the label {missing[0]!r}, which is what a missing label becomes as text: "
            f"remove those records, or if it is a class, {remedy}"
        )
    numbers = sorted(int(name) for name in spellings if re.fullmatch(r"-?\d+", name))
    if numbers and numbers[0] < 0 and not (len(numbers) == len(names) and _is_signed_scale(numbers)):
        raise ValueError(
            f"{owner} has the label {numbers[0]}, which often marks a record without a label: "
            f"remove those records, or if it is a class, {remedy}"
        )


def encode_labels(
    train: np.ndarray, test: np.ndarray, classes: Sequence[object] | None, names: tuple[str, str]
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Both splits' labels as positions in the list of classes, and that list.

    The list is released with the model, so it is never read off the private training labels: it is
    `classes` if given (labels are then its names or positions), and otherwise the test set's labels.
    """
    trained, tested = _distinct(train, names[0]), _distinct(test, names[1])
    if classes is None:
        listed = in_order(tested.found)
        refuse_doubtful_names(tested.found, names[1], "list the classes as `classes`")
    else:
        check_class_count(len(classes), "`classes`")
        classes = classes.tolist() if hasattr(classes, "tolist") else classes
        listed = tuple(map(class_name, classes))
    if len(set(listed)) != len(listed):
        raise ValueError(f"the classes given for {names[1]} repeat a name: list each class once")

    test_positions = _positions(tested, tested, listed, classes)
    train_positions = _positions(trained, tested, listed, classes)
    if untrained := sorted(set(test_positions) - set(train_positions)):
        raise ValueError(
            f"{names[1]} has the class {listed[untrained[0]]!r}, which no training image has, "
            "so it cannot be learnt: add training images of it, or remove it from the test set"
        )
    if len(listed) < 2:
        raise ValueError(f"{names[1]} has the one class {listed[0]!r}: a classifier needs at least two")
    return np.array(train_positions, np.int64)[trained.rows], np.array(test_positions, np.int64)[tested.rows], listed


class _Labels(NamedTuple):
    name: str
    found: list[str]  # the distinct labels
    rows: np.ndarray  # which of them each record has
    numeric: bool
    columns: int | None  # of one-hot rows


def _positions(labels: _Labels, test: _Labels, listed: tuple[str, ...], classes: Sequence[object] | None) -> list[int]:
    numbers = tuple(map(str, range(len(listed))))
    if classes is None:
        spellings = listed
        if labels.columns and test.columns and labels.columns != test.columns:
            raise ValueError(
                f"{labels.name} has {labels.columns} one-hot columns but {test.name} has {test.columns}, "
                "so a column means another class in each: encode both with one list of classes"
            )
    elif labels.columns:
        spellings = numbers
        if labels.columns != len(listed):
            raise ValueError(
                f"{labels.name} has {labels.columns} one-hot columns but `classes` has {len(listed)} names: "
                "give one name for each column"
            )
    else:
        spellings = listed if _are_names(labels, test, listed, classes) else numbers
    position = {spelling: index for index, spelling in enumerate(spellings)}
    if unlisted := in_order(set(labels.found) - set(position)):
        remedy = "add it to `classes`" if classes is not None else "add a test image of it, or give `classes`"
        raise ValueError(
            f"{labels.name} has the label {unlisted[0]!r}, which is not a listed class. The list is public, "
            f"so it comes from the test labels or from `classes`: {remedy}, or remove the records that have it"
        )
    return [position[label] for label in labels.found]


def _are_names(labels: _Labels, test: _Labels, listed: tuple[str, ...], classes: Sequence[object]) -> bool:
    """Whether labels are names in `classes` rather than positions. Only the public test labels' values decide."""
    numbers = [str(position) for position in range(len(listed))]
    positions = set(numbers)
    if test.columns:  # one-hot rows say nothing about the other split's labels, so any value may occur
        as_names, as_positions = not labels.numeric or any(map(str.isdecimal, listed)), labels.numeric
    else:
        as_names, as_positions = set(test.found) <= set(listed), set(test.found) <= positions
    if not (as_names and as_positions):
        return not as_positions
    moved = [name for name, number in zip(listed, numbers, strict=True) if name != number and name in positions]
    if moved and labels.numeric and isinstance(classes[0], str | bytes):
        raise ValueError(
            f"{labels.name} holds numbers and `classes` holds numbers as text, so the label {moved[0]} could be the "
            f"class {moved[0]!r} or the one at that position, {listed[int(moved[0])]!r}: give the labels as text, "
            "`labels.astype(str)` if they are names and `np.array(classes)[labels]` if they are positions"
        )
    return not test.columns or bool(moved)


def _distinct(labels: np.ndarray, name: str) -> _Labels:
    columns = None
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and ((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all():
        labels, columns = labels.argmax(1), labels.shape[1]
    if labels.ndim != 1:
        raise ValueError(f"{name} has shape {labels.shape} and is not one-hot: give one class for each image")
    numeric = labels.dtype.kind in "buif"
    if labels.dtype.kind == "O":
        numeric = not any(isinstance(label, str | bytes) for label in labels)
        labels = np.array([_name_or_blank(label) for label in labels])
    if labels.dtype.kind == "f" and not (whole := np.isfinite(labels) & (labels == np.rint(labels))).all():
        row = int(whole.argmin())
        raise ValueError(f"{name} has {labels[row]} in row {row}, which is not a class: use whole numbers or names")
    values, rows = np.unique(labels, return_inverse=True)
    check_class_count(len(values), name)
    found = [class_name(value) for value in values.tolist()]
    if "" in found:
        raise ValueError(f"{name} has a blank label in row {int((rows == found.index('')).argmax())}: name its class")
    return _Labels(name, found, rows, numeric, columns)


def _is_signed_scale(numbers: list[int]) -> bool:
    """Whether sorted classes are −1 and 1, or a scale such as −2 to 2, which goes on below −1 in even steps."""
    return numbers == [-1, 1] or (len(set(np.diff(numbers))) == 1 and numbers[1] < 0)


def _name_or_blank(label: object) -> str:
    return "" if label is None or (isinstance(label, float) and np.isnan(label)) else class_name(label)


def _loosely(name: str) -> str:
    """A name without its case, its choice of separators and a number's padding. "A" and "a" stay two letters."""
    if number := re.fullmatch(r"([-+]?\d+)(\.0*)?", name):
        return str(int(number[1]))
    return name if len(name) == 1 else re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", name.casefold())
