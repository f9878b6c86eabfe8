"""Noise, scaling and an SGD, Adam or AdamW update, for all parameters in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dpadv_kernels.backend import Kernel, Value, uses_triton
from dpadv_kernels.chacha import check_state
from dpadv_kernels.layout import share_packed_layout
from dpadv_kernels.noise import HALF, TILE, add_half, add_noise, half_addresses, launch_over_tiles, noise_tile
from dpadv_kernels.table import find_row

if TYPE_CHECKING:
    import triton.language as tl


@dataclass(frozen=True)
class SGD:
    """The arguments of `torch.optim.SGD`. On the `first_step` the momentum buffers are written and not read."""

    lr: float | Tensor
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False
    maximize: bool = False
    first_step: bool = False


@dataclass(frozen=True)
class Adam:
    """The arguments of `torch.optim.Adam`, or of `AdamW` if `decoupled`. `step` counts from 1."""

    lr: float | Tensor
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    decoupled: bool = False
    maximize: bool = False
    step: int | Tensor = 1


def noisy_step(
    params: Sequence[Tensor],
    sums: Sequence[Tensor],
    state: Tensor,
    std: float,
    scale: float,
    rule: SGD | Adam,
    slots: Sequence[Sequence[Tensor]],
) -> None:
    """Do what `add_noise` does to `sums`, and update `params` with the result as their gradients.

    `slots` is [], [momentum_buffers] or [exp_avgs, exp_avg_sqs]. The rule's `lr` and `step` may be one-element
    tensors on the device, which a replayed CUDA graph reads afresh.
    """
    needed = 2 if isinstance(rule, Adam) else int(rule.momentum != 0)
    if len(slots) < needed:
        raise ValueError(f"{rule} needs {needed} lists of slots; got {len(slots)}.")
    rows = list(zip(sums, params, *slots[:needed], strict=True))
    for row in rows:
        if any(x.shape != row[0].shape for x in row):
            raise ValueError(f"A sum, its parameter and its slots need one shape; got {[list(x.shape) for x in row]}.")
    check_state(state)
    tensors = [x for row in rows for x in row]
    if (
        uses_triton(state, *tensors)
        and all(x.dtype == torch.float32 for x in tensors)
        and all(map(share_packed_layout, rows))
    ):
        _step_triton(rows, state, float(std), float(scale), rule)
        return
    add_noise(sums, state, std, scale)
    with torch.no_grad():
        for grad, param, *own_slots in rows:
            grad = (-grad if rule.maximize else grad).to(param.dtype)
            if isinstance(rule, Adam):
                _adam_torch(rule, param, grad, *own_slots)
            else:
                _sgd_torch(rule, param, grad, *own_slots)


def _sgd_torch(rule: SGD, param: Tensor, grad: Tensor, buffer: Tensor | None = None) -> None:
    if rule.weight_decay:
        grad = grad.add(param, alpha=rule.weight_decay)
    if buffer is not None:
        if rule.first_step:
            buffer.copy_(grad)
        else:
            buffer.mul_(rule.momentum).add_(grad, alpha=1 - rule.dampening)
        grad = grad.add(buffer, alpha=rule.momentum) if rule.nesterov else buffer
    if isinstance(rule.lr, Tensor):
        param.sub_(grad * rule.lr.squeeze())
    else:
        param.sub_(grad, alpha=rule.lr)


def _adam_schedule(rule: Adam) -> tuple[Value, Value, Value]:
    """Return this step's step size, bias correction and decay multiplier, each a float or a tensor."""
    lr, step = (x.squeeze().double() if isinstance(x, Tensor) else x for x in (rule.lr, rule.step))
    beta1, beta2 = rule.betas
    return lr / (1 - beta1**step), (1 - beta2**step) ** -0.5, 1 - lr * rule.weight_decay


