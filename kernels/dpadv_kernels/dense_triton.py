"""The kernels of `dense.py`. Each takes all the tensors of one dtype in one launch, through a pointer table."""

import functools
import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels.backend import ENOUGH_PROGRAMS, OPTIONS, cdiv
from dpadv_kernels.layout import flat_rows, memory_order
from dpadv_kernels.table_triton import find_row, make_table

_CHUNK = 16384  # Elements for each program of the norms.
_BLOCK = 2048
_ELEMENTS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

# A row of either table starts with what `_source` returns. The norms' then has one column more, and the sum's seven.
_ADDRESS, _ROW_STRIDE, _WIDTH, _ALIGNED = map(tl.constexpr, range(4))
_FIRST_CHUNK, _NORM_COLUMNS = map(tl.constexpr, range(4, 6))
_FACTORS, _OUT, _INNER, _INNER_STRIDE, _MIDDLE, _MIDDLE_STRIDE, _OUTER_STRIDE, _SUM_COLUMNS = map(
    tl.constexpr, range(4, 12)
)


def _readable(rows: Tensor) -> Tensor:
    """Threads are laid along a row, so that their loads merge, only if the compiler knows that its stride is 1."""
    rows = rows if rows.dtype in _ELEMENTS else rows.float()
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _source(rows: Tensor) -> tuple[int, ...]:
    address, stride, width, size = rows.data_ptr(), rows.stride(0), rows.shape[1], rows.element_size()
    return address, stride, width, int(address % 16 == stride * size % 16 == width * size % 16 == 0)


def _by_dtype(tensors: Sequence[Tensor]) -> dict[torch.dtype, list[int]]:
    members: dict[torch.dtype, list[int]] = {}
    for i, tensor in enumerate(tensors):
        members.setdefault(tensor.dtype, []).append(i)
    return members


