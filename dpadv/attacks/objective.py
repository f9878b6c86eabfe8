"""What an attack climbs, and its gradient at the inputs.

A step uses only the direction of each example's gradient. So a loss may be replaced by anything that rises with it,
and a row may be scaled at will. Both are used to keep gradients from rounding to zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from dpadv.attacks import losses
from dpadv.attacks.outputs import Outputs, undo_softmax, widened
from dpadv.attacks.targets import Task, align, check_rows_agree, row_tasks, task_of
from dpadv.attacks.users_loss import UsersLoss

Loss = Callable[[Tensor, Tensor], Tensor]

_TASKS: list[tuple[Loss, Task]] = [
    (losses.cross_entropy, "classes"),
    (losses.margin, "classes"),
    (losses.binary_cross_entropy, "binary"),
    (losses.squared_error, "regression"),
]
# Lifts a float16 gradient of 1e-8, which would round to 0, into the normal range, and leaves room to grow 8 times.
_HALF_SCALE = 2.0**13
_SAME_LOGITS = 1e-6  # of their size: what two float32 runs on one input differ by
_SOFTPLUS_IS_EXP = -20.0  # below this, to float32's precision


def task_asked_by(loss: Loss | None) -> Task | None:
    return next((task for known, task in _TASKS if loss is known), None)


def is_users(loss: Loss | None) -> bool:
    return not (loss is None or loss is losses.kl_divergence or task_asked_by(loss))


class Objective:
    """Rises with `loss`, or by default with the loss that suits each example's target."""

    def __init__(self, loss: Loss | None) -> None:
        self._loss = loss
        self._users = UsersLoss(loss) if loss is not None and is_users(loss) else None

    def check(self, outputs: Outputs, y: Tensor) -> None:
        """Refuse targets that do not suit the model or the loss. Unlike the rest, this reads values."""
        if self._loss is None:
            check_rows_agree(outputs, y)
        elif asked := task_asked_by(self._loss):
            task_of(outputs, y, asked)

    def gradient(self, outputs: Outputs, y: Tensor, x: Tensor) -> Tensor:
        """For each example, a positive multiple of the loss's gradient at `x`, from which `outputs` were computed."""
        source = self._source(outputs)
        if not source.requires_grad:
            raise ValueError(
                "The model's outputs have no gradient, so there is nothing for an attack to follow. "
                "Take torch.no_grad(), detach() and NumPy out of its forward pass."
            )
        slope = self._slope(source.detach(), outputs, y).to(source.dtype)
        (grad,) = torch.autograd.grad(source, x, slope, retain_graph=outputs.half)
        if not outputs.half:
            return grad
        # No one scale suits every model, and one fitted to the batch would let examples change each other.
        (lifted,) = torch.autograd.grad(source, x, slope * _HALF_SCALE)
        return torch.where(_per_row(_peaks(lifted).isfinite(), x), lifted, grad)

    def values(self, outputs: Outputs, y: Tensor) -> Tensor:
        """[B], for ranking the attempts at an example."""
        return self._values(self._widened(self._source(outputs)), outputs, y)

    def fooled(self, outputs: Outputs, y: Tensor) -> Tensor | None:
        """Where the model is wrong, if the aim is that and the values do not already put those attempts first."""
        if self._loss is not None and task_asked_by(self._loss) != "classes":
            return None
        logits, labels, numbered = align(outputs.logits, y)
        if logits.dim() > 2 or logits.shape[1] == 1:
            return None
        if numbered:
            return logits.argmax(1) != labels
        classes, _ = row_tasks(labels, sigmoid=False)
        return classes & (logits.argmax(1) != widened(labels).argmax(1))

    def _source(self, outputs: Outputs) -> Tensor:
        return outputs.raw if self._users is not None or self._loss is losses.squared_error else outputs.logits

    def _widened(self, scores: Tensor) -> Tensor:
        return scores.double() if self._users is not None or self._loss is losses.kl_divergence else widened(scores)

    def _slope(self, scores: Tensor, outputs: Outputs, y: Tensor) -> Tensor:
        """The gradient at the model's outputs, with a largest entry of 1 in each row."""
        scores = self._widened(scores)
        if self._loss in (None, losses.cross_entropy) and y.dim() == 1 and scores.dim() == 2 and scores.shape[1] > 1:
            # The usual case, in three ops: softmax less one-hot, divided by the probability of being wrong.
            labels = y.long()[:, None]
            return scores.scatter(1, labels, -math.inf).softmax(1).scatter_(1, labels, -1.0)
        (slope,) = torch.autograd.grad(self._values(scores.requires_grad_(), outputs, y).sum(), scores)
        return slope / _per_row(_peaks(slope).clamp(min=torch.finfo(slope.dtype).tiny), slope)

    def _values(self, scores: Tensor, outputs: Outputs, y: Tensor) -> Tensor:
        with torch.autocast(scores.device.type, enabled=False):
            if self._users is not None:
                return self._users(scores, y, torch.promote_types(outputs.raw.dtype, torch.float32))
            return self._own_values(scores, y, outputs.ending == "sigmoid")

    def _own_values(self, scores: Tensor, y: Tensor, sigmoid: bool) -> Tensor:
        if self._loss is losses.kl_divergence:
            return _divergence(scores, _clean_logits(y, sigmoid))
        if self._loss is losses.margin:
            return losses.margin(scores, y)
        if self._loss is losses.squared_error:
            return _squared_error(scores, y)
        if self._loss is losses.binary_cross_entropy:
            return _binary(scores, y)
        logits, targets, numbered = align(scores, y)
        if numbered:
            return _log_cross_entropy(logits, targets.long())
        if self._loss is losses.cross_entropy:
            return _binary(logits, targets) if logits.shape[1] == 1 else _soft(logits, targets)
        classes, binary = row_tasks(targets, sigmoid)
        values = torch.where(binary, _binary(logits, targets), _squared_error(logits, targets))
        return values if logits.shape[1] == 1 else torch.where(classes, _soft(logits, targets), values)


