"""Every private torch name that dpadv relies on. tests/test_internals.py pins what each must do."""

from __future__ import annotations

import contextlib
import random
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch._guards import CompileContext
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

BatchNorm = _BatchNorm
InstanceNorm = _InstanceNorm
DispatchMode = TorchDispatchMode
DefaultDeviceMode = DeviceContext
pytree = _pytree
add_each, zero_each = torch._foreach_add_, torch._foreach_zero_
GLOBAL_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]

is_batched = _functorch.is_batchedtensor
vmap_level = _functorch.maybe_current_level
will_execute: Any = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
plain_tensor_functions = torch._C.DisableTorchFunctionSubclass
no_torch_functions = torch._C.DisableTorchFunction  # nor any function mode
share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]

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


def without_dispatch(func: Any) -> Any:
    """A copy of one of torch's Python functions that runs its body even while a function mode is active."""
    scope = func.__globals__ | {"has_torch_function": lambda tensors: False}
    copy = FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def function_modes() -> list[Any]:
    """This thread's TorchFunctionModes, the outermost first."""
    return [torch._C._get_function_stack_at(place) for place in range(torch._C._len_torch_function_stack())]


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def unwrapped(tensor: Tensor) -> tuple[Tensor, list[int | None]]:
    """The ordinary tensor under torch.func's wrappers, and for each wrapper the dimension that it maps, if any."""
    dims: list[int | None] = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        dims.append(_functorch.maybe_get_bdim(tensor) if is_batched(tensor) else None)
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, dims


def compiler_is_inspecting() -> bool:
    """Whether torch.compile is at work, when it calls methods on real tensors that the program does not."""
    return CompileContext.try_get() is not None


def in_custom_forward() -> bool:
    """Whether this is the forward of a torch.autograd.Function, which has gradients though grad mode is off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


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


def gradient_hooks(tensor: Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def count_gradient_hooks(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen op writes to."""
    if not op._schema.is_mutable:
        return []
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def after_backward(callback: Any) -> None:
    """In a backward pass: call this when it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    with contextlib.suppress(RuntimeError):  # newer releases have done so already
        torch._C._cuda_endAllocateToPool(device.index, pool)


def mersenne_state(words: np.ndarray) -> Tensor:
    """A state for torch's CPU generator whose 624 words are `words`."""
    state = _FRESH_STATE.clone()
    state.numpy()[_MERSENNE_OFFSET : _MERSENNE_OFFSET + 8 * MERSENNE_WORDS].view(np.uint64)[:] = words
    return state
