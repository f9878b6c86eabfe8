"""Norms and weighted sums of materialised per-example gradients, for all parameters at once."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dpadv_kernels.backend import cdiv, uses_triton
from dpadv_kernels.layout import flat_rows, memory_order
from dpadv_kernels.precision import drop_rows, full_precision, result_dtype, sum_of_squares


def dense_sq_norms(grads: Sequence[Tensor]) -> Tensor:
    """Return [len(grads), B]: squared norms, accurate to within the margin that `clip_factors` leaves.

    Args:
        grads: Per-example gradients, each [B, ...], on one device.

    Example:
        >>> dense_sq_norms([torch.ones(2, 4), torch.ones(2, 3, 3)]).tolist()
        [[4.0, 4.0], [9.0, 9.0]]
    """
    if not grads:
        return torch.zeros(0, 0)
    _check_batch(grads)
    rows = [flat_rows(grad.detach()) for grad in grads]
    if uses_triton(*rows):
        from dpadv_kernels import dense_triton

        return dense_triton.sq_norms(rows)
    dtype = result_dtype(*rows)
    return torch.stack([sum_of_squares(row, dtype) for row in rows])


def dense_weighted_sum(grads: Sequence[Tensor], factors: Tensor, out: Sequence[Tensor]) -> None:
    """Add Σ_b factors[b] × grads[i][b] to out[i]. A factor of 0 adds exactly 0, whatever its row holds.

    Args:
        grads: Per-example gradients, each [B, ...], on one device.
        factors: [B], or [len(grads), B].
        out: The running sums, each shaped as one row of its gradients.

    Example:
        >>> out = torch.zeros(1)
        >>> dense_weighted_sum([torch.tensor([[4.0], [torch.inf]])], torch.tensor([0.5, 0.0]), [out])
        >>> out
        tensor([2.])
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
    factors = factors.detach().expand(len(grads), batch)
    with torch.no_grad():
        if uses_triton(factors, *grads, *out):
            from dpadv_kernels import dense_triton

            for i in dense_triton.weighted_sum(grads, factors, out):
                _sum_torch([grads[i]], factors[i : i + 1], [out[i]])
        else:
            _sum_torch(grads, factors, out)


def _check_batch(grads: Sequence[Tensor]) -> int:
    kinds = {(grad.shape[0], grad.device) for grad in grads}
    if len(kinds) > 1:
        raise ValueError(f"All gradients need the same batch size and device; found {kinds}.")
    return grads[0].shape[0]


def _sum_torch(grads: Sequence[Tensor], factors: Tensor, out: Sequence[Tensor]) -> None:
    # A dropped example may hold inf, and 0 × inf is NaN. So a kept one is read in its place, with the factor 0.
    kept = factors != 0
    any_kept, a_kept_one = kept.max(1, keepdim=True)
    sources = torch.where(kept, torch.arange(factors.shape[1], device=factors.device), a_kept_one)
    starts = torch.arange(0, factors.shape[1], cdiv(factors.shape[1], torch.get_num_threads()))  # a bag for each thread
    with full_precision(factors.device):
        for grad, total, weights, source, keep in zip(grads, out, factors.contiguous(), sources, any_kept, strict=True):
            target = total if grad.is_contiguous() else total.permute([dim - 1 for dim in memory_order(grad, 1)[1:]])
            rows, weights = flat_rows(grad).to(total.dtype), weights.to(total.dtype)
            if rows.is_cpu and rows.numel():
                # Σ_b weights[b] × rows[source[b]], as fast as `weights @ rows` and with no copy.
                bags = F.embedding_bag(source, rows, starts, mode="sum", per_sample_weights=weights)
                target += (bags.sum(0) if len(bags) > 1 else bags).where(keep, 0).view(target.shape)
            else:
                target += (weights @ drop_rows(weights, rows)[0]).view(target.shape)
