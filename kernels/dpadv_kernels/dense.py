"""Norms and weighted sums of materialised per-example gradients, for all parameters at once."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from dpadv_kernels.backend import ENOUGH_PROGRAMS, Kernel, Value, cdiv, uses_triton
from dpadv_kernels.layout import flat_rows, memory_order
from dpadv_kernels.precision import drop_rows, full_precision, result_dtype, sum_of_squares
from dpadv_kernels.table import find_row, make_table

if TYPE_CHECKING:
    import triton.language as tl


def dense_sq_norms(grads: Sequence[Tensor]) -> Tensor:
    """Return [len(grads), B]: the squared norm of each row of each [B, ...] tensor."""
    if not grads:
        return torch.zeros(0, 0)
    _check_batch(grads)
    rows = [flat_rows(grad.detach()) for grad in grads]
    if uses_triton(*rows):
        return _sq_norms_triton(rows)
    dtype = result_dtype(*rows)
    return torch.stack([sum_of_squares(row, dtype) for row in rows])


def dense_weighted_sum(grads: Sequence[Tensor], factors: Tensor, out: Sequence[Tensor]) -> None:
    """Add Σ_b factors[b] × grads[i][b] to out[i]; factors is [B] or [len(grads), B].

    A factor of 0 adds exactly 0, whatever its row holds.
    """
    if not grads:
        return
    batch = _check_batch(grads)
    if factors.shape not in ((batch,), (len(grads), batch)):
        raise ValueError(f"Got factors {list(factors.shape)}; expected {[batch]} or {[len(grads), batch]}.")
    for grad, total in zip(grads, out, strict=True):
        if grad.shape[1:] != total.shape:
            raise ValueError(f"Gradients {list(grad.shape)} cannot be summed into {list(total.shape)}.")
    if batch == 0:
        return
    add = _sum_triton if uses_triton(factors, *grads, *out) else _sum_torch
    with torch.no_grad():
        add(grads, factors.expand(len(grads), batch), out)


def _check_batch(grads: Sequence[Tensor]) -> int:
    kinds = {(grad.shape[0], grad.device) for grad in grads}
    if len(kinds) > 1:
        raise ValueError(f"All gradients need the same batch size and device; found {kinds}.")
    return grads[0].shape[0]


def _sum_torch(grads: Sequence[Tensor], factors: Tensor, out: Sequence[Tensor]) -> None:
    # A dropped example may hold inf, and 0 × inf is NaN. So a kept one is read in its place, with the factor 0.
    kept = factors != 0
    any_kept, a_kept_one = kept.max(1, keepdim=True)
    sources = torch.where(kept, torch.arange(factors.shape[1], device=factors.device), a_kept_one)
    with full_precision(factors.device):
        for i, (grad, total) in enumerate(zip(grads, out, strict=True)):
            target = total if grad.is_contiguous() else total.permute([dim - 1 for dim in memory_order(grad, 1)[1:]])
            rows, weights = flat_rows(grad).to(total.dtype), factors[i].to(total.dtype)
            if rows.device.type == "cpu" and rows.numel():
                target += _weighted_rows(rows, sources[i], weights).where(any_kept[i], 0).view(target.shape)
            else:
                target += (weights @ drop_rows(rows, weights)).view(target.shape)


def _weighted_rows(rows: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Return Σ_b weights[b] × rows[sources[b]]. On a CPU this is as fast as `weights @ rows`, and copies nothing."""
    # Each thread takes whole bags.
    starts = torch.arange(0, len(rows), cdiv(len(rows), torch.get_num_threads()))
    bags = F.embedding_bag(sources, rows, starts, mode="sum", per_sample_weights=weights.contiguous())
    return bags.sum(0) if len(bags) > 1 else bags


_CHUNK = 16384  # Elements for each program of the norms.
_BLOCK = 2048


def _sq_norms_triton(rows: Sequence[Tensor]) -> Tensor:
    """Reduce chunks of every row in one pass over the data (one for each dtype), then add up each row's chunks."""
    batch, device = len(rows[0]), rows[0].device
    rows = [_without_gaps(row) for row in rows]
    chunks = [cdiv(row.shape[1], _CHUNK) for row in rows]
    firsts = list(itertools.accumulate(chunks, initial=0))
    parts = rows[0].new_empty((batch, firsts[-1]), dtype=torch.float32)
    for members in _by_dtype(rows):
        programs = [chunks[i] * batch for i in members]
        entries = [(rows[i].data_ptr(), rows[i].stride(0), rows[i].shape[1], firsts[i]) for i in members]
        table = make_table(programs, entries, device)
        _chunk_squares_kernel.launch(sum(programs), parts, table, len(members), _element(rows[members[0]]), firsts[-1])
    out = parts.new_empty((len(rows), batch))
    _add_chunks_kernel.launch(out.numel(), out, parts, make_table([*chunks, 0], [], device), batch, firsts[-1])
    return out


def _without_gaps(row: Tensor) -> Tensor:
    """Threads are laid along a row, so that their loads merge, only if the compiler knows that its stride is 1."""
    return row if row.stride(1) == 1 else row.contiguous()


def _by_dtype(tensors: Sequence[Tensor]) -> list[list[int]]:
    members: dict[torch.dtype, list[int]] = {}
    for i, tensor in enumerate(tensors):
        members.setdefault(tensor.dtype, []).append(i)
    return list(members.values())


