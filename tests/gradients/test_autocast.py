"""The built-in models under bf16 autocast, the trainer's default on a GPU."""

import pytest
import torch
import torch.nn.functional as F

from dpadv import clipped_grad_sum, per_example_grads
from dpadv.gradients import example_gradients
from dpadv.gradients.forms import Outer
from dpadv.models import build_model
from dpadv.models.build import BUILT_IN
from tests import oracle

pytestmark = pytest.mark.filterwarnings("error::dpadv.gradients.SlowPathWarning")


def loss(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def setting(name, device="cpu"):
    model = build_model(name, (3, 24, 24), 4).to(device)
    return model, torch.rand(4, 3, 24, 24, device=device), torch.arange(4, device=device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.null_gpu)])
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_first_route_takes_them_and_keeps_sixteen_bit_pairs(name, device):
    (model, x, y), tries = setting(name, device), []

    def example_loss(x, y):
        tries.append(1)
        return loss(model(x), y)

    with torch.autocast(device, torch.bfloat16):
        grads = example_gradients(model, example_loss, x, y)
    assert len(tries) == 1
    assert set(grads.forms) == set(model.parameters())
    for form in grads.forms.values():
        if isinstance(pair := getattr(form, "inner", form), Outer):
            assert pair.a.dtype == pair.g.dtype == torch.bfloat16


@pytest.mark.parametrize("name", BUILT_IN)
def test_they_are_as_near_the_oracle_as_plain_autocast_is(name):
    model, x, y = setting(name)
    expected = oracle.example_grads(model, lambda m, x, y: loss(m(x), y), x, y)
    with torch.autocast("cpu", torch.bfloat16):
        ours = per_example_grads(model, loss, x, y)
        bound, clipped = oracle.clip_half({key: rows.double() for key, rows in ours.items()})
        oracle.assert_same(clipped_grad_sum(model, loss, x, y, max_grad_norm=bound), clipped, 1e-3)
        rows = [torch.autograd.grad(loss(model(x[[b]]), y[[b]]), list(model.parameters())) for b in range(len(x))]
    plain = [torch.stack(grads) for grads in zip(*rows, strict=True)]
    ours_error, plain_error = ((oracle.flat(grads) - oracle.flat(expected)).norm() for grads in (ours, plain))
    assert ours_error <= 1.5 * plain_error
