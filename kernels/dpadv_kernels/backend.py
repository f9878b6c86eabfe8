"""Chooses between a Triton kernel and its PyTorch version.

Kernels live in the `*_triton` modules. An op imports its own only once `uses_triton` has said yes, so a CPU run
never loads Triton and the package works without it.
"""

import functools
import importlib.util
import os
from typing import Any

import torch
from torch import Tensor

# Four programs for each of an H100's 132 multiprocessors. Fixed, so that a sum's order does not depend on the card.
ENOUGH_PROGRAMS = 528

# Given at every launch. Triton 3.9 warns unless it is told whether to fuse a multiplication with an addition.
OPTIONS: dict[str, Any] = {"enable_fp_fusion": True}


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


def cdiv(n: int, size: int) -> int:
    return -(-n // size)


def block_size(n: int, smallest: int, largest: int) -> int:
    """Return the power of two that covers n, kept within the two limits."""
    return min(max(1 << (n - 1).bit_length(), smallest), largest)
