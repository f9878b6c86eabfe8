"""Chooses between a Triton kernel and its PyTorch version, and imports Triton only when a kernel is first launched."""

import functools
import importlib.util
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

Value = Any  # Inside a kernel: a pointer, scalar, block, or tuple of them.

# Four programs for each of an H100's 132 multiprocessors. Fixed, so that a sum's order does not depend on the card.
ENOUGH_PROGRAMS = 528


def uses_triton(*tensors: Tensor) -> bool:
    """Say whether an op on these tensors runs its kernel. DPADV_BACKEND=triton|torch overrides the device's choice."""
    choice = os.environ.get("DPADV_BACKEND", "")
    if choice not in ("", "triton", "torch"):
        raise ValueError(f"DPADV_BACKEND is {choice!r}; set it to 'triton' or 'torch', or unset it.")
    device = tensors[0].device
    if choice == "torch" or not (choice or _runs_triton(device)):
        return False
    return all(x.device == device and x.dtype != torch.float64 for x in tensors)


@functools.cache
def _runs_triton(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or importlib.util.find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


class Kernel:
    """`triton.jit`, put off until the first launch, for kernels and the device functions that they call.

    The function sees `tl`, `INTERPRETED`, other `Kernel`s, and its module's numbers as compile-time constants.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._jitted: dict[bool, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self._function.__name__} can only be called from a kernel, or launched.")

    def launch(self, programs: int, first: Tensor, *args: Any, **constants: Any) -> None:
        """Run on the device of the first argument."""
        import triton

        if programs:
            with torch.cuda.device_of(first):
                self._jit(triton.knobs.runtime.interpret)[(programs,)](first, *args, **constants)

    def _jit(self, interpreted: bool) -> Any:
        if interpreted not in self._jitted:
            import triton
            import triton.language as tl

            source = self._function
            scope = {"__name__": source.__module__, "tl": tl, "Value": tl.tensor}
            for name in source.__code__.co_names:
                value = source.__globals__.get(name)
                if isinstance(value, Kernel):
                    scope[name] = value._jit(interpreted)
                elif isinstance(value, int | float):
                    scope[name] = tl.constexpr(value)
            scope["INTERPRETED"] = tl.constexpr(interpreted)
            function = FunctionType(source.__code__, scope)
            function.__annotations__ = source.__annotations__
            self._jitted[interpreted] = triton.jit(function)
        return self._jitted[interpreted]


INTERPRETED = False  # Only a name to import: `Kernel` gives each function the real value.


@functools.cache
def constant(value: int) -> Any:
    """Mark an entry of a tuple argument as known at compile time."""
    import triton.language as tl

    return tl.constexpr(value)


def cdiv(n: int, size: int) -> int:
    return -(-n // size)


def block_size(n: int, smallest: int, largest: int) -> int:
    """Return the power of two that covers n, kept within the two limits."""
    return min(max(1 << (n - 1).bit_length(), smallest), largest)
