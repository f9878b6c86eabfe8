import warnings

import pytest
import torch
import torchvision
from torch import nn

from dpadv import clipped_grad_sum, per_example_grads
from dpadv.gradients import SlowPathWarning, example_gradients
from dpadv.gradients.forms import Blocks, Dense, Outer, Rows, Tied
from tests import oracle, zoo

pytestmark = pytest.mark.filterwarnings("error::dpadv.gradients.SlowPathWarning")


def check(name):
    model, inputs, targets = zoo.build(name)
    expected = oracle.example_grads(model, lambda m, *b: zoo.loss(m(*b[:-1]), b[-1]), *inputs, targets)
    bound, clipped = oracle.clip_half(expected)
    oracle.assert_same(clipped_grad_sum(model, zoo.loss, inputs, targets, max_grad_norm=bound), clipped, 1e-3)

    # In float64 nothing is left to hide behind. Hugging Face takes its loss in float32 whatever the model's type.
    tolerance = 1e-5 if hasattr(model, "inner") else 1e-9
    inputs = [column.double() if column.is_floating_point() else column for column in inputs]
    model, targets = model.double(), targets.double()
    oracle.assert_same(per_example_grads(model, zoo.loss, inputs, targets), expected, tolerance)
    oracle.assert_same(clipped_grad_sum(model, zoo.loss, inputs, targets, max_grad_norm=bound), clipped, tolerance)
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("name", zoo.FAST)
def test_equals_the_oracle_on_the_fast_path(name):
    check(name)


@pytest.mark.parametrize("name", zoo.SLOW)
def test_equals_the_oracle_one_by_one_and_says_so_once(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(name)
    assert sum(warning.category is SlowPathWarning for warning in caught) == 1


@pytest.mark.parametrize(
    ("name", "param", "form"),
    [
        ("linear", "weight", Outer),
        ("linear, short sequence", "weight", Outer),
        ("linear, long sequence", "weight", Dense),
        ("conv2d, wide", "weight", Outer),
        ("embedding", "weight", Rows),
        ("embedding, tied", "table.weight", Tied),
        ("self-attention", "mha.in_proj_weight", Outer),
        ("cross-attention", "mha.in_proj_weight", Blocks),
        ("weight and its transpose", "a.weight", Outer),
        ("gru", "rnn.weight_hh_l0", Outer),
        ("gpt-2", "inner.transformer.h.0.mlp.c_fc.weight", Outer),
    ],
)
def test_big_gradients_are_not_materialised(name, param, form):
    model, inputs, targets = zoo.build(name)
    grads = example_gradients(model, lambda *b: zoo.loss(model(*b[:-1]), b[-1]), *inputs, targets)
    assert type(grads.forms[model.get_parameter(param)]) is form


def test_each_example_gets_its_own_dropout_mask_even_on_a_parameter():
    model = zoo.Net(lambda m, x: x * nn.functional.dropout(m.w, 0.5), w=torch.ones(64))
    grads = per_example_grads(model, torch.sum, torch.ones(8, 64))["w"]
    assert set(grads.unique().tolist()) == {0.0, 2.0}
    assert len(grads.unique(dim=0)) == 8


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torchvision.ops.stochastic_depth(x, 0.5, "row"),
        lambda x: x * torch.distributions.Normal(0.0, 1.0).rsample((1, 1)),
    ],
)
def test_in_place_random_draws_differ_between_examples_and_stay_fast(draw):
    model = zoo.Net(lambda m, x: draw(x * m.w), w=torch.ones(1))
    assert per_example_grads(model, torch.sum, torch.ones(400, 1))["w"].std().item() == pytest.approx(1, abs=0.2)


def test_a_draw_that_is_read_from_the_filled_tensor_is_not_lost():
    def forward(m, x):
        noise = torch.zeros(1)
        noise.uniform_(1, 2)
        return x * m.w * noise

    with pytest.warns(SlowPathWarning):
        grads = per_example_grads(zoo.Net(forward, w=torch.ones(1)), torch.sum, torch.ones(9, 1))["w"]
    assert grads.min() >= 1 and len(grads.unique()) == 9


def test_a_fault_in_the_callers_code_surfaces_and_leaves_the_fast_path_open():
    model = nn.Linear(4, 2)
    with pytest.raises(RuntimeError, match="shapes"):
        per_example_grads(model, torch.sum, torch.ones(3, 5))
    assert per_example_grads(model, torch.sum, torch.ones(3, 4))["weight"].eq(1).all()
