"""Norms and weighted sums of materialised per-example gradients, for all parameters at once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dpadv_kernels.layout import flat_rows, memory_order
from dpadv_kernels.precision import drop_rows, full_precision, result_dtype, sum_of_squares


def dense_sq_norms(grads: Sequence[Tensor]) -> Tensor:
    """Return [len(grads), B]: the squared norm of each row of each [B, ...] tensor."""
    if not grads:
        return torch.zeros(0, 0)
    _check_batch(grads)
    rows = [flat_rows(grad.detach()) for grad in grads]
    dtype = result_dtype(*rows)
    return torch.stack([sum_of_squares(row, dtype) for row in rows])


def dense_weighted_sum(grads: Sequence[Tensor], factors: Tensor, out: Sequence[Tensor]) -> None:
    """Add Σ_b factors[b] × grads[i][b] to out[i]; factors is [B] or [len(grads), B].

    A factor of 0 adds exactly 0, whatever its row holds.
    """
    if not grads:
        return
    batch = _check_batch(grads)
    if factors.shape not in ((batch,), (len(grads), batch)):
        raise ValueError(f"Got factors {list(factors.shape)}; expected {[batch]} or {[len(grads), batch]}.")
    for grad, total in zip(grads, out, strict=True):
        if grad.shape[1:] != total.shape:
            raise ValueError(f"Gradients {list(grad.shape)} cannot be summed into {list(total.shape)}.")
    if batch == 0:
        return
    with torch.no_grad():
        _sum_torch(grads, factors.expand(len(grads), batch), out)


def _check_batch(grads: Sequence[Tensor]) -> int:
    kinds = {(grad.shape[0], grad.device) for grad in grads}
    if len(kinds) > 1:
        raise ValueError(f"All gradients need the same batch size and device; found {kinds}.")
    return grads[0].shape[0]


def _sum_torch(grads: Sequence[Tensor], factors: Tensor, out: Sequence[Tensor]) -> None:
    with full_precision(factors.device):
        for grad, weights, total in zip(grads, factors, out, strict=True):
            target = (
                total.permute([dim - 1 for dim in memory_order(grad, 1)[1:]]) if not grad.is_contiguous() else total
            )
            rows = drop_rows(flat_rows(grad), weights).to(total.dtype)
            target += (weights.to(total.dtype) @ rows).view(target.shape)
