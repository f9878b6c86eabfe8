"""A pair (a, g, window): a layer's inputs and output gradients, whose products are per-example weight gradients.

Every pair is read as matrices. For each example and group there are T rows: a row of `a` is the D inputs that one
output position saw, and a row of `g` is the P gradients at that position. The weight gradient is gᵀa, [P, D].
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution with 1 to 3 spatial dimensions and symmetric zero padding.

    The fields are those of `torch.nn.Conv2d`, with one entry for each spatial dimension. Impossible ones are refused.

    Example:
        >>> Window(kernel_size=(3, 3), stride=(2, 2), padding=(1, 1), dilation=(1, 1)).output_size((32, 32))
        (16, 16)
    """

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1

    def __post_init__(self) -> None:
        ranks = {len(self.kernel_size), len(self.stride), len(self.padding), len(self.dilation)}
        if ranks not in ({1}, {2}, {3}):
            raise ValueError(f"{self} needs one entry per spatial dimension (1 to 3) in each of its tuples.")
        if min(*self.kernel_size, *self.stride, *self.dilation, self.groups) < 1 or min(self.padding) < 0:
            raise ValueError(f"{self} needs padding of at least 0, and all else at least 1.")

    def output_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(size, self.kernel_size, self.stride, self.padding, self.dilation, strict=True)
        return tuple((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes)


@dataclass(frozen=True)
class Pair:
    a: Tensor
    g: Tensor
    window: Window | None
    batch: int
    groups: int
    rows: int  # T
    inputs: int  # D, ordered (*kernel, channel)
    outputs: int  # P
    weight_shape: tuple[int, ...]

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.rows, self.inputs, self.outputs)


def make_pair(a: Tensor, g: Tensor, window: Window | None) -> Pair:
    """Check that the shapes fit each other: the kernels trust them, and would read out of bounds."""
    rank = 3 + (len(window.kernel_size) if window else 0)
    fits = a.ndim == g.ndim == rank and a.shape[:2] == g.shape[:2]
    if fits and window:
        fits = a.shape[2] % window.groups == g.shape[2] % window.groups == 0
        fits = fits and window.output_size(a.shape[3:]) == g.shape[3:]
    if not fits or a.device != g.device:
        expected = f"[B, V, Cin, *in] and [B, V, Cout, *out] for {window}" if window else "[B, T, D] and [B, T, P]"
        raise ValueError(
            f"Got a {list(a.shape)} on {a.device} and g {list(g.shape)} on {g.device}; "
            f"expected {expected}, on one device."
        )
    groups, kernel = (window.groups, window.kernel_size) if window else (1, ())
    channels = a.shape[2] // groups
    return Pair(
        a.detach(),
        g.detach(),
        window,
        batch=a.shape[0],
        groups=groups,
        rows=g.shape[1] * math.prod(g.shape[3:]),
        inputs=channels * math.prod(kernel),
        outputs=g.shape[2] // groups,
        weight_shape=(g.shape[2], channels, *kernel),
    )


def as_weights(matrices: Tensor, pair: Pair) -> Tensor:
    """View [B, groups × P, D] as [B, *weight_shape]; a convolution's comes out channels-last."""
    outputs, channels, *kernel = pair.weight_shape
    return matrices.view(matrices.shape[0], outputs, *kernel, channels).movedim(-1, 2)


def weight_gradient(a: Tensor, g: Tensor, window: Window, groups: int) -> Tensor:
    """The library's weight gradient for images [N, C, *size], summed over them."""
    like = a.new_empty((g.shape[1], *window.kernel_size, a.shape[1] // groups)).movedim(-1, 1)  # for its layout alone
    geometry = window.stride, window.padding, window.dilation, False, [0], groups
    return torch.ops.aten.convolution_backward(g, a, like, None, *geometry, (False, True, False))[1]


def padded_pixels(images: Tensor, window: Window, dtype: torch.dtype, planar: bool = False) -> Tensor:
    """Return [B, V, C, *in] as [B, groups, V, *padded, C / groups], with channels innermost in memory unless planar."""
    pixels = images.unflatten(2, (window.groups, -1)).movedim(3, -1).transpose(1, 2)
    if not planar and not any(window.padding):
        return pixels.to(dtype)
    outer, size, channels = pixels.shape[:3], images.shape[3:], pixels.shape[-1]
    padded_size = [n + 2 * pad for n, pad in zip(size, window.padding, strict=True)]
    if planar:
        padded = images.new_zeros((*outer, channels, *padded_size), dtype=dtype).movedim(3, -1)
    else:
        padded = images.new_zeros((*outer, *padded_size, channels), dtype=dtype)
    inside = padded
    for axis, (n, pad) in enumerate(zip(size, window.padding, strict=True)):
        inside = inside.narrow(3 + axis, pad, n)
    inside.copy_(pixels)
    return padded


def slide(padded: Tensor, window: Window, axis: int) -> Tensor:
    """View one spatial axis of `padded_pixels` as output positions, with the kernel's taps as a new last dimension."""
    gap = window.dilation[axis]
    return padded.unfold(3 + axis, gap * (window.kernel_size[axis] - 1) + 1, window.stride[axis])[..., ::gap]


def patches(padded: Tensor, window: Window) -> Tensor:
    """View `padded_pixels` as [B, groups, V, *out, *kernel, C / groups]."""
    rank = len(window.kernel_size)
    for axis in range(rank):
        padded = slide(padded, window, axis)
    return padded.movedim(3 + rank, -1)


def gradient_rows(pair: Pair) -> Tensor:
    """Return g as [B, groups, T, P]."""
    g = pair.g.unflatten(2, (pair.groups, pair.outputs)).movedim(3, -1).transpose(1, 2)
    return g.reshape(pair.batch, pair.groups, pair.rows, pair.outputs)


_CPU_CHUNK_BYTES = 1 << 21
_ACCELERATOR_CHUNK_BYTES = 1 << 28
FEW_CHANNELS = 8  # Below this, patches are copied along the image's rows: channels give runs that are too short.


def chunk_size(pair: Pair, example_bytes: int) -> int:
    if pair.a.device.type != "cpu":
        return min(pair.batch, max(_ACCELERATOR_CHUNK_BYTES // example_bytes, 1))
    # A batched product gives each thread whole matrices.
    return min(pair.batch, max(_CPU_CHUNK_BYTES // example_bytes, 1) * torch.get_num_threads())


def matrix_chunks(pair: Pair, dtype: torch.dtype, scratch: int = 0) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield a few examples at a time as (their slice, a [n × groups, T, D], g [n × groups, T, P]).

    A chunk, with the `scratch` elements that the caller needs for each matrix, stays in the CPU's cache. It is
    valid until the next one is drawn.
    """
    size = chunk_size(pair, pair.groups * (pair.rows * pair.inputs + scratch) * dtype.itemsize)
    a, g = pair.a, gradient_rows(pair)
    if pair.window:
        planar = pair.weight_shape[1] < FEW_CHANNELS
        a = patches(padded_pixels(a, pair.window, dtype, planar), pair.window)
        shape = (size * pair.groups, pair.rows, pair.inputs)
        buffer = a.new_empty((shape[0], pair.inputs, pair.rows)).mT if planar else a.new_empty(shape)
    for start in range(0, pair.batch, size):
        examples = slice(start, start + size)
        source = a[examples]
        if pair.window:
            chunk = buffer[: len(source) * pair.groups]
            chunk.view(source.shape).copy_(source)
        else:
            chunk = source.to(dtype)
        yield examples, chunk, g[examples].flatten(0, 1).to(dtype)
