"""Views that let an elementwise op walk a tensor in the order of its memory."""

import math

from torch import Tensor


def memory_order(x: Tensor, start: int = 0) -> list[int]:
    """Return the permutation that sorts the dimensions from `start` on by falling stride."""
    return [*range(start), *sorted(range(start, x.ndim), key=x.stride().__getitem__, reverse=True)]


def flat_rows(x: Tensor) -> Tensor:
    """Return [B, ...] as [B, N], each row in memory order: a view unless the rows have gaps."""
    if not x.is_contiguous():
        x = x.permute(memory_order(x, 1))
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def restore_order(x: Tensor, order: list[int]) -> Tensor:
    """Undo `permute(order)`."""
    return x.permute([order.index(dim) for dim in range(len(order))])
