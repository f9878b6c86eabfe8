import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from dpadv import PGD
from dpadv.gradients import ExampleGradients, example_gradients
from dpadv.privacy.clipping import Clipping
from dpadv.privacy.mechanism import Mechanism
from dpadv.privacy.randomness import Secrets
from tests import oracle, zoo
from tests.kernels.harness import interpreter

KEY = b"k" * 32


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.01),
        functools.partial(optim.SGD, momentum=0.9, nesterov=True),
        functools.partial(optim.Adam, weight_decay=0.01),
        functools.partial(optim.Adam, amsgrad=True),
        optim.AdamW,
        optim.RMSprop,
    ],
)
def test_steps_equal_the_plain_optimizer_on_the_noisy_gradient(make):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 2)).to(memory_format=torch.channels_last)
    twin = copy.deepcopy(model)
    ours, theirs = (
        make([{"params": m[0].parameters(), "lr": 0.01}, {"params": m[2].parameters()}], lr=0.1) for m in (model, twin)
    )
    mechanism = Mechanism(ours, noise_multiplier=1, clipping=Clipping(1.0), expected_batch_size=4)
    for step in range(5):
        model[0].bias.requires_grad_(step >= 2)
        mechanism.add(example_gradients(model, lambda x: model(x).sum(), torch.randn(3, 2, 2, 2)))
        mechanism.step(Secrets(0).key("noise", step))
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.grad = copy.deepcopy(param.grad)
        theirs.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("kind", [optim.SGD, optim.RMSprop])
@pytest.mark.parametrize(("bound", "sensitivity"), [(2.0, 2.0), ((3.0, 4.0), 5.0)])
def test_an_empty_step_gives_every_parameter_its_own_noise_over_the_expected_size(kind, bound, sensitivity):
    params = [nn.Parameter(torch.zeros(40_000)) for _ in range(2)]
    optimizer = kind([{"params": [param]} for param in params])
    Mechanism(optimizer, noise_multiplier=1.5, clipping=Clipping(bound), expected_batch_size=10).step(KEY)
    noise = torch.stack([param.grad for param in params])
    assert noise.std(1).tolist() == pytest.approx([1.5 * sensitivity / 10] * 2, rel=0.015)
    assert noise.corrcoef()[0, 1].abs() < 0.02


def test_noise_follows_the_largest_bound_of_the_step():
    param = nn.Parameter(torch.zeros(40_000))
    mechanism = Mechanism(optim.SGD([param]), noise_multiplier=1, clipping=Clipping(8.0), expected_batch_size=1)
    mechanism.add(ExampleGradients.from_dense({param: torch.zeros(1, 40_000)}))
    mechanism.clipping = Clipping(1.0)
    mechanism.step(KEY)
    assert param.grad.std().item() == pytest.approx(8, rel=0.015)


def dp_adv_step(device):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Conv2d(4, 48, 2), nn.Tanh(), nn.Conv2d(48, 160, 2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(640, 3)).to(device)
    x, y = torch.rand(3, 2, 6, 6).to(device), torch.arange(3, device=device)
    optimizer = optim.SGD(model.parameters(), lr=1, momentum=0.9)
    mechanism = Mechanism(optimizer, noise_multiplier=0.01, clipping=Clipping(0.5), expected_batch_size=3)
    x_adv = PGD(0.1, 0.05, 2)(model, x, y, key=KEY)
    mechanism.add(example_gradients(model, lambda x, y: F.cross_entropy(model(x), y), x_adv, y))
    mechanism.step(KEY)
    return {name: param.grad.double().cpu() for name, param in model.named_parameters()}


def test_a_whole_dp_adv_step_runs_through_the_triton_kernels():
    with interpreter() as launched:
        through_kernels = dp_adv_step("cpu")
    assert {"_project_kernel", "_factors_kernel", "_step_kernel", "_gram_kernel", "_direct_kernel"} <= set(launched)
    oracle.assert_same(through_kernels, dp_adv_step("cpu"), 1e-3)


@pytest.mark.gpu
def test_a_whole_dp_adv_step_on_the_gpu():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        oracle.assert_same(dp_adv_step("cuda"), dp_adv_step("cpu"), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*zoo.FAST, *zoo.SLOW])
def test_every_model_equals_the_oracle_on_the_gpu(name):
    from dpadv import clipped_grad_sum

    model, inputs, y = zoo.build(name)
    bound, expected = oracle.clip_half(
        oracle.example_grads(model, lambda m, *b: zoo.loss(m(*b[:-1]), b[-1]), *inputs, y)
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        sums = clipped_grad_sum(model.cuda(), zoo.loss, [x.cuda() for x in inputs], y.cuda(), max_grad_norm=bound)
    oracle.assert_same({name: total.cpu() for name, total in sums.items()}, expected, 1e-3)
