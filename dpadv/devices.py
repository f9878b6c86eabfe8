"""What differs between devices: how they run out of memory, and the switches that change their arithmetic."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor

from dpadv.internals import after_backward

_backends: Any = torch.backends
# Only the caching allocator raises torch.OutOfMemoryError. The CPU's, CUDA itself, cuBLAS, cuDNN and Triton raise a
# plain RuntimeError. cuDNN finds no engine when it cannot get the workspace for any.
_OUT_OF_MEMORY = (
    "DefaultCPUAllocator",
    "out of memory",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "unable to find an engine",
    "Unable to find a valid cuDNN algorithm",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, when much fails that works at any other time."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def numeric_settings(device: torch.device) -> Hashable:
    """The global switches that decide which kernels run on `device`, and so how results round."""
    shared = autocast_dtype(device), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    if device.type != "cuda":
        return *shared, torch.get_num_threads(), _backends.mkldnn.enabled
    cudnn = _backends.cudnn
    return *shared, cudnn.enabled, cudnn.deterministic, cudnn.conv.fp32_precision, _backends.cuda.matmul.fp32_precision


def without_tf32(*devices: torch.device) -> AbstractContextManager[None]:
    """For batches whose size is private. cuDNN and cuBLAS choose between TF32 and fp32 kernels by size, so one more
    record would change how all the others round, and move the sum by a good part of the clipping bound."""
    switches = (_backends.cudnn.conv, _backends.cuda.matmul) if any(d.type == "cuda" for d in devices) else ()
    return _switched((switch, "fp32_precision", "ieee") for switch in switches if switch.fp32_precision == "tf32")


def backward_without_tf32(outputs: Iterable[Tensor]) -> None:
    """Make any backward pass that reaches one of `outputs` run `without_tf32` from there to its end."""

    def switch_off(grad: Tensor | None) -> None:
        if grad is not None:
            stack = ExitStack()
            stack.enter_context(without_tf32(grad.device))
            after_backward(stack.close)

    for output in outputs:
        if output.is_cuda and output.grad_fn is not None:
            output.register_hook(switch_off)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Keep a GPU to the kernels that give the same result every time. A CPU does so already."""
    with ExitStack() as stack:
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            if not torch.are_deterministic_algorithms_enabled():
                # An op with no such kernel warns, and still runs.
                torch.use_deterministic_algorithms(True, warn_only=True)
                stack.callback(torch.use_deterministic_algorithms, False)
            changes = [(_backends.cudnn, "deterministic", True), (_backends.cudnn, "benchmark", False)]
            stack.enter_context(_switched([*changes, (torch.utils.deterministic, "fill_uninitialized_memory", False)]))
        yield


@contextmanager
def _switched(changes: Iterable[tuple[object, str, object]]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
