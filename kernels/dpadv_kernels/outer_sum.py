"""The weighted sum of per-example gradients gᵀa, without building them."""

from dataclasses import replace

import torch
from torch import Tensor

from dpadv_kernels.backend import uses_triton
from dpadv_kernels.matmul import add_product
from dpadv_kernels.pairs import Pair, Window, as_weights, make_pair, matrix_chunks, weight_gradient
from dpadv_kernels.precision import LONGEST_RUN, drop_rows, full_precision, product_in_runs, round_to_tf32


def outer_weighted_sum(
    a: Tensor, g: Tensor, factors: Tensor, out: Tensor, window: Window | None = None, *, tf32: bool = False
) -> None:
    """Add Σ_b factors[b] × (example b's gradient) to `out`. A factor of 0 adds exactly 0, whatever its row holds.

    Args:
        a: The layer's inputs, [B, T, D], or [B, views, C, *size] with a window.
        g: The gradients at its outputs, [B, T, P], or [B, views, P, *output size].
        factors: [B].
        out: The running sum, shaped as the weight.
        window: The convolution's geometry, if it is one.
        tf32: Let the kernel round fp32 operands to TF32, for one product in place of three. Give the value that the
            norms were given.

    Example:
        >>> a, out = torch.tensor([[[2.0]], [[torch.nan]]]), torch.zeros(1, 1)
        >>> outer_weighted_sum(a, a, torch.tensor([0.5, 0.0]), out)
        >>> out
        tensor([[2.]])
    """
    pair = make_pair(a, g, window)
    if factors.shape != (pair.batch,) or out.shape != pair.weight_shape:
        raise ValueError(
            f"Got factors {list(factors.shape)} and out {list(out.shape)}; "
            f"this pair needs {[pair.batch]} and {list(pair.weight_shape)}."
        )
    if pair.is_empty:
        return
    with torch.no_grad():
        if uses_triton(a, g, factors, out):
            from dpadv_kernels import outer_sum_triton

            outer_sum_triton.weighted_sum(pair, factors, out, tf32)
        elif tf32 and uses_triton(a, g):  # A float64 sum, say. The norms came from a kernel, which rounded the pair.
            _sum_torch(replace(pair, a=round_to_tf32(pair.a), g=round_to_tf32(pair.g)), factors, out)
        else:
            _sum_torch(pair, factors, out)


def _sum_torch(pair: Pair, factors: Tensor, out: Tensor) -> None:
    factors = factors.to(out.dtype)
    a, g = (x.to(out.dtype) for x in drop_rows(factors, pair.a, pair.g))
    factors = factors.view(-1, *[1] * (a.ndim - 1))
    a, g = (a * factors, g) if a.numel() < g.numel() else (a, g * factors)
    with full_precision(out.device):
        if pair.rows > LONGEST_RUN:  # the libraries would add all these rows in sequence
            for _, inputs, grads in matrix_chunks(replace(pair, a=a, g=g), out.dtype):
                inputs, grads = (
                    x.unflatten(0, (-1, pair.groups)).transpose(0, 1).flatten(1, 2) for x in (inputs, grads)
                )
                out += as_weights(product_in_runs(grads.mT, inputs)[None], pair)[0]
        elif window := pair.window:
            out += weight_gradient(a.flatten(0, 1), g.flatten(0, 1), window, window.groups)
        else:
            add_product(out, g.flatten(0, 1), a.flatten(0, 1))
