"""Join the examples' separate outputs into the one tensor that the whole batch would have given."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dpadv.gradients import PrivacyError

Placement = tuple[str, int]  # ("cat" or "stack", dimension), or ("mean" or "sum", 0) if the batch shares it


class _RescaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad * ctx.scale, None


def rescale_gradient(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else _RescaledGradient.apply(tensor, scale)


def place(rows: Tensor, how: str, dim: int) -> Tensor:
    if how in ("cat", "stack"):
        if len(rows) == 1:
            return rows[0]
        moved = rows.movedim(0, dim)
        return moved.flatten(dim, dim + 1) if how == "cat" else moved
    if not rows.is_floating_point():
        return rows[0] if how == "mean" and len(rows) and (rows == rows[0]).all() else rows.sum(0)
    # An example whose labels are all ignored has a loss of 0/0, and no gradient.
    total = rows.nansum(0)
    return total / max(1, len(rows)) if how == "mean" else total


def placement_of(one: torch.Size, many: torch.Size, count: int) -> Placement | None:
    """Where an output holds the examples, if it does, from its shape for one example and for `count`."""
    if one == many:
        return None
    for dim in range(len(many)):
        if dim < len(one) and many == (*one[:dim], one[dim] * count, *one[dim + 1 :]):
            return "cat", dim
    for dim in range(len(many)):
        if many == (*one[:dim], count, *one[dim:]):
            return "stack", dim
    raise PrivacyError(
        f"An output has shape {tuple(one)} for one example and {tuple(many)} for {count}, so it relates examples to "
        "each other, which per-example clipping cannot bound. Return one result for each example. If an argument "
        "that all examples share was split, name it in `shared_arguments`."
    )
