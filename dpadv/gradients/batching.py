"""How many examples to run at once."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

# On a CPU, pieces whose activations total about this much stay in the cache.
_CPU_BYTES = 13 * 2**20
_CPU_FIRST_ROWS, _CPU_MIN_ROWS = 64, 16
# Activations, their gradients and workspace, as a multiple of the layer outputs.
_TRAINING_OVERHEAD = 24
_GPU_FIRST_ROWS = 256
_SLACK = 0.25  # of a piece, by which it may grow to save another

# For each model, the bytes of layer output for an input element, and of its weights.
_sizes: weakref.WeakKeyDictionary[nn.Module, tuple[float, int]] = weakref.WeakKeyDictionary()


def note_activations(model: nn.Module, x: Tensor, bytes_per_example: int) -> None:
    if bytes_per_example:
        weight_bytes = _sizes[model][1] if model in _sizes else sum(param.nbytes for param in model.parameters())
        _sizes[model] = bytes_per_example / max(1, x.shape[1:].numel()), weight_bytes


def physical_batch_size(model: nn.Module, x: Tensor) -> int:
    """The rows of `x` to run at once, from the size of the activations that the engine last saw for this model."""
    if model not in _sizes:
        return _CPU_FIRST_ROWS if x.device.type == "cpu" else _GPU_FIRST_ROWS
    per_element, weight_bytes = _sizes[model]
    per_example = max(1.0, per_element * x.shape[1:].numel())
    if x.is_cuda:
        memory = torch.cuda.get_device_properties(x.device).total_memory
        return max(1, int(memory / (_TRAINING_OVERHEAD * per_example)))
    # Each piece reads all the weights, so a model with more of them than that is better off with larger pieces.
    return max(_CPU_MIN_ROWS, int(max(_CPU_BYTES, weight_bytes) / per_example))


def pieces(model: nn.Module, x: Tensor, size: int | None = None) -> Iterator[slice]:
    """Row ranges of `size`, or even ones that suit the device, and at least one. Use each before drawing the next."""
    start = 0
    while True:
        left = len(x) - start
        rows = size or math.ceil(left / max(1, math.ceil(left / physical_batch_size(model, x) - _SLACK)))
        yield slice(start, start + rows)
        if (start := start + rows) >= len(x):
            return
