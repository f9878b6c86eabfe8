"""Rules for ops that vmap runs slowly or not at all: attention, branches on data, and views."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpadv.gradients.channels_last import AVERAGE_POOLS, average_pool
from dpadv.gradients.forms import widened
from dpadv.gradients.guards import Snapshot
from dpadv.gradients.mode import Diverged, ExampleMode, rule
from dpadv.internals import is_batched, outside_vmap, without_dispatch


@rule(F.scaled_dot_product_attention)
def _attention(
    mode: ExampleMode,
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    *args: Any,
    **kw: Any,
) -> Any:
    given = [query, key, value] + ([] if attn_mask is None else [attn_mask])
    if not any(map(is_batched, given)):
        return NotImplemented
    dims = max(4, *(tensor.dim() for tensor in given))
    rows = [mode.rows(tensor) for tensor in given]
    with outside_vmap():
        # The fused kernels want [N, H, T, D], so the examples join N.
        rows = [tensor[:, *[None] * (dims + 1 - tensor.dim())] for tensor in rows]
        batch = max(tensor.shape[1] for tensor in rows)
        q, k, v, *mask = (tensor.expand(-1, batch, *tensor.shape[2:]).flatten(0, 1) for tensor in rows)
        out = func(q, k, v, mask[0] if mask else None, *args, **kw).unflatten(0, (mode.size, batch))
        out = out.flatten(0, dims - max(tensor.dim() for tensor in given))
    return mode.batched(out)


@rule(F.max_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d, *AVERAGE_POOLS)
def _pool(mode: ExampleMode, func: Any, input: Tensor, *args: Any, **options: Any) -> Any:
    """Folded, because vmap's own rules lose channels_last or loop over the examples."""
    if not is_batched(input) or input.dim() != (3 if func is F.avg_pool1d else 4):
        return NotImplemented
    rows, pool = mode.rows(input), functools.partial(average_pool, func) if func in AVERAGE_POOLS else func
    with outside_vmap():
        out = pool(rows.flatten(0, 1), *args, **options).unflatten(0, rows.shape[:2])
    return mode.batched(out)


_multi_head_attention_body = without_dispatch(F.multi_head_attention_forward)


@rule(F.multi_head_attention_forward)
def _multi_head_attention(mode: ExampleMode, func: Any, *args: Any, **kwargs: Any) -> Any:
    with mode:  # the projections inside would otherwise go unseen, and dense
        return _multi_head_attention_body(*args, **kwargs)


@rule(F.cross_entropy)
def _cross_entropy(mode: ExampleMode, func: Any, input: Tensor, target: Tensor, **options: Any) -> Any:
    """Under vmap this op falls apart into a dozen, which autocast then leaves in half precision."""
    if not is_batched(input) or input.dim() < 2 or options["weight"] is not None or target.is_floating_point():
        return NotImplemented
    if options["size_average"] is not None or options["reduce"] is not None:
        return NotImplemented
    logits, labels, reduction = mode.rows(input), mode.rows(target), options["reduction"]
    with outside_vmap():
        logits = widened(logits) if torch.is_autocast_enabled(logits.device.type) else logits
        losses = func(logits.flatten(0, 1), labels.flatten(0, 1), **options | {"reduction": "none"}).view(labels.shape)
        if reduction != "none":
            losses = losses.flatten(1).sum(1)
        if reduction == "mean":
            losses = losses / (labels != options["ignore_index"]).flatten(1).sum(1).clamp(min=1)
    return mode.batched(losses)


@rule(Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.item)
def _branch(mode: ExampleMode, func: Any, tensor: Tensor) -> Any:
    """A branch on data is exact if all the examples take the same side. If not, they run in groups."""
    if not is_batched(tensor) or tensor.numel() != 1 or (tensor.is_floating_point() and func is not Tensor.__bool__):
        return NotImplemented
    choices = mode.rows(tensor).detach().reshape(mode.size).cpu()
    choices = choices.bool() if func is Tensor.__bool__ else choices
    if (choices != choices[0]).any():
        raise Diverged(choices)
    mode.snapshot = mode.snapshot or Snapshot(mode.model, copy_trainable=False)
    return func(choices[0])


@rule(Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_, Tensor.exponential_)
def _random_fill(mode: ExampleMode, func: Any, tensor: Tensor, *args: Any, **options: Any) -> Any:
    """Stochastic depth and `rsample` fill a fresh tensor in place, which has no room for a draw for each example."""
    if is_batched(tensor) or tensor.requires_grad or not tensor.numel():
        return NotImplemented
    mode.stale[tensor.untyped_storage().data_ptr()] = tensor
    return func(mode.batched(tensor.new_empty(mode.size, *tensor.shape)), *args, **options)


@rule(Tensor.view, Tensor.view_as)
def _view(mode: ExampleMode, func: Any, tensor: Tensor, *shape: Any, **options: Any) -> Any:
    """A view that the model's own layout allows may need a copy, now that convolutions give channels_last."""
    if not mode.relaid or options or not is_batched(tensor) or isinstance(shape[0], torch.dtype):
        return NotImplemented
    out = tensor.reshape(shape[0].shape) if func is Tensor.view_as else tensor.reshape(*shape)
    return _aliasing(mode, tensor, out)


@rule(Tensor.flatten, torch.flatten, Tensor.reshape, torch.reshape, Tensor.contiguous)
def _view_if_possible(mode: ExampleMode, func: Any, tensor: Any = None, *args: Any, **options: Any) -> Any:
    if not mode.relaid or tensor is None or not is_batched(tensor):
        return NotImplemented
    return _aliasing(mode, tensor, func(tensor, *args, **options))


def _aliasing(mode: ExampleMode, source: Tensor, out: Tensor) -> Tensor:
    """If `out` is a copy where the model may count on a view, a later write to either would be lost."""
    before, after = mode.rows(source), mode.rows(out)
    if before.data_ptr() != after.data_ptr():
        mode.watch(before)
        mode.watch(after)
    return out


@rule(Tensor.as_strided, torch.as_strided, Tensor.stride)
def _strided(mode: ExampleMode, func: Any, *args: Any, **options: Any) -> Any:
    if mode.relaid:
        raise NotImplementedError("it depends on strides")
    return NotImplemented