def _element(like: Tensor) -> Tensor:
    """Return a tensor that tells a kernel what type the table's addresses point to."""
    return like.new_empty(1)


@Kernel
def _chunk_squares_kernel(parts: Value, table: Value, count: Value, element: Value, all_chunks: Value) -> None:
    entry, rank = find_row(table, count, tl.program_id(0), 4)
    width = tl.load(entry + 2)
    chunks = tl.cdiv(width, _CHUNK)
    example, chunk = rank // chunks, rank % chunks
    row = tl.load(entry).to(element.dtype) + example * tl.load(entry + 1) + chunk * _CHUNK
    length = tl.minimum(width - chunk * _CHUNK, _CHUNK).to(tl.int32)
    squares = tl.zeros((_BLOCK,), tl.float32)
    for start in range(0, length, _BLOCK):
        i = start + tl.arange(0, _BLOCK)
        values = tl.load(row + i, i < length, 0.0).to(tl.float32)
        squares += values * values
    tl.store(parts + example * all_chunks + tl.load(entry + 3) + chunk, tl.sum(squares))


@Kernel
def _add_chunks_kernel(out: Value, parts: Value, firsts: Value, batch: Value, all_chunks: Value) -> None:
    tensor, example = tl.program_id(0) // batch, tl.program_id(0) % batch
    first = tl.load(firsts + tensor)
    total = sum_run(parts + example.to(tl.int64) * all_chunks + first, tl.load(firsts + tensor + 1) - first)
    tl.store(out + tl.program_id(0), total)


@Kernel
def sum_run(values: Value, count: Value) -> Value:
    total = tl.zeros((512,), tl.float32)
    for start in range(0, count, 512):
        i = start + tl.arange(0, 512)
        total += tl.load(values + i, i < count, 0.0)
    return tl.sum(total)


def _sum_triton(grads: Sequence[Tensor], factors: Tensor, out: Sequence[Tensor]) -> None:
    factors = factors.float()
    rows = [_without_gaps(flat_rows(grad)) for grad in grads]
    # Narrow blocks that each take many examples at once, if wide ones would leave the device idle.
    block_n = 256 if sum(row.shape[1] for row in rows) >= 256 * ENOUGH_PROGRAMS else 32
    for members in _by_dtype(rows):
        programs, entries = [], []
        for i in members:
            scatter = _scatter(out[i].shape, tuple(memory_order(grads[i], 1)), out[i].stride())
            if scatter is None or out[i].dtype != torch.float32:
                _sum_torch([grads[i]], factors[i : i + 1], [out[i]])
                continue
            programs.append(cdiv(rows[i].shape[1], block_n))
            source = (rows[i].data_ptr(), rows[i].stride(0), rows[i].shape[1])
            entries.append((*source, i * factors.stride(0), out[i].data_ptr(), *scatter))
        table = make_table(programs, entries, factors.device)
        arguments = (table, len(entries), _element(rows[members[0]]), factors, factors.stride(1), factors.shape[1])
        _weighted_sum_kernel.launch(sum(programs), *arguments, _BLOCK // block_n, block_n)
    torch.autograd.graph.increment_version(out)


@functools.lru_cache(maxsize=1024)
def _scatter(shape: tuple[int, ...], order: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """Map a row's index to an offset in the sum, as (size, stride, size, stride, stride) from the inside out.

    Three levels cover any mix of contiguous and channels-last. Returns None if they do not suffice.
    """
    levels: list[list[int]] = []
    for dim in reversed(order[1:]):
        size, stride = shape[dim - 1], strides[dim - 1]
        if levels and stride == levels[-1][0] * levels[-1][1]:
            levels[-1][0] *= size
        elif size != 1:
            levels.append([size, stride])
    if len(levels) > 3:
        return None
    inner, middle, outer = levels + [[1, 0]] * (3 - len(levels))
    return (*inner, *middle, outer[1])


@Kernel
def _weighted_sum_kernel(
    table: Value,
    count: Value,
    element: Value,
    factors: Value,
    factor_stride: Value,
    batch: Value,
    BLOCK_B: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    entry, rank = find_row(table, count, tl.program_id(0), 10)
    n = rank * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = n < tl.load(entry + 2)
    columns = tl.load(entry).to(element.dtype) + n
    row_stride = tl.load(entry + 1)
    factors += tl.load(entry + 3)
    total = tl.zeros((BLOCK_B, BLOCK_N), tl.float32)
    for start in range(0, batch, BLOCK_B):
        b = (start + tl.arange(0, BLOCK_B)).to(tl.int64)[:, None]
        factor = tl.load(factors + b * factor_stride, b < batch, 0.0)
        values = tl.load(columns[None, :] + b * row_stride, (b < batch) & inside[None, :], 0.0).to(tl.float32)
        total += tl.where(factor != 0, factor * values, 0.0)
    inner, middle = tl.load(entry + 5), tl.load(entry + 7)
    out = tl.load(entry + 4).to(tl.pointer_type(tl.float32)) + n % inner * tl.load(entry + 6)
    out += n // inner % middle * tl.load(entry + 8) + n // inner // middle * tl.load(entry + 9)
    tl.store(out, tl.load(out, inside, 0.0) + tl.sum(total, 0), inside)
