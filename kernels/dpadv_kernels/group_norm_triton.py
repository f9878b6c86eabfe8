"""The kernels of `group_norm.py`, on contiguous [N, pixels, C].

A program takes a few whole groups of one image. It reads them once for their sums and again, from the cache, to write
the result. A large image is shared between programs, and the two halves of the work are then two launches.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels.backend import OPTIONS, block_size, cdiv

# The share of an image depends on its size alone, so that no result depends on how many images there are.
_PIXELS_A_PROGRAM = 1024
_CHANNELS_A_PROGRAM = 32  # two 32-byte sectors of bf16
_TILE = 2048


class Layout(NamedTuple):
    pixels: int
    shares: int  # programs to an image's pixels
    channels: tl.constexpr
    group: tl.constexpr  # channels in a group
    width: tl.constexpr  # channels in a program
    span: tl.constexpr  # pixels in a program


def forward(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    out, statistics = torch.empty_like(x), x.new_empty((len(x), 2, x.shape[2]), dtype=torch.float32)
    affine = {"weight": _packed(weight), "bias": _packed(bias)}
    _launch(_forward_kernel, x, groups, out=out, statistics=statistics, eps=float(eps), **affine)
    return out, statistics


def backward(grad: Tensor, x: Tensor, statistics: Tensor, groups: int, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(x)
    return out, _launch(_backward_kernel, x, groups, out=out, grad=grad, statistics=statistics, weight=_packed(weight))


def _packed(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.detach().contiguous()


def _launch(kernel: Any, x: Tensor, groups: int, **arguments: Any) -> Tensor:
    """Run both halves of a kernel, and return the sums that the first took, [N, 2, C]."""
    batch, pixels, channels = x.shape
    group, shares = channels // groups, cdiv(pixels, _PIXELS_A_PROGRAM)
    width = min(max(_CHANNELS_A_PROGRAM // group, 1) * group, channels)
    layout = Layout(pixels, shares, *map(tl.constexpr, (channels, group, width, _PIXELS_A_PROGRAM)))
    block_c = block_size(width, 1, _TILE)
    block_s = block_size(pixels, 1, min(_TILE // block_c, _PIXELS_A_PROGRAM))
    arguments |= {"x": x, "layout": layout, "BLOCK_C": block_c, "BLOCK_S": block_s}
    launch = kernel[(batch * shares * cdiv(channels, width),)]
    sums = x.new_empty((batch, shares, 2, channels), dtype=torch.float32)
    with torch.cuda.device_of(x):
        launch(sums=sums, SUM=True, APPLY=shares == 1, **arguments, **OPTIONS)
        if shares > 1:
            sums = sums.sum(1, keepdim=True)
            launch(sums=sums, SUM=False, APPLY=True, **arguments, **OPTIONS)
    return sums.squeeze(1)


@triton.jit
def _locate(layout: Layout, BLOCK_C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's image, its share of the pixels, its channels, and which of those exist."""
    blocks = (layout.channels + layout.width - 1) // layout.width
    part, lane = tl.program_id(0) // blocks, tl.arange(0, BLOCK_C)
    c = tl.program_id(0) % blocks * layout.width + lane
    return (part // layout.shares).to(tl.int64), part % layout.shares, c, (lane < layout.width) & (c < layout.channels)


@triton.jit
def _tile(
    layout: Layout, image: tl.tensor, start: tl.tensor, c: tl.tensor, owned: tl.tensor, BLOCK_S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets of [BLOCK_S, BLOCK_C] entries from pixel `start` on, and which of them exist."""
    s = start + tl.arange(0, BLOCK_S)[:, None]
    return (image * layout.pixels + s) * layout.channels + c[None, :], (s < layout.pixels) & owned[None, :]


@triton.jit
def _group_sums(values: tl.tensor, layout: Layout, BLOCK_C: tl.constexpr) -> tl.tensor:
    """For each channel, the sum over its group. Lanes with no channel must hold 0."""
    if layout.group == layout.width:
        return tl.zeros_like(values) + tl.sum(values)
    else:
        group = tl.arange(0, BLOCK_C) // layout.group
        return tl.sum(tl.where(group[:, None] == group[None, :], values[None, :], 0.0), 1)


@triton.jit
def _forward_kernel(
    out: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    layout: Layout,
    SUM: tl.constexpr,
    APPLY: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    image, share, c, owned = _locate(layout, BLOCK_C)
    first = share * layout.span
    last = tl.minimum(first + layout.span, layout.pixels)
    # Sums are taken about the mean of the image's first pixels, or a large mean would drown the variance.
    at, inside = _tile(layout, image, 0, c, owned, BLOCK_S)
    shift = _group_sums(tl.sum(tl.load(x + at, inside, 0.0).to(tl.float32), 0), layout, BLOCK_C)
    shift /= tl.minimum(layout.pixels, BLOCK_S) * layout.group
    if SUM:
        values, squares = tl.zeros((BLOCK_S, BLOCK_C), tl.float32), tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
        for start in range(first, last, BLOCK_S):
            at, inside = _tile(layout, image, start, c, owned, BLOCK_S)
            shifted = tl.where(inside, tl.load(x + at, inside, 0.0).to(tl.float32) - shift[None, :], 0.0)
            values += shifted
            squares += shifted * shifted
        total, sq_total = tl.sum(values, 0), tl.sum(squares, 0)
        sums += (image * layout.shares + share) * 2 * layout.channels + c
        tl.store(sums, total, owned)
        tl.store(sums + layout.channels, sq_total, owned)
    else:
        sums += image * 2 * layout.channels + c
        total, sq_total = tl.load(sums, owned, 0.0), tl.load(sums + layout.channels, owned, 0.0)
    if APPLY:
        offset = _group_sums(total, layout, BLOCK_C) / layout.group / layout.pixels
        variance = _group_sums(sq_total, layout, BLOCK_C) / layout.group / layout.pixels - offset * offset
        mean, gain = shift + offset, tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)
        statistics += image * 2 * layout.channels + c
        if share == 0:
            tl.store(statistics, mean, owned)
            tl.store(statistics + layout.channels, gain, owned)
        if weight is not None:
            gain *= tl.load(weight + c, owned, 0.0).to(tl.float32)
        level = tl.zeros_like(gain) if bias is None else tl.load(bias + c, owned, 0.0).to(tl.float32)
        for start in range(first, last, BLOCK_S):
            at, inside = _tile(layout, image, start, c, owned, BLOCK_S)
            centred = tl.load(x + at, inside, 0.0).to(tl.float32) - mean[None, :]
            tl.store(out + at, centred * gain[None, :] + level[None, :], inside)


@triton.jit
def _backward_kernel(
    out: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    layout: Layout,
    SUM: tl.constexpr,
    APPLY: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """The sums that the input's gradient needs are the image's weight and bias gradients."""
    image, share, c, owned = _locate(layout, BLOCK_C)
    first = share * layout.span
    last = tl.minimum(first + layout.span, layout.pixels)
    statistics += image * 2 * layout.channels + c
    mean, inverse = tl.load(statistics, owned, 0.0)[None, :], tl.load(statistics + layout.channels, owned, 0.0)[None, :]
    if SUM:
        products, grads = tl.zeros((BLOCK_S, BLOCK_C), tl.float32), tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
        for start in range(first, last, BLOCK_S):
            at, inside = _tile(layout, image, start, c, owned, BLOCK_S)
            g = tl.load(grad + at, inside, 0.0).to(tl.float32)
            products += g * ((tl.load(x + at, inside, 0.0).to(tl.float32) - mean) * inverse)
            grads += g
        weight_grad, bias_grad = tl.sum(products, 0), tl.sum(grads, 0)
        sums += (image * layout.shares + share) * 2 * layout.channels + c
        tl.store(sums, weight_grad, owned)
        tl.store(sums + layout.channels, bias_grad, owned)
    else:
        sums += image * 2 * layout.channels + c
        weight_grad, bias_grad = tl.load(sums, owned, 0.0), tl.load(sums + layout.channels, owned, 0.0)
    if APPLY:
        gain = tl.zeros_like(bias_grad) + 1 if weight is None else tl.load(weight + c, owned, 0.0).to(tl.float32)
        along = _group_sums(weight_grad * gain, layout, BLOCK_C)[None, :] / layout.group / layout.pixels
        flat = _group_sums(bias_grad * gain, layout, BLOCK_C)[None, :] / layout.group / layout.pixels
        for start in range(first, last, BLOCK_S):
            at, inside = _tile(layout, image, start, c, owned, BLOCK_S)
            g = tl.load(grad + at, inside, 0.0).to(tl.float32)
            normal = (tl.load(x + at, inside, 0.0).to(tl.float32) - mean) * inverse
            tl.store(out + at, (g * gain[None, :] - flat - normal * along) * inverse, inside)
