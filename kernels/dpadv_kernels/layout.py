"""Views that let an elementwise op walk a tensor in the order of its memory."""

import math
from collections.abc import Sequence

from torch import Tensor


def memory_order(x: Tensor, start: int = 0) -> list[int]:
    """Return the permutation that sorts the dimensions from `start` on by falling stride."""
    if x.is_contiguous():
        return list(range(x.ndim))
    return [*range(start), *sorted(range(start, x.ndim), key=x.stride().__getitem__, reverse=True)]


def flat_rows(x: Tensor) -> Tensor:
    """Return [B, ...] as [B, N], each row in memory order: a view unless the rows have gaps."""
    if not x.is_contiguous():
        x = x.permute(memory_order(x, 1))
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def share_packed_layout(tensors: Sequence[Tensor]) -> bool:
    """Say whether tensors of one shape have no gaps, and hold their elements in the same order."""
    if all(x.is_contiguous() for x in tensors):
        return True
    order = memory_order(tensors[0])
    return all(x.permute(order).is_contiguous() for x in tensors)
