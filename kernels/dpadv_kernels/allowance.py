"""What is added to a squared norm so that it bounds the rounded sum. The derivation is in docs/kernels.md."""

from __future__ import annotations

import torch
from torch import Tensor

from dpadv_kernels.pairs import Pair, Window, gradient_rows, make_pair, patches
from dpadv_kernels.precision import result_dtype, sum_of_squares


def rounding_allowance(a: Tensor, g: Tensor, window: Window | None = None) -> Tensor:
    """Return [B]: κ (Σₜ ‖aₜ‖ ‖gₜ‖)², summed over groups. It is not finite if a row's square is not."""
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros(pair.batch, dtype=result_dtype(a, g))
    return kappa(result_dtype(a, g)) * sq_mass_torch(pair)


def kappa(dtype: torch.dtype) -> float:
    return 8 * torch.finfo(dtype).eps


def underflow_floor(width: int, dtype: torch.dtype) -> float:
    """Added to a row's squared norm, so that squares which flush to zero cannot hide a gradient."""
    return width * torch.finfo(dtype).tiny / kappa(dtype)


def sq_mass_torch(pair: Pair) -> Tensor:
    """Return [B]: the squared norm that each gradient would have if none of its terms cancelled."""
    dtype = result_dtype(pair.a, pair.g)
    if pair.window:
        pixels = sum_of_squares(pair.a.unflatten(2, (pair.groups, -1)).movedim(3, -1), dtype)  # [B, V, groups, *in]
        a = patches(pixels, pair.window, dtype).reshape(pair.batch, pair.groups, pair.rows, -1).sum(-1)
    else:
        a = sum_of_squares(pair.a, dtype).unsqueeze(1)
    g = sum_of_squares(gradient_rows(pair), dtype)  # [B, groups, T], as is a
    a.add_(underflow_floor(pair.inputs, dtype)).sqrt_()
    g.add_(underflow_floor(pair.outputs, dtype)).sqrt_()
    return (a * g).sum(-1).square_().sum(-1)
