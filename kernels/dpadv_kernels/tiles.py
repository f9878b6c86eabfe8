"""How kernels read a pair: tiles of its [T, D] and [T, P] matrices, with patches gathered on the fly."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from dpadv_kernels.backend import INTERPRETED, Kernel, Value, block_size, cdiv, constant
from dpadv_kernels.pairs import Pair, gradient_rows

if TYPE_CHECKING:
    import triton.language as tl

# (tensor, width, channels, strides of example, group, row or view, and channel, then 7 numbers for each spatial axis)
Operand = tuple[Any, ...]
_FIRST_AXIS = 7
_AXIS_FIELDS = 7


def operands(pair: Pair) -> tuple[Operand, Operand]:
    """Describe a and g for `load_tile`.

    Images keep their size, so it is compiled in: divisions become multiplications, and loads are known to be
    aligned. A sequence's length and the batch size change from call to call, so they are not.
    """
    a, g, window = pair.a, gradient_rows(pair), pair.window
    fixed = constant if a.ndim > 4 else int
    channels = pair.weight_shape[1]
    group_stride = a.stride(2) * channels if pair.groups > 1 else 0
    row_stride = a.stride(1) if a.shape[1] > 1 else 0
    a_operand = [a, constant(pair.inputs), constant(channels), a.stride(0)]
    a_operand += map(fixed, (group_stride, row_stride, a.stride(2)))
    if window:
        for axis in reversed(range(a.ndim - 3)):
            a_operand += map(fixed, (a.shape[3 + axis], pair.g.shape[3 + axis], a.stride(3 + axis)))
            a_operand += (
                constant(x[axis]) for x in (window.kernel_size, window.stride, window.padding, window.dilation)
            )
    g_strides = (fixed(stride if size > 1 else 0) for size, stride in zip(g.shape[1:], g.stride()[1:], strict=True))
    return tuple(a_operand), (g, constant(pair.outputs), constant(pair.outputs), g.stride(0), *g_strides)


def is_half(pair: Pair) -> bool:
    """Say whether the tensor cores can take both operands as they are."""
    return pair.a.dtype == pair.g.dtype and pair.a.dtype in (torch.bfloat16, torch.float16)


def product_tiling(pair: Pair, rows: int, half: bool) -> tuple[int, dict[str, Any]]:
    """Return the number of tiles in one example's gradient, and the launch constants for products over `rows` rows.

    Tiles are [D, P], because Hopper's matrix instruction needs 64 rows and D is seldom smaller, while P often is.
    """
    large = half and is_aligned(pair)  # Anything else would spill registers.
    largest = 128 if large else 64
    block_d, block_p = block_size(pair.inputs, 64, largest), block_size(pair.outputs, 16, largest)
    tiles = pair.groups * cdiv(pair.inputs, block_d) * cdiv(pair.outputs, block_p)
    return tiles, {
        "BLOCK_D": block_d,
        "BLOCK_P": block_p,
        "BLOCK_T": block_size(rows, 16, 64 if large and rows % 64 == 0 else 32),
        "num_warps": block_d // 16,
        "num_stages": 3,
    }


def is_aligned(pair: Pair) -> bool:
    """Say whether rows can be loaded 16 bytes at a time. If not, each element takes registers for its own address."""
    return all(
        x.stride(2) == 1
        and x.shape[2] // pair.groups % 8 == 0
        and x.data_ptr() % 16 == 0
        and all(x.stride(dim) % 16 == 0 for dim in range(x.ndim) if dim == 0 or (dim != 2 and x.shape[dim] > 1))
        for x in (pair.a, pair.g)
    )


@Kernel
def load_tile(x: Value, example: Value, group: Value, row: Value, column: Value, wanted: Value) -> Value:
    """Load [rows, columns] of an operand, with zeros for padding and for rows that are not wanted.

    `example` is a scalar, or has one entry per row.
    """
    inside = wanted[:, None] & (column < x[1])[None, :]
    row_offset = example.to(tl.int64) * x[3] + group.to(tl.int64) * x[4]
    if len(x) == _FIRST_AXIS:
        column_offset = column.to(tl.int64) * x[6]
    else:
        column_offset = (column % x[2]).to(tl.int64) * x[6]
        column //= x[2]
        for at in tl.static_range(_FIRST_AXIS, len(x), _AXIS_FIELDS):
            size, positions, stride, kernel = x[at], x[at + 1], x[at + 2], x[at + 3]
            corner = row % positions * x[at + 4] - x[at + 5]
            shift = column % kernel * x[at + 6]
            if x[at + 5] != 0:
                pixel = corner[:, None] + shift[None, :]
                inside &= (pixel >= 0) & (pixel < size)
            row_offset += corner.to(tl.int64) * stride
            column_offset += shift.to(tl.int64) * stride
            row //= positions
            column //= kernel
    row_offset += row.to(tl.int64) * x[5]
    return tl.load(x[0] + row_offset[:, None] + column_offset[None, :], inside, 0.0)


@Kernel
def multiply(left: Value, right: Value, total: Value) -> Value:
    """Return total + left @ right on the tensor cores, without rounding the operands to TF32."""
    # The interpreter's bf16 arithmetic is wrong. Products of 16-bit values are exact in fp32, so it loses nothing.
    if INTERPRETED or left.dtype != right.dtype or left.dtype == tl.float32:
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="tf32x3")
    else:
        total = tl.dot(left, right, total)
    return total


@Kernel
def locate_tile(a: Value, g: Value, tile: Value, BLOCK_D: tl.constexpr, BLOCK_P: tl.constexpr) -> Value:
    """Return a gradient tile's group, its columns of a, and its columns of g."""
    across = (a[1] + BLOCK_D - 1) // BLOCK_D
    down = (g[1] + BLOCK_P - 1) // BLOCK_P
    d = tile % across * BLOCK_D + tl.arange(0, BLOCK_D)
    p = tile // across % down * BLOCK_P + tl.arange(0, BLOCK_P)
    return tile // (across * down), d, p


@Kernel
def tile_addresses(out: Value, a: Value, g: Value, matrix: Value, d: Value, p: Value) -> Value:
    """Return where a [D, P] tile lies in a contiguous stack of [P, D] matrices, and which of it exists."""
    rows = matrix.to(tl.int64) * g[1] + p
    return out + rows[None, :] * a[1] + d[:, None], (d < a[1])[:, None] & (p < g[1])[None, :]
