"""Which route to a pair's norms is cheapest, from one example's multiply-adds and memory traffic.

The batch size plays no part, so one more record cannot change how the others' gradients are rounded.
"""

from __future__ import annotations

import math
from typing import Literal

import torch
from torch import Tensor

from dpadv_kernels import Window

Route = Literal["gram", "direct", "dense"]

# How many times the size of its pair a materialised gradient may be.
_DENSE_GROWTH = 4
# Multiply-adds that take a CPU as long as moving one float to memory and back for its norm and its sum.
_CPU_MEMORY_COST = 60
# An H100 SXM's published rates, not measured: bytes a second, and 16-bit multiply-adds a second without sparsity.
_GPU_BANDWIDTH, _GPU_HALF_RATE = 3.35e12, 989e12 / 2


def cheapest_route(a: Tensor, g: Tensor, window: Window | None, tf32: bool, gram_allowed: bool) -> Route:
    positions = g.shape[1] * math.prod(g.shape[3:])
    inputs, outputs = a.shape[2] * (math.prod(window.kernel_size) if window else 1), g.shape[2]
    size = inputs * outputs // (window.groups if window else 1)
    direct = positions * size
    if a.is_cuda:
        per_byte = _GPU_HALF_RATE / _passes(a, g, tf32) / _GPU_BANDWIDTH
        pair_bytes = sum(math.prod(x.shape[1:]) * x.element_size() for x in (a, g))
        # Patches are gathered on the chip, and only the tiles on and below the diagonal, 64 wide, are multiplied.
        gram = positions * min(positions, (positions + 64) // 2) * (inputs + outputs) if gram_allowed else math.inf
        # A materialised gradient is written once and read twice, in fp32. It saves the norm's pass over the pair.
        dense_pays = 12 * size * per_byte < max(min(gram, direct), pair_bytes * per_byte)
        fits = 4 * size <= _DENSE_GROWTH * pair_bytes
    else:
        gathering = _CPU_MEMORY_COST if window else _CPU_MEMORY_COST // 4
        gram = positions * (positions + gathering) * (inputs + outputs) if gram_allowed else math.inf
        dense_pays = _CPU_MEMORY_COST * size < (gram if gram_allowed else direct)
        fits = size <= _DENSE_GROWTH * (math.prod(a.shape[1:]) + math.prod(g.shape[1:]))
    if fits and positions > 1 and dense_pays:
        return "dense"
    return "gram" if gram <= direct or (positions == 1 and gram_allowed) else "direct"


def _passes(a: Tensor, g: Tensor, tf32: bool) -> int:
    """The time of a product on the tensor cores, in 16-bit products. TF32 runs at half that rate, and fp32 is three."""
    if a.dtype == g.dtype and a.element_size() == 2:
        return 1
    return 2 if tf32 and torch.float64 not in (a.dtype, g.dtype) else 6