def _log_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return _log_total(losses.log_odds_against(logits, labels))


def _soft(logits: Tensor, targets: Tensor) -> Tensor:
    targets = widened(targets)
    hard = losses.total((targets != 0) & (targets != 1)) == 0
    hard &= losses.total(targets.sum(1) != 1) == 0
    return torch.where(hard, _log_cross_entropy(logits, targets.argmax(1)), losses.cross_entropy(logits, targets))


def _binary(logits: Tensor, y: Tensor) -> Tensor:
    soft = losses.binary_cross_entropy(logits, y)
    logits, targets, _ = losses.paired(logits, y)
    hard = losses.total((targets != 0) & (targets != 1)) == 0
    return torch.where(hard, _log_total((1 - 2 * targets) * logits), soft)


def _squared_error(outputs: Tensor, y: Tensor) -> Tensor:
    errors = losses.squared_error(outputs, y)
    return torch.where(
        errors == 0, losses.total(outputs - outputs.detach()), errors
    )  # from a perfect fit, any way is up


def _divergence(logits: Tensor, clean: Tensor) -> Tensor:
    logits, clean = (losses.as_classes(each) for each in losses.one_each(logits, clean))
    top = clean.argmax(1, keepdim=True)
    # Measured from the clean class, whose own share of the gradient, 1 − 1, would round away.
    values = losses.kl_divergence((logits - logits.gather(1, top)).scatter(1, top, 0.0), clean)
    # At the clean input there is no slope to follow, so leave it away from the clean class.
    unmoved = _peaks(logits - clean) <= _SAME_LOGITS * (1 + _peaks(clean))
    away = _log_cross_entropy(logits, top[:, 0])
    return torch.where(unmoved, away - away.detach(), values)


def _log_total(against: Tensor) -> Tensor:
    """The logarithm of the summed cross-entropy, from the log-odds against each label. It never levels off."""
    logs = F.softplus(against.clamp(min=_SOFTPLUS_IS_EXP)).log()
    return torch.where(against < _SOFTPLUS_IS_EXP, against, logs).reshape(len(against), -1).logsumexp(1)


def _clean_logits(clean: Tensor, sigmoid: bool) -> Tensor:
    if sigmoid:
        return widened(clean).logit(eps=torch.finfo(torch.float32).eps)
    return undo_softmax(clean) if clean.dim() == 2 and clean.is_floating_point() else clean


def _peaks(values: Tensor) -> Tensor:
    return values.abs().reshape(len(values), -1).amax(1)


def _per_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))