@triton.jit
def _read_source(entry: tl.tensor, ELEMENT: tl.constexpr, ALIGNED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return a tensor's address, row stride and width."""
    data = tl.load(entry + _ADDRESS).to(tl.pointer_type(ELEMENT))
    stride, width = tl.load(entry + _ROW_STRIDE), tl.load(entry + _WIDTH)
    if ALIGNED:
        # This changes no value. It shows the compiler that a thread can load 16 bytes at once.
        VECTOR: tl.constexpr = 128 // ELEMENT.primitive_bitwidth
        data, stride, width = tl.multiple_of(data, 16), stride // VECTOR * VECTOR, width // VECTOR * VECTOR
    return data, stride, width


def sq_norms(rows: Sequence[Tensor]) -> Tensor:
    """Reduce chunks of every row in one pass over the data, then add up each row's chunks."""
    batch, device = len(rows[0]), rows[0].device
    rows = [_readable(row) for row in rows]
    chunks = [cdiv(row.shape[1], _CHUNK) for row in rows]
    firsts = list(itertools.accumulate(chunks, initial=0))
    parts = rows[0].new_empty((batch, firsts[-1]), dtype=torch.float32)
    out = parts.new_empty((len(rows), batch))
    with torch.cuda.device_of(out):
        for dtype, members in _by_dtype(rows).items():
            programs = [chunks[i] * batch for i in members]
            _chunk_squares_kernel[(sum(programs),)](
                parts=parts,
                table=make_table(programs, [(*_source(rows[i]), firsts[i]) for i in members], device),
                count=len(members),
                all_chunks=firsts[-1],
                ELEMENT=_ELEMENTS[dtype],
                CHUNK=_CHUNK,
                BLOCK=_BLOCK,
                **OPTIONS,
            )
        _add_chunks_kernel[(out.numel(),)](
            out=out,
            parts=parts,
            firsts=make_table([*chunks, 0], [], device),
            batch=batch,
            all_chunks=firsts[-1],
            **OPTIONS,
        )
    return out


@triton.jit(do_not_specialize=["count", "all_chunks"])
def _chunk_squares_kernel(
    parts: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    all_chunks: tl.tensor,
    ELEMENT: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry, rank = find_row(table, count, tl.program_id(0), _NORM_COLUMNS)
    chunks = tl.cdiv(tl.load(entry + _WIDTH), CHUNK)
    example, chunk = rank // chunks, rank % chunks
    if tl.load(entry + _ALIGNED) != 0:
        total = _chunk_squares(entry, example, chunk * CHUNK, ELEMENT, CHUNK, BLOCK, ALIGNED=True)
    else:
        total = _chunk_squares(entry, example, chunk * CHUNK, ELEMENT, CHUNK, BLOCK, ALIGNED=False)
    tl.store(parts + example * all_chunks + tl.load(entry + _FIRST_CHUNK) + chunk, total)


@triton.jit
def _chunk_squares(
    entry: tl.tensor,
    example: tl.tensor,
    first: tl.tensor,
    ELEMENT: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    data, stride, width = _read_source(entry, ELEMENT, ALIGNED)
    data += example * stride + first
    length = tl.minimum(width - first, CHUNK).to(tl.int32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = tl.load(data + i, i < length, 0.0).to(tl.float32)
        squares += values * values
    return tl.sum(squares)


@triton.jit(do_not_specialize=["batch", "all_chunks"])
def _add_chunks_kernel(
    out: tl.tensor, parts: tl.tensor, firsts: tl.tensor, batch: tl.tensor, all_chunks: tl.tensor
) -> None:
    tensor, example = tl.program_id(0) // batch, tl.program_id(0) % batch
    first = tl.load(firsts + tensor)
    total = sum_run(parts + example.to(tl.int64) * all_chunks + first, tl.load(firsts + tensor + 1) - first)
    tl.store(out + tl.program_id(0), total)


@triton.jit
def sum_run(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.zeros((512,), tl.float32)
    for start in range(0, count, 512):
        i = start + tl.arange(0, 512)
        total += tl.load(values + i, i < count, 0.0)
    return tl.sum(total)


def weighted_sum(grads: Sequence[Tensor], factors: Tensor, out: Sequence[Tensor]) -> list[int]:
    """Add into the sums that the kernel can address, and return the indices of the others."""
    factors = factors.float()
    rows = [_readable(flat_rows(grad)) for grad in grads]
    # Narrow blocks that each take many examples at once, if wide ones would leave the device idle.
    block_n = 256 if sum(row.shape[1] for row in rows) >= 256 * ENOUGH_PROGRAMS else 32
    left_out = []
    for dtype, members in _by_dtype(rows).items():
        programs, entries = [], []
        for i in members:
            scatter = _scatter(out[i].shape, tuple(memory_order(grads[i], 1)), out[i].stride())
            if scatter is None or out[i].dtype != torch.float32:
                left_out.append(i)
            else:
                programs.append(cdiv(rows[i].shape[1], block_n))
                entries.append((*_source(rows[i]), i * factors.stride(0), out[i].data_ptr(), *scatter))
        with torch.cuda.device_of(factors):
            _weighted_sum_kernel[(sum(programs),)](
                table=make_table(programs, entries, factors.device),
                count=len(entries),
                factors=factors,
                factor_stride=factors.stride(1),
                batch=factors.shape[1],
                ELEMENT=_ELEMENTS[dtype],
                BLOCK_B=_BLOCK // block_n,
                BLOCK_N=block_n,
                **OPTIONS,
            )
    torch.autograd.graph.increment_version(out)
    return left_out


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


@triton.jit(do_not_specialize=["count", "batch"])
def _weighted_sum_kernel(
    table: tl.tensor,
    count: tl.tensor,
    factors: tl.tensor,
    factor_stride: tl.tensor,
    batch: tl.tensor,
    ELEMENT: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    entry, rank = find_row(table, count, tl.program_id(0), _SUM_COLUMNS)
    n = rank * BLOCK_N + tl.arange(0, BLOCK_N)
    factors += tl.load(entry + _FACTORS)
    if tl.load(entry + _ALIGNED) != 0:
        total = _weighted_columns(entry, n, factors, factor_stride, batch, ELEMENT, BLOCK_B, ALIGNED=True)
    else:
        total = _weighted_columns(entry, n, factors, factor_stride, batch, ELEMENT, BLOCK_B, ALIGNED=False)
    inner, middle = tl.load(entry + _INNER), tl.load(entry + _MIDDLE)
    out = tl.load(entry + _OUT).to(tl.pointer_type(tl.float32)) + n % inner * tl.load(entry + _INNER_STRIDE)
    out += n // inner % middle * tl.load(entry + _MIDDLE_STRIDE) + n // inner // middle * tl.load(entry + _OUTER_STRIDE)
    inside = n < tl.load(entry + _WIDTH)
    tl.store(out, tl.load(out, inside, 0.0) + total, inside)


@triton.jit
def _weighted_columns(
    entry: tl.tensor,
    n: tl.tensor,
    factors: tl.tensor,
    factor_stride: tl.tensor,
    batch: tl.tensor,
    ELEMENT: tl.constexpr,
    BLOCK_B: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    data, stride, width = _read_source(entry, ELEMENT, ALIGNED)
    total = tl.zeros((BLOCK_B, n.shape[0]), tl.float32)
    for start in range(0, batch, BLOCK_B):
        b = (start + tl.arange(0, BLOCK_B)).to(tl.int64)[:, None]
        factor = tl.load(factors + b * factor_stride, b < batch, 0.0)
        values = tl.load(data + b * stride + n[None, :], (b < batch) & (n < width)[None, :], 0.0).to(tl.float32)
        total += tl.where(factor != 0, factor * values, 0.0)
    return tl.sum(total, 0)
