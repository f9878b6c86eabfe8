"""The kernel of `step.py`. It writes the weights, the slots and the sums, so it is never tuned."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels.noise_triton import HALF, add_half, half_addresses, launch_over_tiles, noise_tile
from dpadv_kernels.setting_triton import Setting, as_setting, read
from dpadv_kernels.step import SGD, Adam, adam_schedule
from dpadv_kernels.table_triton import find_row

# A row of the table starts as the noise kernel's does, with a size and a sum.
_PARAM, _FIRST_SLOT, _SECOND_SLOT = map(tl.constexpr, range(2, 5))


class _Momentum(NamedTuple):
    """buffer = kept × buffer + added × grad, and the step follows grad_share × grad + buffer_share × buffer."""

    kept: float
    added: float
    grad_share: float
    buffer_share: float


class _Moments(NamedTuple):
    mean_rate: float
    beta2: float
    square_rate: float
    eps: float
    correction: Setting
    decay: Setting  # Multiplies the parameter.


def step(rows: Sequence[Sequence[Tensor]], state: Tensor, std: float, scale: float, rule: SGD | Adam) -> None:
    """Each row is a sum, its parameter, and its slots."""

    def setting(value: float | Tensor) -> Setting:
        on_device = isinstance(value, Tensor) and value.device == state.device
        return as_setting(value.float() if isinstance(value, Tensor) and on_device else float(value))

    momentum, moments, step_size, weight_decay = None, None, rule.lr, rule.weight_decay
    if isinstance(rule, Adam):
        step_size, correction, decay = adam_schedule(rule)
        beta1, beta2 = map(float, rule.betas)
        weight_decay, decay = (0, decay) if rule.decoupled else (weight_decay, 1)
        moments = _Moments(1 - beta1, beta2, 1 - beta2, float(rule.eps), setting(correction), setting(decay))
    elif rule.momentum:
        kept, added = (0, 1) if rule.first_step else (rule.momentum, 1 - rule.dampening)
        grad_share, buffer_share = (1, rule.momentum) if rule.nesterov else (0, 1)
        momentum = _Momentum(float(kept), float(added), float(grad_share), float(buffer_share))
    launch_over_tiles(
        _step_kernel,
        rows,
        state,
        std=std,
        scale=scale,
        sign=-1.0 if rule.maximize else 1.0,
        weight_decay=float(weight_decay),
        step_size=setting(step_size),
        momentum=momentum,
        moments=moments,
        SLOTS=2 if moments else 1 if momentum else 0,
        maxnreg=168,  # Left to itself, Triton 3.9's assembler spills to fit more programs.
    )


@triton.jit(do_not_specialize=["count"])
def _step_kernel(
    table: tl.tensor,
    count: tl.tensor,
    state: tl.tensor,
    std: tl.tensor,
    scale: tl.tensor,
    sign: tl.tensor,
    weight_decay: tl.tensor,
    step_size: Setting,
    momentum: _Momentum,
    moments: _Moments,
    SLOTS: tl.constexpr,
) -> None:
    entry, rank = find_row(table, count, tl.program_id(0), _FIRST_SLOT + SLOTS)
    noise = noise_tile(state, tl.program_id(0))
    for half in tl.static_range(2):
        start = (2 * rank + half) * HALF
        grad, inside = add_half(entry, start, noise[half], std, scale)
        params = half_addresses(entry + _PARAM, start)
        param = tl.load(params, inside, 0.0)
        grad = sign * grad + weight_decay * param
        if moments is not None:
            param *= read(moments.decay)
            grad = _adam_direction(entry, start, inside, grad, moments)
        elif momentum is not None:
            grad = _momentum_direction(entry, start, inside, grad, momentum)
        tl.store(params, param - read(step_size) * grad, inside)


@triton.jit
def _momentum_direction(
    entry: tl.tensor, start: tl.tensor, inside: tl.tensor, grad: tl.tensor, rule: _Momentum
) -> tl.tensor:
    buffers = half_addresses(entry + _FIRST_SLOT, start)
    # On the first step the buffer may hold anything, NaN included.
    buffer = rule.kept * tl.load(buffers, inside & (rule.kept != 0), 0.0) + rule.added * grad
    tl.store(buffers, buffer, inside)
    return rule.grad_share * grad + rule.buffer_share * buffer


@triton.jit
def _adam_direction(
    entry: tl.tensor, start: tl.tensor, inside: tl.tensor, grad: tl.tensor, rule: _Moments
) -> tl.tensor:
    means, mean_squares = half_addresses(entry + _FIRST_SLOT, start), half_addresses(entry + _SECOND_SLOT, start)
    mean, mean_square = tl.load(means, inside, 0.0), tl.load(mean_squares, inside, 0.0)
    mean += rule.mean_rate * (grad - mean)
    mean_square = rule.beta2 * mean_square + rule.square_rate * grad * grad
    tl.store(means, mean, inside)
    tl.store(mean_squares, mean_square, inside)
    return mean / (tl.sqrt(mean_square) * read(rule.correction) + rule.eps)
