"""Weight standardisation: what is recognised, and that the bound holds where the pull-back cancels.

test_exactness.py holds every one of these models to the oracle.
"""

import pytest
import torch
import torch.nn.functional as F

from dpadv import clipped_grad_sum
from dpadv.gradients import example_gradients
from dpadv.gradients.forms import Dense, Outer, Standardised
from dpadv.models import build_model
from dpadv.models.wide_resnet import StandardisedConv2d
from tests import oracle, zoo
from tests.kernels.harness import backend_override, interpreter

pytestmark = pytest.mark.filterwarnings("error::dpadv.gradients.SlowPathWarning")
C = 0.5


def form_of(name, param):
    model, inputs, targets = zoo.build(name)
    grads = example_gradients(model, lambda x, y: zoo.loss(model(x), y), *inputs, targets)
    return grads.forms[model.get_parameter(param)]


@pytest.mark.parametrize("name", zoo.STANDARDISATIONS)
def test_the_usual_ways_to_write_it_are_recognised(name):
    assert type(form_of(f"standardised, {name}", "conv.weight")) is Standardised


@pytest.mark.parametrize("name", zoo.NEAR_MISSES)
def test_near_misses_are_pulled_back_by_autograd(name):
    assert type(form_of(f"almost standardised, {name}", "conv.weight")) is Dense


@pytest.mark.parametrize(
    ("name", "param", "inner"),
    [
        ("standardised conv", "weight", Dense),
        ("standardised conv, wide", "weight", Outer),
        ("standardised conv, twice", "c.weight", Outer),
        ("standardised, grouped", "c.weight", Outer),
        ("standardised, transposed", "c.weight", Outer),
        ("standardised linear", "a.weight", Outer),
    ],
)
def test_big_gradients_are_not_materialised(name, param, inner):
    assert type(form_of(name, param).inner) is inner


def test_the_wide_resnet_equals_the_oracle():
    model, x, y = build_model("wrn-16-4", (3, 8, 8), 4).double(), torch.rand(3, 3, 8, 8).double(), torch.arange(3)
    bound, expected = oracle.clip_half(oracle.example_grads(model, lambda m, x, y: F.cross_entropy(m(x), y), x, y))
    oracle.assert_same(clipped_grad_sum(model, F.cross_entropy, x, y, max_grad_norm=bound), expected, 1e-9)


@pytest.fixture(params=["torch", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    with (
        interpreter()
        if request.param == "interpreter"
        else backend_override("torch" if request.param == "torch" else "triton")
    ):
        yield "cuda" if request.param == "gpu" else "cpu"


FILTERS = {
    "ordinary": lambda w: w,
    "one constant": lambda w: w.index_fill(0, torch.tensor([0]), 0.3),
    "nearly constant": lambda w: 0.3 + 1e-6 * w,
    "large mean": lambda w: w + 3000,
    "mixed scales": lambda w: w * torch.logspace(-6, 6, len(w)).view(-1, 1, 1, 1),
}


def cancelling_records(weight, side):
    """(images, output gradients) whose gradient for filter 0 lies almost wholly where the Jacobian is 0."""
    centred = (weight[0].double() - weight[0].double().mean()).float()
    along = (centred / centred.norm().clamp(min=1e-30)).repeat(1, side // 3, side // 3)
    ones, noise = torch.ones_like(along), torch.randn_like(along)
    images = [ones, along, ones + 1e-4 * noise, along + 1e-7 * noise, ones / 7 - 3 * along, noise]
    grads = torch.zeros(len(images), len(weight), side // 3, side // 3)
    grads[:, 0] = 1.1
    grads[0] = 0.7  # a constant image cancels for every filter
    grads[-1] = torch.randn_like(grads[-1])
    return torch.stack(images), grads


@pytest.mark.parametrize("precision", ["fp32", "autocast", "bf16"])
@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize(("outputs", "side", "inner"), [(5, 27, Dense), (20, 6, Outer)])
def test_a_record_that_cancels_adds_at_most_c(outputs, side, inner, filters, precision, device):
    model = StandardisedConv2d(15, outputs, 3, stride=3, bias=False)
    model.weight.data = FILTERS[filters](model.weight.data)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    x, y = cancelling_records(model.to(dtype).weight.detach(), side)
    model, x, y = model.to(device), x.to(device, dtype), 1e9 * y.to(device)

    def loss(out, y):
        return (out.float() * y).sum()

    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        grads = example_gradients(model, lambda x, y: loss(model(x), y), x, y)
        added = [
            clipped_grad_sum(model, loss, *row, max_grad_norm=C) for row in zip(x[:, None], y[:, None], strict=True)
        ]
    assert type(grads.forms[model.weight].inner) is inner
    lengths = torch.stack([oracle.flat(total).norm() for total in added])
    assert lengths.max() <= C
    assert lengths[-1] > 0.99 * C  # an ordinary record is not clipped by more than it needs


@pytest.mark.parametrize("name", ["standardised conv", "standardised conv, wide"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e25])
def test_a_record_that_overflows_spares_the_rest(name, poison, device):
    model, (x,), y = zoo.build(name)
    model, x, y = model.to(device), x.to(device), y.to(device)
    expected = clipped_grad_sum(model, zoo.loss, x[1:], y[1:], max_grad_norm=C)
    x[0].view(-1)[::3] = poison
    oracle.assert_same(clipped_grad_sum(model, zoo.loss, x, y, max_grad_norm=C), expected, 1e-5)


def test_a_filter_with_no_jacobian_drops_every_record(device):
    model, (x,), y = zoo.build("weight standardisation")  # it divides by the bare standard deviation
    model.conv.weight.data[1] = 0.25
    sums = clipped_grad_sum(model.to(device), zoo.loss, x.to(device), y.to(device), max_grad_norm=C)
    assert oracle.flat(sums).eq(0).all()


def test_a_constant_filter_equals_the_oracle():
    model, (x,), y = zoo.build("standardised, std")
    model.conv.weight.data[1] = 0.25
    bound, expected = oracle.clip_half(oracle.example_grads(model, lambda m, x, y: zoo.loss(m(x), y), x, y))
    actual = clipped_grad_sum(model.double(), zoo.loss, x.double(), y.double(), max_grad_norm=bound)
    oracle.assert_same(actual, expected, 1e-9)
