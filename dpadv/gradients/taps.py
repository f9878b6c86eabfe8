"""Rules for layers with weights. A new layer is one function here.

Each folds the examples into the layer's own batch dimension and runs the library's op with
detached weights, so autograd computes only the input gradient. The tap on its output records the
weights' per-example gradients in a compact form. Recorders must not close over the mode or over
activations: the graph holds them, and the tap frees only what it was given to save.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpadv.gradients.channels_last import group_norm, suits_group_norm
from dpadv.gradients.forms import Dense, Form, Outer, Rows, widened
from dpadv.gradients.mode import ExampleMode, rule
from dpadv.internals import is_batched, outside_vmap
from dpadv_kernels import Window, linear
from dpadv_kernels.backend import uses_triton

Uses = Iterator[tuple[Tensor, Form]]
Op = Callable[..., Tensor]


def _foldable(x: Any, *weights: Tensor | None) -> bool:
    return is_batched(x) and not any(weight is not None and is_batched(weight) for weight in weights)


def _autocast(x: Tensor) -> Tensor:
    """The input as the op will round it, so that the saved copy is the one that the op used."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) and x.dtype != torch.float64 else x


def _allows_tf32(x: Tensor, switch: Any) -> bool:
    """Whether torch's own op may round to TF32. Read in the forward pass, so a step's norm and sum cannot differ."""
    return x.is_cuda and switch.fp32_precision == "tf32"


def _sum(tensor: Tensor, dims: int | tuple[int, ...]) -> Tensor:
    return tensor.sum(dims, dtype=torch.promote_types(tensor.dtype, torch.float32))


def _by_channel(tensor: Tensor, size: int) -> Tensor:
    """[B·V, C, *rest] summed to [B, C]."""
    return _sum(tensor.unflatten(0, (size, -1)), (1, *range(3, tensor.dim() + 1)))


