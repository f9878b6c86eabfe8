"""Pointer tables, through which one launch works on many tensors.

A table of n tensors holds each one's first program, then each one's row of addresses and sizes.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor


def make_table(programs: Sequence[int], rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Return the table for tensors that take `programs[i]` programs each. The host does not wait for the copy."""
    entries = (*itertools.accumulate(programs[:-1], initial=0), *itertools.chain.from_iterable(rows))
    if device.type != "cuda":
        return torch.tensor(entries, device=device)
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            # Each replay reads the pinned memory again. PyTorch never hands out a block that a capture copied from.
            return _pinned(entries).to(device, non_blocking=True)
        return _uploaded(entries, torch.cuda.current_stream())


def _pinned(entries: tuple[int, ...]) -> Tensor:
    return torch.tensor(entries, device="cpu", pin_memory=True)


@functools.lru_cache(maxsize=64)
def _uploaded(entries: tuple[int, ...], stream: torch.cuda.Stream) -> Tensor:
    """Training reuses its addresses from step to step, so most tables are on the device already."""
    return _pinned(entries).to(stream.device, non_blocking=True)


@triton.jit
def find_row(
    table: tl.tensor, count: tl.tensor, program: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the row of the tensor that owns a program, and the program's rank among that tensor's."""
    owner = -1
    for start in range(0, count, 128):
        i = start + tl.arange(0, 128)
        first = tl.load(table + i, i < count, 0)
        owner += tl.sum(((i < count) & (first <= program)).to(tl.int32))
    return table + count + owner * COLUMNS, program - tl.load(table + owner)
