"""How many examples to run at once."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor, nn

# On a CPU, pieces whose layer outputs total about this much stay in the cache.
_CPU_BYTES = 12 * 2**20
_CPU_FIRST_ROWS, _CPU_MIN_ROWS = 64, 16
# Activations, their gradients and workspace, as a multiple of the layer outputs.
_TRAINING_OVERHEAD = 24
_GPU_FIRST_ROWS = 256

_bytes_per_input_element: weakref.WeakKeyDictionary[nn.Module, float] = weakref.WeakKeyDictionary()


def note_activations(model: nn.Module, x: Tensor, bytes_per_example: int) -> None:
    if bytes_per_example:
        _bytes_per_input_element[model] = bytes_per_example / max(1, x.shape[1:].numel())


def physical_batch_size(model: nn.Module, x: Tensor) -> int:
    """The rows of `x` to run at once, from the size of the activations that the engine last saw for this model."""
    if model not in _bytes_per_input_element:
        return _CPU_FIRST_ROWS if x.device.type == "cpu" else _GPU_FIRST_ROWS
    per_example = max(1.0, _bytes_per_input_element[model] * x.shape[1:].numel())
    if x.is_cuda:
        memory = torch.cuda.get_device_properties(x.device).total_memory
        return max(1, int(memory / (_TRAINING_OVERHEAD * per_example)))
    return max(_CPU_MIN_ROWS, int(_CPU_BYTES / per_example))
