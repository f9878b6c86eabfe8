"""Noise and the optimizer's update: fused for SGD, Adam and AdamW, in two passes for any other."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import dpadv_kernels as kernels
from dpadv.internals import has_step_hooks
from dpadv.privacy.randomness import subkey

_UNFUSED_OPTIONS = ("amsgrad", "capturable", "differentiable", "fused")


def noisy_update(optimizer: Optimizer, sums: dict[Tensor, Tensor], key: bytes, std: float, scale: float) -> None:
    """Step on (sum + N(0, std²)) × scale, and leave that gradient in `.grad`. `sums` is overwritten."""
    devices = dict.fromkeys(param.device for param in sums)
    streams = {device: kernels.stream_state(subkey(key, "device", i), device) for i, device in enumerate(devices)}
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = None  # a stale gradient on a frozen parameter would be stepped on
    if _can_fuse(optimizer, sums):
        for group in optimizer.param_groups:
            _fused_step(optimizer, group, sums, streams, std, scale)
        optimizer.step()  # with no gradients this changes nothing, but LR schedulers count it
        _publish(sums)
    else:
        alike = defaultdict(list)
        for total in sums.values():
            alike[total.device, total.dtype].append(total)
        for (device, _), totals in alike.items():
            kernels.add_noise(totals, streams[device], std, scale)
        _publish(sums)
        optimizer.step()


def _publish(noisy: dict[Tensor, Tensor]) -> None:
    for param, gradient in noisy.items():
        param.grad = gradient.to(param.dtype)


def _can_fuse(optimizer: Optimizer, sums: dict[Tensor, Tensor]) -> bool:
    return (
        type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
        and not has_step_hooks(optimizer)
        and not any(group.get(option) for group in optimizer.param_groups for option in _UNFUSED_OPTIONS)
        and all(param.dtype == total.dtype and param.stride() == total.stride() for param, total in sums.items())
    )


def _fused_step(
    optimizer: Optimizer,
    group: dict[str, Any],
    sums: dict[Tensor, Tensor],
    streams: dict[torch.device, Tensor],
    std: float,
    scale: float,
) -> None:
    advance = _advance_sgd if isinstance(optimizer, torch.optim.SGD) else _advance_adam
    # Parameters unfrozen later are at another step count, so one group can need several launches.
    launches = defaultdict(list)
    for param in group["params"]:
        if param in sums:
            rule, slots = advance(param, group, optimizer.state)
            launches[rule, param.device, param.dtype].append((param, sums[param], *slots))
    for (rule, device, _), rows in launches.items():
        params, totals, *slot_lists = map(list, zip(*rows, strict=True))
        kernels.noisy_step(params, totals, streams[device], std, scale, rule, slot_lists)


def _advance_sgd(param: Tensor, group: dict[str, Any], states: dict[Tensor, Any]) -> tuple[Any, list[Tensor]]:
    first_step = bool(group["momentum"]) and states[param].get("momentum_buffer") is None
    slots = [_slot(states[param], "momentum_buffer", param)] if group["momentum"] else []
    options = {name: group[name] for name in ("momentum", "dampening", "weight_decay", "nesterov", "maximize")}
    return kernels.SGD(lr=float(group["lr"]), first_step=first_step, **options), slots


def _advance_adam(param: Tensor, group: dict[str, Any], states: dict[Tensor, Any]) -> tuple[Any, list[Tensor]]:
    state = states[param]
    step = int(state.get("step", 0)) + 1
    state["step"] = torch.tensor(float(step))
    rule = kernels.Adam(
        lr=float(group["lr"]),
        betas=(float(group["betas"][0]), float(group["betas"][1])),
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        decoupled=group["decoupled_weight_decay"],
        maximize=group["maximize"],
        step=step,
    )
    return rule, [_slot(state, "exp_avg", param), _slot(state, "exp_avg_sq", param)]


def _slot(state: dict[str, Any], name: str, param: Tensor) -> Tensor:
    """The optimizer's state tensor, laid out like the parameter, which a loaded one need not be."""
    if state.get(name) is None:
        state[name] = torch.zeros_like(param)
    elif state[name].stride() != param.stride():
        state[name] = torch.empty_like(param).copy_(state[name])
    return state[name]
