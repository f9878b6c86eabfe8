"""What is added to a squared norm so that it bounds the rounded sum. The derivation is in docs/kernels.md."""

import functools

import torch
from torch import Tensor

from dpadv_kernels.backend import uses_triton
from dpadv_kernels.pairs import Pair, Window, gradient_rows, make_pair, padded_pixels, slide
from dpadv_kernels.precision import result_dtype, sum_of_squares


def rounding_allowance(a: Tensor, g: Tensor, window: Window | None = None, *, tf32: bool = False) -> Tensor:
    """Return [B]: κ (Σₜ ‖aₜ‖ ‖gₜ‖)², summed over groups. It is not finite if a row's square is not.

    This is what a squared norm computed elsewhere needs added to it, to cover the rounding of `outer_weighted_sum`.

    Args:
        a: The layer's inputs, [B, T, D], or [B, views, C, *size] with a window.
        g: The gradients at its outputs, [B, T, P], or [B, views, P, *output size].
        window: The convolution's geometry, if it is one.
        tf32: Let the kernel round fp32 operands to TF32, for one product in place of three.

    Example:
        >>> rounding_allowance(torch.ones(1, 2, 4), torch.ones(1, 2, 4)).item() == 8**2 * 2.0**-20
        True
    """
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros(pair.batch, dtype=result_dtype(a, g))
    if uses_triton(a, g):
        from dpadv_kernels import allowance_triton

        return allowance_triton.add_allowance(None, allowance_triton.row_norms(pair, tf32), 1.0)
    return kappa(result_dtype(a, g)) * sq_mass_torch(pair)


def kappa(dtype: torch.dtype) -> float:
    return 8 * torch.finfo(dtype).eps


def slack(rows: int, dtype: torch.dtype) -> float:
    """Multiplies a squared norm, to cover the part of a long sum's rounding error that lies along the gradient."""
    error = min(rows + 2, 128) * torch.finfo(dtype).eps
    return 1 + error**2 / kappa(dtype)


def underflow_floor(width: int, dtype: torch.dtype) -> float:
    """Added to a row's squared norm, so that squares which flush to zero cannot hide a gradient."""
    return width * torch.finfo(dtype).tiny / kappa(dtype)


def sq_mass_torch(pair: Pair) -> Tensor:
    """Return [B]: the squared norm that each gradient would have if none of its terms cancelled."""
    dtype = result_dtype(pair.a, pair.g)
    if pair.window:
        pixels = sum_of_squares(pair.a.unflatten(2, (pair.groups, -1)).movedim(3, -1), dtype)  # [B, V, groups, *in]
        a = _window_sums(padded_pixels(pixels, pair.window, dtype), pair.window).reshape(pair.batch, pair.groups, -1)
    else:
        a = sum_of_squares(pair.a, dtype).unsqueeze(1)
    g = sum_of_squares(gradient_rows(pair), dtype)  # [B, groups, T], as is a
    a.add_(underflow_floor(pair.inputs, dtype)).sqrt_()
    g.add_(underflow_floor(pair.outputs, dtype)).sqrt_()
    return (a * g).sum(-1).square_().sum(-1)


def _window_sums(padded: Tensor, window: Window) -> Tensor:
    """Sum each patch, one axis at a time."""
    for axis in range(len(window.kernel_size)):
        padded = functools.reduce(torch.add, slide(padded, window, axis).unbind(-1))
    return padded
