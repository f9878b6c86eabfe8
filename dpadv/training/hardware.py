"""Choices that depend on the device, so that users need not make them. None of them looks at private data."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dpadv.data import Split
from dpadv.gradients import map_examples
from dpadv.gradients.batching import physical_batch_size
from dpadv.models.build import BUILT_IN
from dpadv.training.graphs import CudaGraphs
from dpadv_kernels.backend import uses_triton

_MAX_IMAGES = 8192


class BatchTooLarge(MemoryError):
    """Memory ran out before the step changed anything, so it can be redone in smaller pieces."""


@contextmanager
def memory_guard() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch reports a failed CPU allocation as a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise BatchTooLarge from error
        raise


def halved(size: int) -> int:
    if size == 1:
        raise MemoryError("out of memory with one example at a time: use a smaller model, image size or multiplicity")
    return size // 2


def pick_device(device: torch.device | str | None) -> torch.device:
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise ValueError(f"unknown device {device!r}: give cpu, cuda or cuda:N") from error
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"cannot train on {chosen}: give cpu, or one of the {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@contextmanager
def repeatable_convolutions(wanted: bool) -> Iterator[None]:
    """Keep cuDNN to the algorithms that give the same result every time."""
    usual = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = usual or wanted
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = usual


def graphs_for(model_name: str, device: torch.device) -> CudaGraphs | None:
    """Only for the built-in models: another may branch or draw random numbers in Python, which a graph would fix."""
    wanted = device.type == "cuda" and model_name in BUILT_IN and uses_triton(torch.empty(0, device=device))
    return CudaGraphs(device) if wanted else None


def kept_on(split: Split, device: torch.device) -> Split:
    """The split on the device, unless it would take over a quarter of its memory."""
    if device.type == "cuda" and isinstance(split.store, Tensor) and split.store.nbytes <= _memory(device) // 4:
        return split.to(device)
    return split


def records_per_batch(model: nn.Module, blank: Tensor, multiplicity: int) -> int:
    """The size of a physical batch: what stays in cache on a CPU, and what fits in memory on a GPU."""
    with torch.no_grad():
        map_examples(model, model, [blank.unsqueeze(1)], None)  # the engine measures the activations as it goes
    images = min(physical_batch_size(model, blank), _MAX_IMAGES)
    return max(1, images // multiplicity)


def _memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory
