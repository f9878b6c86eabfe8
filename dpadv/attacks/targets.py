"""From a user's labels to the task that they pose. The attacks, the losses and the auditor all read labels here."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpadv.attacks.outputs import Outputs, sums_to_one, widened

# One class of several; a yes or no for each output, of which there may be just one; or a number for each output.
Task = Literal["classes", "binary", "regression"]
IGNORED = -100  # torch's label for a position in a mask or a sequence that does not count
_FAR_OUT = (1.0, 30.0, 1000.0)  # sizes of made-up inputs, enough to take any logit out of [0, 1]
_ASK = (
    "Say which with loss=: cross_entropy for soft class labels, binary_cross_entropy for a yes or no on each output, "
    "or squared_error for regression. All are in dpadv.attacks."
)


class Aligned(NamedTuple):
    logits: Tensor  # [B, K, ...]
    targets: Tensor  # [B, ...] if `numbered`, and otherwise of the logits' shape
    numbered: bool  # whether the targets are class numbers


def as_tensor(values: Any, name: str = "labels") -> Tensor:
    """From a tensor, an array, a pandas object, or a list of numbers, rows or tensors."""
    if isinstance(values, Tensor):
        return values
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return torch.stack(list(values))
    array = np.asarray(values)
    if array.dtype == object:
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise ValueError(f"The {name} hold {array.dtype.name}, so they are not class numbers or values. Give numbers.")
    if array.dtype.kind == "u" and array.dtype.itemsize > 1:  # torch has few ops for these
        array = array.astype(np.int64)
    if not (array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array if min(array.strides, default=0) >= 0 else array.copy())


def align(logits: Tensor, y: Tensor) -> Aligned:
    """Match targets to logits by their shapes alone, leaving the batch dimension aside."""
    logits = logits[:, None] if logits.dim() == 1 else logits
    shape, given = logits.shape[1:], _squeezed(y.shape[1:])
    if not _squeezed(shape) and given == [2]:  # one logit, and a row (no, yes)
        y, given = torch.where(sums_to_one(y.flatten(1)), y.flatten(1)[:, 1], math.nan), []
    if given == _squeezed(shape):
        return Aligned(logits, y.reshape(len(y), *shape), False)
    if not given and len(_squeezed(shape)) == 1:
        return Aligned(logits.flatten(1), y.flatten(), True)
    for moved in (logits, logits.movedim(-1, 1)):  # a mask has its classes first, a sequence last
        if given == _squeezed(moved.shape[2:]):
            return Aligned(moved, y.reshape(len(y), *moved.shape[2:]), True)
    raise ValueError(
        f"An example has outputs of shape {list(shape)} and a label of shape {list(y.shape[1:])}. "
        "Give one class number for each example, or one target for each output."
    )


def row_tasks(targets: Tensor, sigmoid: bool) -> tuple[Tensor, Tensor]:
    """For targets of the logits' shape: which rows, each judged alone, pose the task "classes", and which "binary"."""
    if sigmoid:
        binary = _each((targets >= 0) & (targets <= 1))
        return torch.zeros_like(binary), binary
    classes = _each(sums_to_one(targets)) & (targets.shape[1] > 1)
    return classes, _each((targets == 0) | (targets == 1)) & ~classes


def task_of(outputs: Outputs, y: Tensor, asked: Task | None = None) -> Task:
    """The task that all of `y` poses, or the one that was `asked` for if `y` suits it. This reads values."""
    logits, targets, numbered = align(outputs.logits, y)
    if not targets.isfinite().all():
        raise ValueError(
            "Some labels are NaN or infinite, or are not one-hot rows that suit the model. Drop or mend them."
        )
    if numbered:
        _check_class_numbers(targets, logits.shape[1])
        return "classes"
    in_unit, whole = bool(((targets >= 0) & (targets <= 1)).all()), bool((widened(targets) % 1 == 0).all())
    if asked == "regression":
        return asked
    if in_unit:
        if logits.shape[1] > 1 and (asked == "classes" or (not asked and sums_to_one(targets).all())):
            return "classes"
        if whole or asked or outputs.ending == "sigmoid":
            return "binary"
        raise ValueError(f"The targets lie between 0 and 1, so they could be soft labels or values to predict. {_ASK}")
    label_like = not targets.is_floating_point() or (whole and targets.min() >= -1 and targets.max() <= 2)
    if asked or label_like or outputs.ending in ("softmax", "sigmoid"):
        raise ValueError(
            f"The targets run from {targets.min():g} to {targets.max():g}, with one for each of the model's outputs. "
            "If they are labels, make them 0 or 1. For regression, pass loss=dpadv.attacks.squared_error."
        )
    return "regression"


