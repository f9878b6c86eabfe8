"""How kernels read a pair: tiles of its [T, D] and [T, P] matrices, with patches gathered on the fly."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels.backend import block_size, cdiv
from dpadv_kernels.pairs import Pair, gradient_rows

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_constant = functools.cache(tl.constexpr)


class Axis(NamedTuple):
    """One spatial axis of a convolution's input."""

    size: Any
    positions: Any  # The size of the output.
    pixel_stride: Any  # In memory. `step` is the convolution's stride.
    kernel: tl.constexpr
    step: tl.constexpr
    padding: tl.constexpr
    dilation: tl.constexpr


class Operand(NamedTuple):
    """One side of a pair, as a [T, width] matrix for each example and group."""

    data: Tensor
    width: tl.constexpr
    channels: tl.constexpr
    example_stride: int
    group_stride: Any
    row_stride: Any  # With axes, the stride between an example's views.
    channel_stride: Any
    axes: tuple[Axis, ...]  # Innermost first; none unless patches are gathered.
    to_tf32: tl.constexpr  # Rounding is part of loading, so that every kernel sees the same values.


def operands(pair: Pair, tf32: bool) -> tuple[Operand, Operand]:
    """Describe a and g for `load_tile`.

    Images keep their size, so it is compiled in: divisions become multiplications, and loads are known to be
    aligned. A sequence's length and the batch size change from call to call, so they are not.
    """
    a, g, window = pair.a, gradient_rows(pair), pair.window
    fixed: Any = _constant if a.ndim > 4 else int
    channels = pair.weight_shape[1]
    axes = [
        Axis(
            size=fixed(a.shape[3 + i]),
            positions=fixed(pair.g.shape[3 + i]),
            pixel_stride=fixed(a.stride(3 + i)),
            kernel=_constant(window.kernel_size[i]),
            step=_constant(window.stride[i]),
            padding=_constant(window.padding[i]),
            dilation=_constant(window.dilation[i]),
        )
        for i in reversed(range(a.ndim - 3))
        if window
    ]
    inputs = Operand(
        data=a,
        width=_constant(pair.inputs),
        channels=_constant(channels),
        example_stride=a.stride(0),
        group_stride=fixed(a.stride(2) * channels if pair.groups > 1 else 0),
        row_stride=fixed(a.stride(1) if a.shape[1] > 1 else 0),
        channel_stride=fixed(a.stride(2)),
        axes=tuple(axes),
        to_tf32=_constant(int(tf32 and a.dtype == torch.float32)),
    )
    gradients = Operand(
        data=g,
        width=_constant(pair.outputs),
        channels=_constant(pair.outputs),
        example_stride=g.stride(0),
        group_stride=fixed(g.stride(1) if pair.groups > 1 else 0),
        row_stride=fixed(g.stride(2) if pair.rows > 1 else 0),
        channel_stride=fixed(g.stride(3) if pair.outputs > 1 else 0),
        axes=(),
        to_tf32=_constant(int(tf32 and g.dtype == torch.float32)),
    )
    return inputs, gradients


def precision_of(pair: Pair, tf32: bool) -> str:
    """Name the cheapest way for `multiply` to take the loaded operands as they are. 16-bit values fit TF32."""
    if pair.a.dtype == pair.g.dtype and pair.a.dtype in (torch.bfloat16, torch.float16):
        return "half"
    return "tf32" if tf32 or torch.float32 not in (pair.a.dtype, pair.g.dtype) else "tf32x3"


def is_aligned(pair: Pair) -> bool:
    """Say whether rows can be loaded 16 bytes at a time. If not, each element takes registers for its own address."""
    return all(
        x.stride(2) == 1
        and x.shape[2] // pair.groups % 8 == 0
        and x.data_ptr() % 16 == 0
        and all(x.stride(dim) % 16 == 0 for dim in range(x.ndim) if dim == 0 or (dim != 2 and x.shape[dim] > 1))
        for x in (pair.a, pair.g)
    )


def layer_key(pair: Pair, precision: str, aligned: bool) -> Hashable:
    """What the best config depends on. Sequences of about the same length share one."""
    return pair.weight_shape, pair.window, (pair.rows - 1).bit_length(), pair.a.dtype, pair.g.dtype, precision, aligned


def rows_per_step(rows: int, large: bool) -> int:
    """Return BLOCK_T. It is never tuned: it sets the order of a gradient's sum, which norm and sum must share."""
    return block_size(rows, 16, 64 if large and rows % 64 == 0 else 32)


