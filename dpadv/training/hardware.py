"""Choices that depend on the device, so that users need not make them. None of them looks at private data."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dpadv.data import Split

_CPU_ACTIVATION_BYTES = 16 * 2**20
_CPU_BATCH_RANGE = (16, 256)
_CUDA_MAX_BATCH = 8192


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


def kept_on(split: Split, device: torch.device) -> Split:
    """The split on the device, unless it would take over a quarter of its memory."""
    if device.type == "cuda" and isinstance(split.store, Tensor) and split.store.nbytes <= _memory(device) // 4:
        return split.to(device)
    return split


def physical_batch_size(model: nn.Module, blank: Tensor, multiplicity: int) -> int:
    """Records to a physical batch: what stays in cache on a CPU, and what fits in memory on a GPU."""
    activations = _saved_bytes(model, blank) * multiplicity
    if blank.device.type == "cuda":
        # At worst a record holds activations, their gradients, a workspace as large, and a dense gradient.
        per_record = 3 * activations + sum(p.nbytes for p in model.parameters() if p.requires_grad)
        size = min(_CUDA_MAX_BATCH, _memory(blank.device) // 2 // per_record)
    else:
        low, high = (math.ceil(bound / multiplicity) for bound in _CPU_BATCH_RANGE)
        size = min(high, max(low, _CPU_ACTIVATION_BYTES // activations))
    return 1 << max(0, size.bit_length() - 1)


def _saved_bytes(model: nn.Module, blank: Tensor) -> int:
    """What autograd keeps for one image, weights aside."""
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(blank.clone().requires_grad_())
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    total = sum(tensor.nbytes for address, tensor in saved.items() if address not in weights)
    return max(total, blank.nbytes) // len(blank)


def _memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory
