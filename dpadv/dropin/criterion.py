"""A criterion that scores each example by itself when it is given a private model's output."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dpadv.dropin.arguments import Arguments
from dpadv.dropin.outputs import POOLED_FAULT, Origin, PrivateOutput, faults_of, mark, origins_in, plain
from dpadv.dropin.placement import beside
from dpadv.dropin.recorder import Patch
from dpadv.gradients import PrivacyError, map_examples
from dpadv.gradients.forms import widened
from dpadv.gradients.guards import keeping_class_weights


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


def make_per_example(criterion: Callable[..., Tensor]) -> nn.Module:
    """Change a loss module in place, because a script goes on using its own object. A function is wrapped."""
    module = criterion if isinstance(criterion, nn.Module) else _Function(criterion)
    if not isinstance(module.forward, _PerExample):
        _PerExample(module)
    return module


class _PerExample(Patch):
    def __call__(self, *args: Any, shape: Any = None, **kwargs: Any) -> Any:
        """`shape` is accepted because Opacus's ghost criterion needs it for token losses."""
        arguments = Arguments(args, kwargs)
        origins = origins_in(arguments.leaves)
        reduction = getattr(self.module, "reduction", None)
        if not origins or reduction == "none":
            return self.original(*args, **kwargs)
        first, leaves = origins[0], [plain(leaf) for leaf in arguments.leaves]
        pooled = any(origin.pooled for origin in origins)
        faults = faults_of(origins) + (POOLED_FAULT,) * pooled
        origin = Origin(first.size, first.loss_reduction, direct=False, faults=faults)
        if not first.size:
            return mark(next(leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad).sum(), origin)
        if pooled:
            return mark(arguments.apply(self.original, leaves), origin)
        output = next(leaf for leaf in arguments.leaves if isinstance(leaf, PrivateOutput))
        if type(self.module) in (nn.CrossEntropyLoss, nn.NLLLoss):
            losses = arguments.apply(functools.partial(_class_losses, self.module, output), leaves)
        else:
            losses = self._each_alone(arguments, output)
        reduction = reduction if reduction in ("sum", "mean", "batchmean") else origin.loss_reduction
        return mark(losses.sum() if reduction == "sum" else losses.mean(), replace(origin, reduction=reduction))

    def _each_alone(self, arguments: Arguments, output: PrivateOutput) -> Tensor:
        leaves = arguments.leaves
        split = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.dim()]

        def one(*example: Tensor) -> Tensor:
            own = dict(zip(split, example, strict=True))
            return arguments.apply(self.original, [own.get(index, leaf) for index, leaf in enumerate(leaves)])

        with keeping_class_weights():
            (losses,), _ = map_examples(self.module, one, [_by_example(leaves[index], output) for index in split], None)
        return widened(losses).reshape(output.origin.size, -1).mean(1)


def _class_losses(criterion: Any, output: PrivateOutput, input: Tensor, target: Tensor) -> Tensor:
    """Each example's weighted loss over its own count of targets. Its own weights' sum would cancel the weights."""
    weight = None if criterion.weight is None else criterion.weight.to(input.dtype)
    options = {"weight": weight, "ignore_index": criterion.ignore_index, "reduction": "none"}
    if isinstance(criterion, nn.NLLLoss):
        losses = F.nll_loss(input, target, **options)
    else:
        losses = F.cross_entropy(input, target, label_smoothing=criterion.label_smoothing, **options)
    losses = _by_example(widened(losses), output).flatten(1)
    if criterion.reduction == "sum":
        return losses.sum(1)
    if target.is_floating_point():
        return losses.mean(1)
    return losses.sum(1) / _by_example(target != criterion.ignore_index, output).flatten(1).sum(1).clamp(min=1)


def _by_example(tensor: Tensor, output: PrivateOutput) -> Tensor:
    """[B, ...], where item b is what the criterion would get for example b alone."""
    size, axis = output.origin.size, output.origin.axis
    if isinstance(tensor, PrivateOutput):
        axis = tensor.origin.axis
    elif axis:
        axis = beside(axis, size, output.shape, tensor.shape)
    if axis is None:
        raise PrivacyError(
            f"The criterion got a tensor of shape {tuple(tensor.shape)} for {size} examples, and cannot tell which "
            "rows are whose. Give it every example's rows from one forward pass, and leave targets out with "
            "ignore_index."
        )
    return axis.split(plain(tensor), size)
