"""Choices that depend on the device, so that users need not make them. None of them looks at private data."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dpadv.data import Split
from dpadv.devices import is_out_of_memory
from dpadv.gradients import map_examples
from dpadv.gradients.batching import physical_batch_size
from dpadv.training.footprint import records_within
from dpadv.training.recipe import Recipe

_MAX_IMAGES = 16384
# For a step's tensors, which take up about a quarter more in the allocator's blocks. There must be room for that twice,
# while a new graph is checked against an ordinary step.
_MEMORY_SHARE = 0.32


class BatchTooLarge(MemoryError):
    """Memory ran out before the step changed anything, so it can be redone in smaller pieces."""


@contextmanager
def memory_guard() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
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


def trains_in_bf16(precision: str | None, device: torch.device) -> bool:
    """As the recipe says, and otherwise on a GPU that has it."""
    on_capable_gpu = device.type == "cuda" and has_native_bf16(device)
    if precision == "bf16" and device.type == "cuda" and not on_capable_gpu:
        raise ValueError(f"{torch.cuda.get_device_name(device)} has no bf16 arithmetic: use precision fp32")
    return precision == "bf16" if precision else on_capable_gpu


def kept_on(split: Split, device: torch.device) -> Split:
    """The split on the device, unless it would take over a quarter of its memory."""
    if device.type == "cuda" and isinstance(split.store, Tensor) and split.store.nbytes <= _memory(device) // 4:
        return split.to(device)
    return split


def records_per_batch(model: nn.Module, blank: Tensor, recipe: Recipe) -> int:
    """The size of a physical batch: what stays in cache on a CPU, and what fits in memory on a GPU."""
    with torch.no_grad():
        map_examples(model, model, [blank.unsqueeze(1)], None)  # the engine measures the activations as it goes
    if blank.is_cuda:
        records = records_within(_MEMORY_SHARE * _memory(blank.device), model, blank[0], recipe)
    else:
        records = physical_batch_size(model, blank) // recipe.multiplicity
    return max(1, min(records, _MAX_IMAGES // recipe.multiplicity))


def _memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory
