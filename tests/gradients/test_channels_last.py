"""The GroupNorm kernel and safe average pooling, on every route on which we choose channels-last."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from dpadv import FGSM, per_example_grads
from dpadv.gradients import SlowPathWarning, channels_last, channels_last_ops
from dpadv.training.preparation import lay_out
from tests import oracle, zoo
from tests.kernels.harness import interpreter

pytestmark = pytest.mark.filterwarnings("error::dpadv.gradients.SlowPathWarning")


def expected_grads(model, x, y):
    return oracle.example_grads(model, lambda m, x, y: zoo.loss(m(x), y), x, y)


def directly(model, x, y):
    """The mean gradient, as non-private training takes it."""
    lay_out(model, torch.channels_last).zero_grad()
    with channels_last_ops(x):
        zoo.loss(model(x.to(memory_format=torch.channels_last) if x.dim() == 4 else x), y).backward()
    return {name: param.grad for name, param in model.named_parameters()}


@pytest.mark.parametrize("name", ["group norm", "group norm, frames", "group norm, no weights"])
def test_the_engine_and_a_direct_call_use_the_group_norm_kernel(name):
    model, (x,), y = zoo.build(name)
    expected = expected_grads(model, x, y)
    with interpreter() as launched:
        oracle.assert_same(per_example_grads(model, zoo.loss, x, y), expected, 1e-4)
        assert launched.count("_forward_kernel") == launched.count("_backward_kernel") == 1
        if x.dim() == 4:
            oracle.assert_same(directly(model, x, y), {name: rows.mean(0) for name, rows in expected.items()}, 1e-4)
            assert launched.count("_backward_kernel") == 2


def test_a_frozen_group_norm_weight_leaves_its_bias_exact():
    model, (x,), y = zoo.build("group norm")
    model[0].requires_grad_(False)
    model[1].weight.requires_grad_(False)
    with interpreter():
        oracle.assert_same(per_example_grads(model, zoo.loss, x, y), expected_grads(model, x, y), 1e-4)


def test_an_attack_uses_the_group_norm_kernel():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(36, 3))
    x, y = torch.rand(3, 2, 5, 5), torch.arange(3)
    expected = FGSM(0.1)(model, x, y)
    with interpreter() as launched:
        torch.testing.assert_close(FGSM(0.1)(model, x, y), expected)
    assert "_backward_kernel" in launched


def test_the_group_norm_kernel_allows_a_gradient_penalty():
    def penalty_grads(model, x):
        x = x.to(memory_format=torch.channels_last).requires_grad_()
        with channels_last_ops(x):
            out = model(x)
        (slope,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return dict(enumerate(torch.autograd.grad(slope.square().sum(), list(model.parameters()))))

    model, (x,), _ = zoo.build("group norm")
    expected = penalty_grads(copy.deepcopy(model).double(), x.double())
    with interpreter() as launched:
        oracle.assert_same(penalty_grads(model, x), expected, 1e-4)
    assert "_forward_kernel" in launched


class FaultyPooling(TorchDispatchMode):
    """As CUDA's kernel for channels-last inputs did, this forgets the padding when it locates an input pixel."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.avg_pool2d_backward.default and args[1].dim() == 4 and args[1].stride(1) == 1:
            padding = (list(args[4]) * 2)[:2]
            return F.pad(result, (padding[1], -padding[1], padding[0], -padding[0]))
        return result


def pooling(pool):
    def forward(m, x):
        return m.head(pool(m, x).flatten(1))

    return lambda: zoo.Net(forward, conv=nn.Conv2d(2, 4, 3, padding=1), head=nn.Linear(100, 3))


def block(m, x):
    return F.avg_pool2d(m.conv(x), 3, 1, 1).tanh()


POOLS = {
    "stock layers": lambda: nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1), nn.AvgPool2d(3, 1, (1, 1)), nn.Flatten(), nn.Linear(100, 3)
    ),
    "by keyword": pooling(lambda m, x: F.avg_pool2d(m.conv(x), kernel_size=(1, 3), stride=1, padding=(0, 1))),
    "1d": pooling(lambda m, x: F.avg_pool1d(m.conv(x).flatten(2), 3, 1, 1)),
    "as written": pooling(lambda m, x: block(m, x) * len(m.conv(x).stride())),
    "one by one": pooling(lambda m, x: block(m, x) * (x.abs().max().item() > 0)),
    "checkpoint": pooling(lambda m, x: checkpoint(block, m, x, use_reentrant=False)),
    "reentrant checkpoint": pooling(lambda m, x: checkpoint(block, m, x + 0 * m.head.bias[0], use_reentrant=True)),
}


@pytest.mark.parametrize("route", ["engine", "direct", "attack"])
@pytest.mark.parametrize("name", POOLS)
def test_padded_average_pooling_survives_a_faulty_backward(name, route, monkeypatch):
    if (name, route) == ("reentrant checkpoint", "attack"):
        pytest.skip("torch takes no input gradient through a reentrant checkpoint")
    model, x, y, labels = POOLS[name](), torch.rand(4, 2, 5, 5), torch.randn(4, 1), torch.arange(4) % 3

    def run():
        if route == "attack":
            return FGSM(0.1)(model, x, labels)
        return oracle.flat(per_example_grads(model, zoo.loss, x, y) if route == "engine" else directly(model, x, y))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SlowPathWarning)
        expected = run()
        lay_out(model, torch.channels_last)  # as the trainer does
        with FaultyPooling():
            assert not torch.allclose(run(), expected, atol=1e-3)
            monkeypatch.setattr(channels_last, "pools_wrongly", lambda device: True)
            torch.testing.assert_close(run(), expected, atol=1e-5, rtol=1e-5)
