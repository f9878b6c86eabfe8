"""Noise, scaling and an SGD, Adam or AdamW update, for all parameters in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dpadv_kernels.backend import uses_triton
from dpadv_kernels.chacha import check_state
from dpadv_kernels.layout import share_packed_layout
from dpadv_kernels.noise import add_noise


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
    """Do what `add_noise` does to `sums`, and update `params` as `torch.optim` would with the result as gradients.

    Args:
        params: The weights, updated in place.
        sums: Their sums of clipped gradients.
        state, std, scale: As for `add_noise`.
        rule: The optimizer's settings. Its `lr` and `step` may be one-element tensors on the device, which a replayed
            CUDA graph reads afresh.
        slots: [], [momentum_buffers] or [exp_avgs, exp_avg_sqs], updated in place.

    Example:
        >>> weight, total = torch.ones(1), torch.full((1,), 8.0)
        >>> noisy_step([weight], [total], stream_state(bytes(32), "cpu"), 0.0, 0.25, SGD(lr=0.1), [])
        >>> weight
        tensor([0.8000])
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
        from dpadv_kernels import step_triton

        step_triton.step(rows, state, float(std), float(scale), rule)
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


def adam_schedule(rule: Adam) -> tuple[Any, Any, Any]:
    """Return this step's step size, bias correction and decay multiplier, each a float or a tensor."""
    lr, step = (x.squeeze().double() if isinstance(x, Tensor) else x for x in (rule.lr, rule.step))
    beta1, beta2 = rule.betas
    return lr / (1 - beta1**step), (1 - beta2**step) ** -0.5, 1 - lr * rule.weight_decay


def _adam_torch(rule: Adam, param: Tensor, grad: Tensor, mean: Tensor, mean_square: Tensor) -> None:
    beta1, beta2 = rule.betas
    step_size, correction, decay = adam_schedule(rule)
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