def _adam_torch(rule: Adam, param: Tensor, grad: Tensor, mean: Tensor, mean_square: Tensor) -> None:
    beta1, beta2 = rule.betas
    step_size, correction, decay = _adam_schedule(rule)
    if rule.weight_decay and rule.decoupled:
        param.mul_(decay)
    elif rule.weight_decay:
        grad = grad.add(param, alpha=rule.weight_decay)
    mean.lerp_(grad, 1 - beta1)
    mean_square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    denominator = mean_square.sqrt().mul_(correction).add_(rule.eps)
    if isinstance(step_size, Tensor):
        param.sub_(mean / denominator * step_size)
    else:
        param.addcdiv_(mean, denominator, value=-step_size)


def _step_triton(rows: Sequence[Sequence[Tensor]], state: Tensor, std: float, scale: float, rule: SGD | Adam) -> None:
    settings: tuple[float, ...]
    if isinstance(rule, Adam):
        step_size, correction, decay = _adam_schedule(rule)
        schedule = [step_size, correction, decay if rule.decoupled else 1]
        beta1, beta2 = rule.betas
        slots, settings = 2, (0 if rule.decoupled else rule.weight_decay, 1 - beta1, beta2, 1 - beta2, rule.eps)
    else:
        schedule = [rule.lr]
        kept, added = (0, 1) if rule.first_step else (rule.momentum, 1 - rule.dampening)
        mix = (1, rule.momentum) if rule.nesterov else (0, 1)
        slots, settings = int(rule.momentum != 0), (rule.weight_decay, kept, added, *mix)
    # Floats never recompile a kernel, as ints would. Tensors are read on the device, so a graph can replay them;
    # `_read` tells the two apart by the length of their tuples.
    scalars = [
        (x.float(), 0.0) if isinstance(x, Tensor) and x.device == state.device else (float(x),) for x in schedule
    ]
    sign = -1.0 if rule.maximize else 1.0
    launch_over_tiles(
        _step_kernel, rows, state, std, scale, sign, tuple(scalars), tuple(map(float, settings)), SLOTS=slots
    )


@Kernel
def _step_kernel(
    table: Value,
    count: Value,
    state: Value,
    std: Value,
    scale: Value,
    sign: Value,
    schedule: Value,
    settings: Value,
    SLOTS: tl.constexpr,
) -> None:
    entry, rank = find_row(table, count, tl.program_id(0), 3 + SLOTS)
    noise = noise_tile(state, tl.program_id(0))
    for half in tl.static_range(2):
        start = rank * TILE + half * HALF
        grad, inside = add_half(entry, start, noise[half], std, scale)
        params = half_addresses(entry + 2, start)
        param = tl.load(params, inside, 0.0)
        grad = sign * grad + settings[0] * param
        if SLOTS == 2:
            param *= _read(schedule[2])
            grad = _adam_direction(entry + 3, start, inside, grad, _read(schedule[1]), settings)
        elif SLOTS == 1:
            grad = _momentum_direction(entry + 3, start, inside, grad, settings)
        tl.store(params, param - _read(schedule[0]) * grad, inside)


@Kernel
def _read(scalar: Value) -> Value:
    return scalar[0] if len(scalar) == 1 else tl.load(scalar[0])


@Kernel
def _momentum_direction(slots: Value, start: Value, inside: Value, grad: Value, settings: Value) -> Value:
    _, kept, added, grad_share, buffer_share = settings
    buffers = half_addresses(slots, start)
    # On the first step the buffer may hold anything, NaN included.
    buffer = kept * tl.load(buffers, inside & (kept != 0), 0.0) + added * grad
    tl.store(buffers, buffer, inside)
    return grad_share * grad + buffer_share * buffer


@Kernel
def _adam_direction(
    slots: Value, start: Value, inside: Value, grad: Value, correction: Value, settings: Value
) -> Value:
    _, mean_rate, beta2, square_rate, eps = settings
    means, mean_squares = half_addresses(slots, start), half_addresses(slots + 1, start)
    mean, mean_square = tl.load(means, inside, 0.0), tl.load(mean_squares, inside, 0.0)
    mean += mean_rate * (grad - mean)
    mean_square = beta2 * mean_square + square_rate * grad * grad
    tl.store(means, mean, inside)
    tl.store(mean_squares, mean_square, inside)
    return mean / (tl.sqrt(mean_square) * correction + eps)
