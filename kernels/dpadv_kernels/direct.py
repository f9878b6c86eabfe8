"""Per-example gradients gᵀa computed outright, at T D P operations an example: kept, or reduced to their norms."""

import math

import torch
from torch import Tensor

from dpadv_kernels.allowance import kappa, slack, sq_mass_torch
from dpadv_kernels.backend import uses_triton
from dpadv_kernels.pairs import (
    FEW_CHANNELS,
    Pair,
    Window,
    as_weights,
    chunk_size,
    make_pair,
    matrix_chunks,
    weight_gradient,
)
from dpadv_kernels.precision import full_precision, product_in_runs, result_dtype, sum_of_squares


def outer_products(a: Tensor, g: Tensor, window: Window | None = None, *, tf32: bool = False) -> Tensor:
    """Return the per-example gradients, [B, *weight shape], in fp32 or wider; a convolution's are channels-last.

    No example's gradient depends on another's values, even those that are not finite.

    Args:
        a: The layer's inputs, [B, T, D], or [B, views, C, *size] with a window.
        g: The gradients at its outputs, [B, T, P], or [B, views, P, *output size].
        window: The convolution's geometry, if it is one.
        tf32: Let the kernel round fp32 operands to TF32, for one product in place of three.

    Example:
        >>> outer_products(torch.ones(5, 2, 4), torch.ones(5, 2, 3)).shape
        torch.Size([5, 3, 4])
    """
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros((pair.batch, *pair.weight_shape), dtype=result_dtype(a, g))
    if uses_triton(a, g):
        from dpadv_kernels import direct_triton

        return as_weights(direct_triton.products(pair, tf32), pair)
    return _products_torch(pair)


def direct_sq_norms(a: Tensor, g: Tensor, window: Window | None = None, *, tf32: bool = False) -> Tensor:
    """Return [B]: each example's squared gradient norm, raised just enough to bound what `outer_weighted_sum` adds.

    It takes T D P operations an example, and stores no gradient.

    Args:
        a: The layer's inputs, [B, T, D], or [B, views, C, *size] with a window.
        g: The gradients at its outputs, [B, T, P], or [B, views, P, *output size].
        window: The convolution's geometry, if it is one.
        tf32: Let the kernel round fp32 operands to TF32, for one product in place of three. The bound holds only if the
            weighted sum is given the same value.

    Example:
        >>> direct_sq_norms(torch.ones(1, 2, 4), torch.ones(1, 2, 3)).round()
        tensor([48.])
    """
    pair = make_pair(a, g, window)
    if pair.is_empty:
        return a.new_zeros(pair.batch, dtype=result_dtype(a, g))
    if uses_triton(a, g):
        from dpadv_kernels import direct_triton

        return direct_triton.sq_norms(pair, tf32)
    return _sq_norms_torch(pair)


def _products_torch(pair: Pair) -> Tensor:
    dtype = result_dtype(pair.a, pair.g)
    if pair.window and _can_group(pair, dtype):
        return _grouped_products(pair, pair.window)
    products = pair.a.new_empty((pair.batch, pair.groups, pair.outputs, pair.inputs), dtype=dtype)
    with full_precision(products.device):
        for examples, a, g in matrix_chunks(pair, dtype):
            torch.bmm(g.mT, a, out=products[examples].flatten(0, 1))
    return as_weights(products.flatten(1, 2), pair)


_WORTH_GROUPING = 100  # Rows. With fewer, writing the result takes longer than computing it, and bmm writes it once.


def _can_group(pair: Pair, dtype: torch.dtype) -> bool:
    """Against im2col and bmm, oneDNN's grouped convolution took half the time with AVX-512 and as long with AVX2."""
    vectors = torch.backends.cpu.get_cpu_capability()
    return (
        pair.a.device.type == "cpu"
        and dtype == torch.float32
        and pair.rows >= _WORTH_GROUPING
        and pair.inputs > pair.weight_shape[1]  # a 1×1 kernel needs no im2col
        and (vectors == "AVX512" or (vectors == "AVX2" and pair.weight_shape[1] >= FEW_CHANNELS))
    )


def _grouped_products(pair: Pair, window: Window) -> Tensor:
    """Lay a few examples side by side as the groups of one convolution, whose weight gradient is then all of theirs."""

    def side_by_side(images: Tensor) -> Tensor:  # [n, V, C, *size] to [V, n × C, *size], channels last
        return images.movedim((0, 2), (-2, -1)).contiguous().float().flatten(-2).movedim(-1, 1)

    size = chunk_size(pair, 4 * (pair.a[0].numel() + pair.g[0].numel() + math.prod(pair.weight_shape)))
    products = as_weights(pair.a.new_empty((pair.batch, math.prod(pair.weight_shape)), dtype=torch.float32), pair)
    with full_precision(products.device):
        for a, g, out in zip(pair.a.split(size), pair.g.split(size), products.split(size), strict=True):
            out.flatten(0, 1).copy_(weight_gradient(side_by_side(a), side_by_side(g), window, len(a) * pair.groups))
    return products


def _sq_norms_torch(pair: Pair) -> Tensor:
    dtype = result_dtype(pair.a, pair.g)
    sq_norms = kappa(dtype) * sq_mass_torch(pair)
    size = pair.outputs * pair.inputs
    with full_precision(sq_norms.device):
        for examples, a, g in matrix_chunks(pair, dtype, scratch=size):
            sq_norms[examples].add_(sum_of_squares(product_in_runs(g.mT, a).view(-1, pair.groups * size), dtype))
    return sq_norms.mul_(slack(pair.rows, dtype))
