"""The weighted sum of per-example gradients gᵀa, without building them."""

from __future__ import annotations

import torch
from torch import Tensor

from dpadv_kernels.pairs import Pair, Window, make_pair
from dpadv_kernels.precision import drop_rows, full_precision

_WEIGHT_GRADIENTS = {1: torch.nn.grad.conv1d_weight, 2: torch.nn.grad.conv2d_weight, 3: torch.nn.grad.conv3d_weight}


def outer_weighted_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor, window: Window | None = None) -> None:
    """Add Σ_b factors[b] × (example b's gradient) to `out`. A factor of 0 adds exactly 0, whatever its row holds."""
    pair = make_pair(a, g, window)
    if factors.shape != (pair.batch,) or out.shape != pair.weight_shape:
        raise ValueError(
            f"Got factors {list(factors.shape)} and out {list(out.shape)}; "
            f"this pair needs {[pair.batch]} and {list(pair.weight_shape)}."
        )
    if pair.is_empty:
        return
    _sum_torch(pair, factors.detach(), out.detach())


def _sum_torch(pair: Pair, factors: Tensor, out: Tensor) -> None:
    a, g = (drop_rows(x, factors).to(out.dtype) for x in (pair.a, pair.g))
    factors = factors.to(out.dtype).view(-1, *[1] * (a.ndim - 1))
    if a.numel() < g.numel():
        a = a * factors
    else:
        g = g * factors
    a, g = a.flatten(0, 1), g.flatten(0, 1)
    with full_precision(out.device):
        if window := pair.window:
            weight_gradient = _WEIGHT_GRADIENTS[len(window.kernel_size)]
            out += weight_gradient(a, out.shape, g, window.stride, window.padding, window.dilation, window.groups)
        else:
            out.addmm_(g.mT, a)
