"""What `contact.py` runs. The sizes leave tiles partly filled, and let cases share compiled kernels where they can."""

import torch
from torch import Tensor

from dpadv_kernels.chacha import COUNTER, stream_state, uniform
from dpadv_kernels.clip import clip_factors
from dpadv_kernels.contact import Inputs, case
from dpadv_kernels.dense import dense_sq_norms, dense_weighted_sum
from dpadv_kernels.direct import direct_sq_norms, outer_products
from dpadv_kernels.gram import gram_sq_norms
from dpadv_kernels.group_norm import group_norm_backward, group_norm_forward
from dpadv_kernels.noise import add_noise
from dpadv_kernels.outer_sum import outer_weighted_sum
from dpadv_kernels.pairs import Window
from dpadv_kernels.precision import round_to_tf32
from dpadv_kernels.project import project_step
from dpadv_kernels.standardised import (
    Jacobian,
    add_pulled_back,
    centred_filters,
    inverse_root_jacobian,
    standardised_dense_sq_norms,
    standardised_sq_norms,
)
from dpadv_kernels.step import SGD, Adam, noisy_step

_FACTORS = [0.7, 0.0, 1.3]
_KEY = bytes(range(32))


def _pair(inputs: Inputs) -> tuple[Tensor, Tensor, Window | None]:
    """Return a channels-last convolution in bf16, or a linear layer in fp32. Either has 72 rows."""
    if inputs.dtype == torch.float32:
        return inputs.normal(3, 72, 80), inputs.normal(3, 72, 16), None
    a, g = (inputs.normal(3, 1, 8, 9, 16).movedim(-1, 2) for _ in range(2))
    return a, g, Window((3, 3), (1, 1), (1, 1), (1, 1))


@case("gram_sq_norms")
def _gram(inputs: Inputs) -> list[Tensor]:
    return [gram_sq_norms(*_pair(inputs))]


@case("direct_sq_norms")
def _direct(inputs: Inputs) -> list[Tensor]:
    return [direct_sq_norms(*_pair(inputs))]


@case("outer_products with tf32", torch.float32)
def _products(inputs: Inputs) -> list[Tensor]:
    a, g, _ = _pair(inputs)
    if inputs.is_reference:
        a, g = round_to_tf32(a), round_to_tf32(g)
    return [outer_products(a, g, tf32=True)]


@case("outer_weighted_sum")
def _outer_sum(inputs: Inputs) -> list[Tensor]:
    a, g, window = _pair(inputs)
    out = inputs.normal(*((16, 16, 3, 3) if window else (16, 80)), dtype=torch.float32)
    outer_weighted_sum(a, g, inputs.tensor(_FACTORS), out, window)
    return [out]


@case("outer_weighted_sum of single rows", torch.bfloat16)
def _folded_sum(inputs: Inputs) -> list[Tensor]:
    out = inputs.normal(16, 48, dtype=torch.float32)
    outer_weighted_sum(inputs.normal(3, 1, 48), inputs.normal(3, 1, 16), inputs.tensor(_FACTORS), out)
    return [out]


@case("dense_sq_norms")
def _dense_norms(inputs: Inputs) -> list[Tensor]:
    return [dense_sq_norms([inputs.normal(3, 40), inputs.normal(3, 37)])]


@case("dense_weighted_sum")
def _dense_sum(inputs: Inputs) -> list[Tensor]:
    out = [inputs.normal(width, dtype=torch.float32) for width in (40, 37)]
    dense_weighted_sum([inputs.normal(3, 40), inputs.normal(3, 37)], inputs.tensor(_FACTORS), out)
    return out


@case("clip_factors", torch.float32)
def _factors(inputs: Inputs) -> list[Tensor]:
    return [clip_factors(inputs.tensor([0.5, 9.0, torch.inf, torch.nan]), 1.0)]


@case("uniform", torch.float32)
def _uniform(inputs: Inputs) -> list[Tensor]:
    return [uniform((2100,), stream_state(_KEY, inputs.device))]


@case("add_noise", torch.float32)
def _noise(inputs: Inputs) -> list[Tensor]:
    sums, state = [inputs.normal(4200), inputs.normal(7)], stream_state(_KEY, inputs.device)
    add_noise(sums, state, 2.0, 0.5)
    return [*sums, state[COUNTER]]


@case("noisy_step", torch.float32)
def _step(inputs: Inputs) -> list[Tensor]:
    param, total, mean = (inputs.normal(2100) for _ in range(3))
    mean_square, state = inputs.tensor([1.0] * 2100), stream_state(_KEY, inputs.device)
    noisy_step([param], [total], state, 2.0, 0.5, SGD(0.5, momentum=0.9), [[mean]])
    noisy_step([param], [total], state, 2.0, 0.5, Adam(0.5, step=100), [[mean], [mean_square]])
    return [param, total, mean, mean_square]


@case("project_step", torch.float32)
def _project(inputs: Inputs) -> list[Tensor]:
    x_adv, grad, x = inputs.normal(3, 2, 4112)
    return [
        project_step(x_adv, grad, x, step_size=0.3, radius=inputs.tensor(0.5), norm="linf", lower=-2, upper=2),
        project_step(x_adv, grad, x, step_size=20, radius=inputs.tensor(30), norm="l2", lower=-2, upper=2),
    ]


@case("group_norm_forward and group_norm_backward")
def _group_norm(inputs: Inputs) -> list[Tensor]:
    x, grad = (inputs.normal(3, 5, 7, 16).movedim(-1, 1) for _ in range(2))
    weight, bias = (inputs.normal(16, dtype=torch.float32) for _ in range(2))
    out, statistics = group_norm_forward(x, 4, weight, bias, 1e-5)
    return [out, statistics, *group_norm_backward(grad, x, statistics, 4, weight)]


@case("weight standardisation")
def _standardised(inputs: Inputs) -> list[Tensor]:
    a, g, window = _pair(inputs)
    shape = (16, 16, 3, 3) if window else (16, 80)
    grads, out = (inputs.normal(3, *shape, dtype=torch.float32) for _ in range(2))
    directions, sq_lengths = centred_filters(inputs.normal(*shape, dtype=torch.float32))
    jacobian = Jacobian(directions, *(inputs.normal(16, dtype=torch.float32) for _ in range(2)))
    add_pulled_back(grads, jacobian, out)
    norms = standardised_sq_norms(a, g, jacobian, window), standardised_dense_sq_norms(grads, jacobian)
    usual = inverse_root_jacobian(inputs.normal(*shape, dtype=torch.float32), 1.5, 20.0)
    return [directions, sq_lengths, usual.scale, usual.radial, out, *norms]
