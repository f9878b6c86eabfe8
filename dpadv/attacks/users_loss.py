"""A user's loss, run on each example alone so that it cannot let one change another's attack."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dpadv.attacks import losses
from dpadv.attacks.functions import as_module
from dpadv.attacks.targets import IGNORED
from dpadv.gradients import map_examples

_PLAIN_OPTIONS = {"reduction": "none", "ignore_index": IGNORED, "label_smoothing": 0.0}


class UsersLoss:
    """Takes outputs in float64, so that their gradient may be tiny. The loss itself sees them as `dtype`."""

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._loss = as_module(loss)

    def __call__(self, outputs: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
        if y.is_floating_point():
            y = y.to(dtype)
        elif outputs.dim() == 2 and outputs.shape[1] > 1 and y.numel() == len(y):
            y = y.flatten().long()
        elif y.dtype != torch.bool:
            y = y.long()

        def one(wide: Tensor, target: Tensor) -> Tensor:
            with _Unsaturated(given := wide.to(dtype), wide):
                return self._loss(given, target)

        (values,), _ = map_examples(self._loss, one, [outputs.unsqueeze(1), y.unsqueeze(1)], None)
        if values.shape[1:2] != (1,):
            raise ValueError(
                "The attack's loss runs on each example alone, and must give one row for it: use reduction='none'. "
                "If it needs a tensor with a row for each example, such as clean logits, pass that as the targets."
            )
        return losses.total(values)


class _Unsaturated(TorchFunctionMode):
    """Computes torch's cross-entropies in a way that keeps their gradient where the true label's probability is 1."""

    def __init__(self, given: Tensor, wide: Tensor) -> None:
        super().__init__()
        self._given, self._wide = given, wide

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.binary_cross_entropy_with_logits) and _is_plain(kwargs):
            logits, y = self._wide if args[0] is self._given else args[0], args[1]
            if func is F.binary_cross_entropy_with_logits and y.shape == logits.shape:
                return y * F.softplus(-logits) + (1 - y) * F.softplus(logits)
            if func is F.cross_entropy and logits.dim() == 2 and y.shape == (1,) and y.dtype == torch.int64:
                return F.softplus(losses.log_odds_against(logits, y))
        return func(*args, **kwargs)


def _is_plain(options: dict[str, Any]) -> bool:
    return all(
        value == _PLAIN_OPTIONS[name] if name in _PLAIN_OPTIONS else value is None for name, value in options.items()
    )