def check_rows_agree(outputs: Outputs, y: Tensor) -> None:
    """An attack judges each row alone, so refuse a batch in which that would mistake some rows' task."""
    task_of(outputs, y)
    _, targets, numbered = align(outputs.logits, y)
    if not numbered and any(rows.any() != rows.all() for rows in row_tasks(targets, outputs.ending == "sigmoid")):
        raise ValueError(
            "Some rows of the targets look like class labels and others do not, and no example's attack may depend "
            f"on another's target, so the task is unclear. {_ASK}"
        )


@dataclass(frozen=True)
class Reading:
    """How to hold one model's outputs against the labels of one data set, for evaluation."""

    task: Task
    shape: torch.Size  # of an example's outputs
    probabilities: bool = False  # each output is one, though no sigmoid was seen to make it

    @classmethod
    def of(cls, predict: Callable[[Tensor], Outputs], x: Tensor, y: Tensor, asked: Task | None = None) -> Reading:
        """From all the labels `y`, and a few inputs `x`."""
        outputs = predict(x)
        task = task_of(outputs, y, asked)
        unseen = task == "binary" and outputs.ending == "unknown" and _stays_in_unit(predict, x, outputs)
        return cls(task, outputs.raw.shape[1:], unseen)

    def logits(self, outputs: Outputs) -> Tensor:
        if self.task == "regression":
            return outputs.raw
        if self.task == "classes" or outputs.ending != "unknown":
            return outputs.logits
        if not self.probabilities:
            return outputs.raw
        yes = widened(outputs.raw)
        return yes.clamp(min=torch.finfo(yes.dtype).tiny).log() - (1 - yes).clamp(min=torch.finfo(yes.dtype).tiny).log()

    def labels(self, y: Tensor) -> Tensor:
        """Class numbers, where each example has one class. Otherwise one target for each output."""
        _, targets, numbered = self.aligned(y)
        if numbered or self.task == "classes":
            return (targets if numbered else widened(targets).argmax(1)).long()
        return targets.flatten().long() if self.has_one_logit and self.is_hard(y) else widened(targets)

    def aligned(self, y: Tensor) -> Aligned:
        return align(torch.empty(0, *self.shape), y)

    @property
    def has_one_logit(self) -> bool:
        return self.task == "binary" and self.shape.numel() == 1

    def is_hard(self, y: Tensor) -> bool:
        """Whether an answer to `y` is either right or wrong."""
        targets = self.aligned(y).targets
        return self.task == "classes" or (self.task == "binary" and bool(((targets == 0) | (targets == 1)).all()))

    def require_hard(self, y: Tensor) -> None:
        if not self.is_hard(y):
            raise ValueError(
                "The targets are not class numbers or labels of 0 and 1, so no answer is right or wrong and there is "
                "no accuracy. Round soft labels. For regression, measure the error on attack(model, x, y)."
            )


def is_right(logits: Tensor, labels: Tensor) -> Tensor:
    """[B]: whether all of an example's labels are predicted. Takes what a `Reading` gives."""
    logits, labels, numbered = align(logits, labels)
    right = (logits.argmax(1) == labels) | (labels == IGNORED) if numbered else (logits > 0) == labels.bool()
    return _each(right) & _each(~logits.isnan())


def _check_class_numbers(labels: Tensor, classes: int) -> None:
    labels = widened(labels)
    valid = (labels % 1 == 0) & (labels >= 0)
    if not (valid | (labels == IGNORED) if labels.dim() > 1 else valid).all():
        raise ValueError(
            f"The model has {classes} outputs, but the labels are not class numbers. "
            "Give one whole number, 0 or more, for each example."
        )
    if labels.max() >= classes:
        raise ValueError(
            f"A record has the label {int(labels.max())}, but the model has {classes} outputs. "
            "Number the classes from 0, as in training."
        )


def _stays_in_unit(predict: Callable[[Tensor], Outputs], x: Tensor, outputs: Outputs) -> bool:
    """Logits can lie in [0, 1] on a few inputs by chance. Only probabilities do so on far-out ones too."""

    def inside(values: Tensor) -> bool:
        return not ((values < 0) | (values > 1)).any()

    if not inside(outputs.raw) or not x.is_floating_point():
        return inside(outputs.raw)
    noise = torch.randn(4, *x.shape[1:], generator=torch.Generator().manual_seed(0)).to(x)
    return all(inside(predict(size * torch.cat([noise, -noise])).raw) for size in _FAR_OUT)


def _each(flags: Tensor) -> Tensor:
    return flags.flatten(1).all(1) if flags.dim() > 1 else flags


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]
