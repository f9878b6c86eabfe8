"""Losses for an attack to maximise: (outputs, targets) to one value for each example, in float32 or better.

The outputs are logits or log-probabilities: a tensor, or a dict, tuple or object that holds one. An attack hands
these losses the logits even if the model returns probabilities.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpadv.attacks.outputs import predictions_in, widened
from dpadv.attacks.targets import IGNORED, Aligned, align, as_tensor


def cross_entropy(logits: Any, labels: Any) -> Tensor:
    """The cross-entropy [B] of a classifier.

    Args:
        logits: [B, K]; or [B] or [B, 1] for a binary classifier.
        labels: class numbers of any dtype, flat or as a column; or one-hot or soft rows.

    >>> cross_entropy(torch.zeros(2), [0, 1])
    tensor([0.6931, 0.6931])
    """
    logits, labels, numbered = paired(logits, labels)
    if logits.shape[1] == 1:
        return binary_cross_entropy(logits, labels)
    return total(F.cross_entropy(logits, labels, reduction="none") if numbered else -labels * _log_softmax(logits))


def binary_cross_entropy(logits: Any, labels: Any) -> Tensor:
    """The loss [B] of a multi-label classifier, summed over its outputs.

    Args:
        logits: one for each yes-or-no question.
        labels: of the same shape: 0 or 1, or a soft label between them.

    >>> binary_cross_entropy(torch.zeros(1, 2), [[1, 1]])
    tensor([1.3863])
    """
    logits, labels = one_each(logits, labels)
    return total(labels * F.softplus(-logits) + (1 - labels) * F.softplus(logits))


def squared_error(outputs: Any, targets: Any) -> Tensor:
    """The loss [B] of a regression, summed over its outputs.

    Args:
        outputs: the model's predictions.
        targets: one for each of them. [B] and [B, 1] count as the same shape.

    >>> squared_error(torch.zeros(2, 1), [1.0, 3.0])
    tensor([1., 9.])
    """
    outputs, targets = one_each(outputs, targets)
    return total((outputs - targets).square())


def margin(logits: Any, labels: Any) -> Tensor:
    """The best wrong logit less the true one [B], which is above 0 where the model is wrong.

    Takes the arguments of `cross_entropy`. A soft row stands for its likeliest class.

    >>> margin(torch.tensor([[2.0, 0.5, 1.0]]), [0])
    tensor([-1.])
    """
    logits, labels, numbered = paired(logits, labels)
    if logits.shape[1] == 1:
        return total(torch.where(labels > 0.5, -logits, logits))
    labels = labels[:, None] if numbered else labels.argmax(1, keepdim=True)
    return total(logits.scatter(1, labels, -math.inf).amax(1) - logits.gather(1, labels)[:, 0])


def kl_divergence(logits: Any, clean_logits: Any) -> Tensor:
    """TRADES's objective [B]: how far the predictions have moved from the clean ones.

    Args:
        logits: [B, K]; or [B] or [B, 1] for a binary classifier.
        clean_logits: the model's outputs on the clean inputs. Give them to the attack in place of labels.

    >>> kl_divergence(torch.ones(1, 3), torch.zeros(1, 3))
    tensor([0.])
    """
    logits, clean_logits = one_each(logits, targets_in(clean_logits))
    log_p, log_q = (_log_softmax(as_classes(each)) for each in (clean_logits, logits))
    return total(log_p.exp() * (log_p - log_q))


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """log(1 − p) − log p for each class number. The cross-entropy is its softplus."""
    true = labels.clamp(min=0)[:, None]
    against = logits.scatter(1, true, -math.inf).logsumexp(1) - logits.gather(1, true)[:, 0]
    return against.masked_fill(labels == IGNORED, torch.finfo(against.dtype).min)


def targets_in(y: Any) -> Tensor:
    """Labels in any form, or a model's outputs that are given in their place."""
    if isinstance(y, Tensor):
        return y
    rows = isinstance(y, list | tuple) and len({getattr(part, "shape", None) for part in y}) < 2
    return as_tensor(y) if rows or hasattr(y, "__array__") or isinstance(y, range) else predictions_in(y)


def paired(outputs: Any, y: Any) -> Aligned:
    """Outputs and targets on one device, in the shapes and dtypes that torch's losses take."""
    outputs, y = widened(predictions_in(outputs)), as_tensor(y)
    if outputs.shape[:1] != y.shape[:1]:
        raise ValueError(f"The outputs are {list(outputs.shape)} and the targets {list(y.shape)}: give one row each.")
    outputs, y, numbered = align(outputs, y)
    return Aligned(outputs, y.to(outputs.device, torch.int64 if numbered else outputs.dtype), numbered)


def as_classes(logits: Tensor) -> Tensor:
    """[B, K, ...] as it is, but one logit as the two of "no" and "yes"."""
    return F.pad(logits.movedim(1, -1), (1, 0)).movedim(-1, 1) if logits.shape[1] == 1 else logits


def total(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1) if values.dim() > 1 else values


def one_each(outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
    outputs, targets, numbered = paired(outputs, targets)
    if numbered:
        raise ValueError(f"This loss needs a target for each of the {outputs.shape[1]} outputs, not a class number.")
    return outputs, targets


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(1).clamp(min=torch.finfo(logits.dtype).min)  # a masked class would give 0 × inf