def tapped_linear(mode: ExampleMode, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` on ordinary rows, [B, ..., D]. Call it outside the vmap."""
    size, wants_weight, wants_bias = mode.size, mode.tracks(weight), mode.tracks(bias)
    a = _autocast(x).reshape(-1, x.shape[-1])
    tf32 = _allows_tf32(x, torch.backends.cuda.matmul)
    out = linear(a, mode.constant(weight), mode.constant(bias))
    mode.bytes_per_example += out.nbytes // (2 * size)  # half, because a matrix product gains from more rows

    def record(grad: Tensor, *saved: Tensor) -> Uses:
        g = grad.reshape(size, -1, grad.shape[-1])
        if wants_weight:
            yield weight, Outer(saved[0].reshape(size, g.shape[1], -1), g, tf32=tf32)
        if wants_bias and bias is not None:
            yield bias, Dense(g[:, 0] if g.shape[1] == 1 else _sum(g, 1))

    if wants_weight or wants_bias:
        out = mode.tap(out, record, *[a] * wants_weight)
    return out.view(*x.shape[:-1], -1)


@rule(F.linear)
def _linear(mode: ExampleMode, func: Op, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not _foldable(input, weight, bias) or weight.dim() != 2 or not input.numel():
        return NotImplemented
    if bias is not None and bias.shape != weight.shape[:1]:
        return NotImplemented
    x = mode.rows(input)
    with outside_vmap():
        out = tapped_linear(mode, x, weight, bias)
    return mode.batched(out)


@rule(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
def _matmul(mode: ExampleMode, func: Op, input: Tensor, other: Any = None, **options: Any) -> Any:
    return NotImplemented if options else _addmm(mode, func, None, input, other)


@rule(torch.addmm, Tensor.addmm)
def _addmm(mode: ExampleMode, func: Op, bias: Any = None, x: Any = None, matrix: Any = None, **options: Any) -> Any:
    if options or not mode.tracks(matrix) or matrix.dim() != 2:
        return NotImplemented
    with mode:  # so that the transpose is known as a view of the parameter
        weight = matrix.t()
    return _linear(mode, func, x, weight, bias)


_CONVS = {torch.conv1d: 1, torch.conv2d: 2, torch.conv3d: 3}
_TRANSPOSED_CONVS = {torch.conv_transpose1d: 1, torch.conv_transpose2d: 2, torch.conv_transpose3d: 3}


def _per_dim(value: int | Sequence[int], dims: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * dims if len(values) == 1 else values


@rule(*_CONVS)
def _conv(
    mode: ExampleMode,
    func: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not _foldable(input, weight, bias):
        return NotImplemented
    dims, kernel = _CONVS[func], tuple(weight.shape[2:])
    stride, dilation = _per_dim(stride, dims), _per_dim(dilation, dims)
    if padding == "same":
        totals = [step * (extent - 1) for step, extent in zip(dilation, kernel, strict=True)]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):
            input = F.pad(input, [extra for total in reversed(totals) for extra in (0, total % 2)])
    window = Window(kernel, stride, _per_dim(0 if padding == "valid" else padding, dims), dilation, groups)
    return _convolve(mode, func, input, weight, bias, window, (stride, window.padding, dilation, groups))


@rule(*_TRANSPOSED_CONVS)
def _conv_transpose(
    mode: ExampleMode,
    func: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    stride, padding, extra, dilation = (
        _per_dim(value, _TRANSPOSED_CONVS[func]) for value in (stride, padding, output_padding, dilation)
    )
    # With that much output padding it is no longer the adjoint of a convolution.
    if not _foldable(input, weight, bias) or any(pad >= step for pad, step in zip(extra, stride, strict=True)):
        return NotImplemented
    window = Window(tuple(weight.shape[2:]), stride, padding, dilation, groups)
    return _convolve(mode, func, input, weight, bias, window, (stride, padding, extra, groups, dilation))


def _convolve(
    mode: ExampleMode, func: Op, input: Tensor, weight: Tensor, bias: Tensor | None, window: Window, options: Any
) -> Tensor:
    size, wants_weight, wants_bias = mode.size, mode.tracks(weight), mode.tracks(bias)
    transposed, image_dims = func in _TRANSPOSED_CONVS, weight.dim() - 1
    tf32 = _allows_tf32(input, torch.backends.cudnn.conv)  # type: ignore[attr-defined]

    def record(grad: Tensor, *saved: Tensor) -> Uses:
        if wants_weight:
            a, g = saved[0].unflatten(0, (size, -1)), grad.unflatten(0, (size, -1))
            yield weight, Outer(g, a, window, tf32) if transposed else Outer(a, g, window, tf32)
        if wants_bias and bias is not None:
            yield bias, Dense(_by_channel(grad, size))

    x = mode.rows(input)
    with outside_vmap():
        a = _autocast(x).flatten(0, -image_dims - 1)
        filters = mode.constant(weight)
        if mode.channels_last and a.dim() == 4:
            # The filters too, or the library would copy them once in each direction.
            a, filters, mode.relaid = _channels_last(a), filters.contiguous(memory_format=torch.channels_last), True
        out = func(a, filters, mode.constant(bias), *options)
        mode.bytes_per_example += (a.nbytes + out.nbytes) // size
        if wants_weight or wants_bias:
            out = mode.tap(out, record, *[a] * wants_weight)
        if x.dim() > out.dim():
            out = out.unflatten(0, x.shape[:2])
    return mode.batched(out)


def _channels_last(images: Tensor) -> Tensor:
    # Through a permutation, because with one channel `contiguous` would keep strides that convolutions read as NCHW.
    n, c, h, w = images.shape
    if images.stride() == (h * w * c, 1, w * c, c):
        return images
    return images.permute(0, 2, 3, 1).contiguous().view(-1).view(n, h, w, c).permute(0, 3, 1, 2)


@rule(F.embedding)
def _embedding(mode: ExampleMode, func: Op, input: Tensor, weight: Tensor, **options: Any) -> Any:
    if not mode.tracks(weight) or not input.numel():
        return NotImplemented
    size, padding, by_frequency = mode.size, options["padding_idx"], options["scale_grad_by_freq"]

    def record(grad: Tensor, indices: Tensor) -> Uses:
        ids = indices.reshape(size, -1).long()
        g = grad.reshape(*ids.shape, -1)
        if padding is not None:
            g = g.masked_fill((ids == padding % len(weight))[..., None], 0)
        if by_frequency:
            g = g / (ids[:, :, None] == ids[:, None, :]).sum(2, keepdim=True)
        yield weight, Rows(ids, g, len(weight))

    indices = mode.rows(input)
    with outside_vmap():
        out = mode.tap(F.embedding(indices, mode.constant(weight)), record, indices)
    return mode.batched(out)


@rule(F.embedding_bag)
def _checked_only(mode: ExampleMode, func: Op, /, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented


@rule(F.group_norm)
def _group_norm(mode: ExampleMode, func: Op, input: Tensor, groups: int, **options: Any) -> Any:
    """By the channels-last kernel where it applies, whose backward pass gives each image's gradients as it goes."""
    size, weight, bias = mode.size, options["weight"], options["bias"]
    if not (mode.channels_last and _foldable(input, weight, bias) and input.dim() == 4 and uses_triton(input)):
        return _channel_norm(mode, func, input, groups, **options)
    wanted = [(place, value) for place, value in enumerate((weight, bias)) if mode.tracks(value)]

    def record(grad: Tensor) -> Uses:  # [B·V, 2, C]
        each = grad if len(grad) == size else grad.unflatten(0, (size, -1)).sum(1)
        return ((value, Dense(each[:, place])) for place, value in wanted)

    rows = mode.rows(input)
    with outside_vmap():
        x, out = rows.flatten(0, 1), None
        if suits_group_norm(x, groups, weight, bias):
            probe = mode.tap(x.new_empty((len(x), 2, x.shape[1]), dtype=torch.float32), record) if wanted else None
            out = group_norm(x, groups, mode.constant(weight), mode.constant(bias), options["eps"], probe)
            out = out.unflatten(0, rows.shape[:2])
    return _channel_norm(mode, func, input, groups, **options) if out is None else mode.batched(out)


@rule(F.instance_norm, F.batch_norm)
def _channel_norm(mode: ExampleMode, func: Op, input: Tensor, *args: Any, **options: Any) -> Any:
    if not _foldable(input, *(value for value in (*args, *options.values()) if isinstance(value, Tensor))):
        return NotImplemented
    size = mode.size
    return _normalise(mode, func, input, args, options, 1, lambda tensor: _by_channel(tensor, size))


@rule(F.layer_norm, F.rms_norm)
def _feature_norm(mode: ExampleMode, func: Op, input: Tensor, shape: Sequence[int], **options: Any) -> Any:
    if not _foldable(input, options["weight"], options.get("bias")):
        return NotImplemented
    size, features = mode.size, math.prod(shape)

    def per_example(tensor: Tensor) -> Tensor:
        return _sum(tensor.reshape(size, -1, features), 1).view(size, *shape)

    return _normalise(mode, func, input, (shape,), options, 0, per_example)


def _normalise(
    mode: ExampleMode,
    func: Op,
    input: Tensor,
    args: tuple[Any, ...],
    options: dict[str, Any],
    last_folded_dim: int,
    per_example: Callable[[Tensor], Tensor],
) -> Tensor:
    affine = {name: options.pop(name) for name in ("weight", "bias") if name in options}
    wanted = {name: value for name, value in affine.items() if mode.tracks(value)}

    def record(grad: Tensor, *saved: Tensor) -> Uses:
        if "weight" in wanted:
            yield wanted["weight"], Dense(per_example(func(widened(saved[0]), *args, **options).mul_(grad)))
        if "bias" in wanted:
            yield wanted["bias"], Dense(per_example(grad))

    rows = mode.rows(input)
    with outside_vmap():
        x = rows.flatten(0, last_folded_dim)
        out = func(x, *args, **{name: mode.constant(value) for name, value in affine.items()}, **options)
        if wanted:
            out = mode.tap(out, record, *[x] * ("weight" in wanted))
        out = out.unflatten(0, rows.shape[:2]) if last_folded_dim else out
    return mode.batched(out)