@functools.cache
def product_configs(inputs: int, outputs: int, large: bool) -> tuple[triton.Config, ...]:
    """Return the [D, P] tiles to try for gᵀa, the default first. Only aligned 16-bit operands leave room for `large`.

    D comes first because Hopper's matrix instruction needs 64 rows, and D is seldom smaller while P often is. Every
    config gives 16 rows to a warp and at least 64 to a tile, so that all of them multiply with the same instruction.
    """
    limits = [(128, 128, 3), (128, 64, 4), (64, 64, 4)] if large else [(64, 64, 3), (64, 64, 4), (64, 32, 3)]
    tiles = [(block_size(inputs, 64, d), block_size(outputs, 16, p), stages) for d, p, stages in limits]
    return tuple(
        triton.Config({"BLOCK_D": d, "BLOCK_P": p}, num_warps=d // 16, num_stages=stages)
        for d, p, stages in dict.fromkeys(tiles)
    )


def count_tiles(pair: Pair, constants: dict[str, Any]) -> int:
    """Return the number of tiles in one example's gradient."""
    return pair.groups * cdiv(pair.inputs, constants["BLOCK_D"]) * cdiv(pair.outputs, constants["BLOCK_P"])


@triton.jit
def load_tile(
    x: Operand, example: tl.tensor, group: tl.tensor, row: tl.tensor, column: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Load [rows, columns] of an operand, with zeros for padding and for rows that are not wanted.

    `example` is a scalar, or has one entry per row.
    """
    inside = wanted[:, None] & (column < x.width)[None, :]
    row_offset = example.to(tl.int64) * x.example_stride + group.to(tl.int64) * x.group_stride
    if len(x.axes) == 0:
        column_offset = column.to(tl.int64) * x.channel_stride
    else:
        column_offset = (column % x.channels).to(tl.int64) * x.channel_stride
        column //= x.channels
        for i in tl.static_range(len(x.axes)):
            axis = x.axes[i]
            corner = row % axis.positions * axis.step - axis.padding
            shift = column % axis.kernel * axis.dilation
            if axis.padding != 0:
                pixel = corner[:, None] + shift[None, :]
                inside &= (pixel >= 0) & (pixel < axis.size)
            row_offset += corner.to(tl.int64) * axis.pixel_stride
            column_offset += shift.to(tl.int64) * axis.pixel_stride
            row //= axis.positions
            column //= axis.kernel
    row_offset += row.to(tl.int64) * x.row_stride
    tile = tl.load(x.data + row_offset[:, None] + column_offset[None, :], inside, 0.0)
    if x.to_tf32:
        tile = round_to_tf32(tile)
    return tile


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to 11 significant bits, with ties away from zero. The carry would turn a GPU's NaN into 0."""
    bits = tl.add(x.to(tl.int32, bitcast=True), 0x1000, sanitize_overflow=False) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return total + left @ right on the tensor cores, in the way that `precision_of` named."""
    if PRECISION != "half":
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision=PRECISION)
    elif INTERPRETED:  # Its bf16 arithmetic is wrong. Products of 16-bit values are exact in fp32, so nothing is lost.
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def locate_tile(
    a: Operand, g: Operand, groups: tl.tensor, BLOCK_D: tl.constexpr, BLOCK_P: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Programs cover one gradient after another. Return the number of those, then this program's gradient, group,
    columns of a, and columns of g.
    """
    across = (a.width + BLOCK_D - 1) // BLOCK_D
    down = (g.width + BLOCK_P - 1) // BLOCK_P
    d = tl.program_id(0) % across * BLOCK_D + tl.arange(0, BLOCK_D)
    p = tl.program_id(0) // across % down * BLOCK_P + tl.arange(0, BLOCK_P)
    matrix = tl.program_id(0) // (across * down)
    return tl.num_programs(0) // (across * down * groups), matrix // groups, matrix % groups, d, p


@triton.jit
def tile_addresses(
    out: tl.tensor, a: Operand, g: Operand, matrix: tl.tensor, d: tl.tensor, p: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return where a [D, P] tile lies in a contiguous stack of [P, D] matrices, and which of it exists."""
    rows = matrix.to(tl.int64) * g.width + p
    return out + rows[None, :] * a.width + d[:, None], (d < a.width)[:, None] & (p < g.width)[None, :]
