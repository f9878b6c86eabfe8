"""Every private torch name that dpadv relies on. tests/test_internals.py pins what each must do."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils import _pytree

BatchNorm = _BatchNorm
InstanceNorm = _InstanceNorm
pytree = _pytree

is_batched = _functorch.is_batchedtensor
vmap_level = _functorch.maybe_current_level
will_execute: Any = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
plain_tensor_functions = torch._C.DisableTorchFunctionSubclass

MERSENNE_WORDS = 624
_MERSENNE_OFFSET = 24  # seed, left, seeded and next come first
_FRESH_STATE = torch.Generator().manual_seed(0).get_state()


def unbatch(tensor: Tensor, level: int) -> Tensor:
    """The ordinary tensor behind one that vmap has batched, with the examples in dimension 0."""
    inner, dim = _functorch._unwrap_batched(tensor, level)
    if dim is None:
        raise NotImplementedError("it applies a torch.func transform of its own")
    return inner.movedim(dim, 0) if dim else inner


def rebatch(tensor: Tensor, level: int) -> Tensor:
    return _functorch._add_batch_dim(tensor, 0, level)


class outside_vmap:
    """Steps out of the innermost vmap, so that a plain autograd.Function can be applied."""

    def __enter__(self) -> None:
        self._layer = _functorch.pop_dynamic_layer_stack()

    def __exit__(self, *exception: object) -> None:
        _functorch.push_dynamic_layer_stack(self._layer)


def saved_tensor_hooks() -> Any:
    """The innermost pack and unpack hooks in force, as torch.utils.checkpoint sets them, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def version(tensor: Tensor) -> int:
    """A count of the in-place writes to the tensor's storage."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def own_buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def mersenne_state(words: np.ndarray) -> Tensor:
    """A state for torch's CPU generator whose 624 words are `words`."""
    state = _FRESH_STATE.clone()
    state.numpy()[_MERSENNE_OFFSET : _MERSENNE_OFFSET + 8 * MERSENNE_WORDS].view(np.uint64)[:] = words
    return state
