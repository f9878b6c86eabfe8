"""How many examples to run at once."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dpadv.gradients.memo import memo_of

# On a CPU, pieces whose activations total about this much stay in the cache. Across the benchmark's models,
# half of it measured up to 30% slower, and so did twice as much.
_CPU_BYTES = 24 * 2**20
_CPU_MIN_ROWS, _CPU_IMAGES_PER_THREAD = 8, 128
_CPU_MIN_IMAGES = 16  # WRN-16-4 pulls its sum back once for each physical batch, and measured 15% slower with 8
_CPU_FIRST_ROWS, _GPU_FIRST_ROWS = 64, 256
_FIRST_GUESS = 32  # activations as a multiple of the input, until they have been seen
_GPU_OVERHEAD = 12  # a step's peak measured up to 4.4 times the activations that are counted, so it takes under 40%
_ATTACK_GROWTH = 4  # on a CPU; an attack keeps no per-example gradients
_SLACK = 0.25  # of a piece, by which it may grow to save another


def note_activations(model: nn.Module, x: Tensor, bytes_per_example: int) -> None:
    if bytes_per_example:
        memo = memo_of(model)
        memo.activation_bytes = bytes_per_example / max(1, x.shape[1:].numel())
        memo.weight_bytes = memo.weight_bytes or sum(param.nbytes for param in model.parameters())


def physical_batch_size(model: nn.Module, x: Tensor, attack: bool = False) -> int:
    """The rows of `x` to run at once, from the size of the activations that the engine last saw for this model."""
    memo = memo_of(model)
    seen, per_element = memo.activation_bytes is not None, memo.activation_bytes or _FIRST_GUESS * x.element_size()
    per_example = max(1.0, per_element * x.shape[1:].numel())
    if x.is_cuda:
        rows = max(1, int(torch.cuda.get_device_properties(x.device).total_memory / (_GPU_OVERHEAD * per_example)))
        return rows if seen else min(rows, _GPU_FIRST_ROWS)
    # Each piece reads all the weights, so a model with more of them than that is better off with larger pieces.
    rows = max(
        _CPU_MIN_IMAGES if x.dim() >= 4 else _CPU_MIN_ROWS, int(max(_CPU_BYTES, memo.weight_bytes) / per_example)
    )
    rows = (rows if seen else min(rows, _CPU_FIRST_ROWS)) * (_ATTACK_GROWTH if attack else 1)
    return min(rows, _CPU_IMAGES_PER_THREAD * torch.get_num_threads()) if x.dim() >= 4 else rows


def pieces(model: nn.Module, x: Tensor, size: int | None = None, attack: bool = False) -> Iterator[slice]:
    """Row ranges of `size`, or even ones that suit the device, and at least one. Use each before drawing the next."""
    start = 0
    while True:
        left = len(x) - start
        rows = size or math.ceil(left / max(1, math.ceil(left / physical_batch_size(model, x, attack) - _SLACK)))
        yield slice(start, start + rows)
        if (start := start + rows) >= len(x):
            return
