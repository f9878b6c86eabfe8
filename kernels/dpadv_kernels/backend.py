"""Chooses between a Triton kernel and its PyTorch version.

Kernels live in the `*_triton` modules. An op imports its own only once `uses_triton` has said yes, so a CPU run
never loads Triton and the package works without it.
"""

import functools
import importlib.util
import os
import shutil
import subprocess
import warnings
from typing import Any

import torch
from torch import Tensor

from dpadv_kernels import contact

# Four programs for each of an H100's 132 multiprocessors. Fixed, so that a sum's order does not depend on the card.
ENOUGH_PROGRAMS = 528

# Given at every launch. Triton 3.9 warns unless it is told whether to fuse a multiplication with an addition.
OPTIONS: dict[str, Any] = {"enable_fp_fusion": True}


def uses_triton(*tensors: Tensor) -> bool:
    """Say whether an op on these tensors runs its kernel. The first yes on a CUDA device checks the kernels there."""
    device = tensors[0].device
    return all(x.device == device and x.dtype != torch.float64 for x in tensors) and _has_kernels(device)


def check_kernels(device: torch.device | str) -> None:
    """Check each kernel against its PyTorch version on `device`, now rather than at the first op.

    The check runs once for each CUDA device in a process, on made-up inputs, and leaves torch's generators alone. It
    does nothing on a CPU, or wherever else the ops take the PyTorch route.

    Raises:
        KernelMismatch: if a kernel gave a wrong value. So does every later op that would use a kernel there.

    Example:
        >>> check_kernels("cuda" if torch.cuda.is_available() else "cpu")
    """
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    _has_kernels(device)


def _has_kernels(device: torch.device) -> bool:
    if contact.route.backend:
        return contact.route.backend == "triton"
    choice = os.environ.get("DPADV_BACKEND", "")
    if choice not in ("", "triton", "torch"):
        raise ValueError(f"DPADV_BACKEND is {choice!r}; set it to 'triton' or 'torch', or unset it.")
    if choice == "torch" or not (choice or _runs_triton(device)):
        return False
    contact.vouch_for(device)
    return True


@functools.cache
def _runs_triton(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or importlib.util.find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0) and _can_build_launcher()


@functools.cache
def _can_build_launcher() -> bool:
    """Triton launches kernels through a C extension that it compiles on the spot, which a slim container cannot do."""
    import triton

    if triton.knobs.build.impl:
        return True
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        missing, remedy = "no C compiler", "Install gcc, or set CC"
    else:
        try:
            triton.runtime.driver.active.get_current_target()  # The first use of the driver builds it.
        except subprocess.CalledProcessError:
            missing, remedy = "a C compiler that fails", "Install Python's headers (python3-dev), or set CC"
        else:
            return True
    warnings.warn(
        f"Triton found {missing}, so dpadv uses the slower PyTorch versions of its kernels. {remedy}, to use the "
        "kernels; or set DPADV_BACKEND=torch to go on without this warning.",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def cdiv(n: int, size: int) -> int:
    return -(-n // size)


def block_size(n: int, smallest: int, largest: int) -> int:
    """Return the power of two that covers n, kept within the two limits."""
    return min(max(1 << (n - 1).bit_length(), smallest), largest)
