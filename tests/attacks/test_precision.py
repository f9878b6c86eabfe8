import copy

import pytest
import torch
from torch import nn

from dpadv import FGSM, PGD, robust_accuracy
from tests.attacks.forms import KEY

HALVES = [torch.float16, torch.bfloat16]


def confident():
    """A network whose softmax saturates."""
    model = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 5)).requires_grad_(False)
    x = torch.rand(500, 40).bfloat16().float().clamp(min=2**-10)
    model[2].weight *= 400
    model[2].bias -= model(x).mean(0)
    return model.bfloat16().float(), x, model(x).argmax(1)


def accuracy(model, x, y):
    return (model(x.float()).argmax(1) == y).float().mean().item()


class OwnAutocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.float16):
            return super().forward(x).float()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("how", ["autocast", "weights"])
@pytest.mark.parametrize("attack", [FGSM(0.01), PGD(0.01, 0.001, 15), PGD(0.05, 0.005, 15, "l2")], ids=repr)
def test_a_16_bit_attack_is_as_strong_as_float32(attack, how, dtype):
    model, x, y = confident()
    exact = attack(model, x, y, key=KEY)
    with torch.autocast("cpu", dtype=dtype, enabled=how == "autocast"):
        x_adv = attack(copy.deepcopy(model).to(dtype) if how == "weights" else model, x, y, key=KEY)
    assert (x_adv != x).any(1).all() and 0.2 < accuracy(model, exact, y) < 0.8
    assert accuracy(model, x_adv, y) == pytest.approx(accuracy(model, exact, y), abs=0.006)


@pytest.mark.parametrize("size", [1e-4, 1.0, 100.0])
@pytest.mark.parametrize("how", ["autocast", "own autocast", "weights"])
def test_float16_gradients_neither_underflow_nor_overflow(how, size):
    model = nn.Sequential(nn.Linear(20, 1, bias=False), nn.Linear(1, 2)).requires_grad_(False)
    model[0].weight.copy_(size * (0.5 + torch.rand(20)) * torch.randn(20).sign())
    model[1].weight.copy_(torch.tensor([[size], [-size]]))
    x, y, attack = 0.01 * torch.randn(30, 20), torch.arange(30) % 2, FGSM(0.1, bounds=None)
    given = {"autocast": model, "own autocast": OwnAutocast(*model), "weights": copy.deepcopy(model).half()}[how]
    with torch.autocast("cpu", dtype=torch.float16, enabled=how == "autocast"):
        x_adv = attack(given, x, y)
    assert torch.equal(x_adv, attack(model, x, y))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("steps", [0, 40])
def test_16_bit_inputs_stay_inside_and_use_the_radius(dtype, norm, steps):
    model, x, y = confident()
    model, x, radius = model.to(dtype), (0.9 * x).to(dtype), 8 / 255 if norm == "linf" else 0.05
    x_adv = PGD(radius, radius / 20, steps, norm, (0, 0.9001), restarts=2)(model, x, y, key=KEY)
    distance = (x_adv.double() - x.double()).norm(torch.inf if norm == "linf" else 2, dim=1)
    assert x_adv.dtype == dtype and x_adv.min() >= 0 and x_adv.double().max() <= 0.9001
    assert distance.max() <= radius * (1 + 1e-6) and distance.median() > 0.95 * radius


@pytest.mark.parametrize("dtype", HALVES)
def test_robust_accuracy_of_a_16_bit_model(dtype):
    (model, x, y), attack = confident(), PGD(0.01, 0.001, 15)
    expected = robust_accuracy(model, x, y, attack, key=KEY)
    with torch.autocast("cpu", dtype=dtype):
        assert robust_accuracy(model, x, y, attack, key=KEY) == expected
    # With 16-bit weights the model's own rounding costs it some examples too.
    assert 0.5 < robust_accuracy(model.to(dtype), x, y, attack, key=KEY) <= expected + 0.006
