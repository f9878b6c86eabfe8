"""torch's mean cross-entropy, with a normaliser that belongs to each example.

torch divides by the class weights of all the batch's targets that are not ignored. For a batch that couples the
examples, and for one example it cancels the weight. Here each example is divided by its own count of targets.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from dpadv.gradients.forms import widened


def is_class_mean(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call seen by a function mode has that normaliser. Class probabilities are divided by their count."""
    if func is not F.cross_entropy and func is not F.nll_loss:
        return False
    return kwargs["reduction"] == "mean" and not args[1].is_floating_point()


def cancels_class_weights(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return is_class_mean(func, args, kwargs) and kwargs["weight"] is not None


def mean_over_examples(
    func: Callable[..., Tensor],
    scores: Tensor,
    target: Tensor,
    by_example: Callable[[Tensor], Tensor] | None,
    **options: Any,
) -> Tensor:
    """`by_example` lays the targets out as [examples, ...]. With None, each target is an example."""
    if options.get("weight") is not None:
        options["weight"] = options["weight"].to(widened(scores).dtype)
        scores = widened(scores)
    losses = widened(func(scores, target, **options | {"reduction": "none"}))
    if by_example is None:
        return losses.mean()
    totals, counted = by_example(losses), by_example(target != options["ignore_index"])
    return (totals.reshape(len(totals), -1).sum(1) / counted.reshape(len(totals), -1).sum(1).clamp(min=1)).mean()


def as_one_example(tensor: Tensor) -> Tensor:
    return tensor[None]
