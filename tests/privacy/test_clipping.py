"""The bound itself: no record moves the sum by more than C."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dpadv import PrivacyError, clipped_grad_sum, per_example_grads
from tests import oracle, zoo

C = 0.5
PRECISIONS = ["fp32", "autocast", "bf16"]


def clipped(model, loss, x, y, precision="fp32", **options):
    if precision == "bf16":
        model, x = model.bfloat16(), x.bfloat16() if x.is_floating_point() else x
    with torch.autocast("cpu", enabled=precision == "autocast"):
        return oracle.flat(clipped_grad_sum(model, loss, x, y, **{"max_grad_norm": C} | options))


def influences(model, loss, x, y, precision="fp32", **options):
    whole = clipped(model, loss, x, y, precision, **options)
    assert whole.isfinite().all()
    keep = ~torch.eye(len(x), dtype=torch.bool)
    return torch.stack([(whole - clipped(model, loss, x[k], y[k], precision, **options)).norm() for k in keep])


def inner(output, target):
    return (output.float() * target).sum()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["group norm", "transformer", "embedding, tied", "gru", "weight standardisation"])
def test_removing_a_record_moves_the_sum_by_at_most_c(name, precision):
    model, (x,), y = zoo.build(name)
    moved = influences(model, lambda out, y: 100 * zoo.loss(out.float(), y), x, y, precision)
    assert moved.min() > 0.9 * C
    assert moved.max() <= C * (1 + 1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("poison", [math.nan, math.inf, 3e38, 1e25])
@pytest.mark.parametrize("name", ["group norm", "linear, short sequence", "conv2d, wide"])
def test_a_record_that_overflows_or_holds_nan_is_bounded_and_spares_the_rest(name, poison, precision):
    model, (x,), y = zoo.build(name)
    x[2].view(-1)[::3] = poison
    moved = influences(model, lambda out, y: 100 * zoo.loss(out.float(), y), x, y, precision)
    assert moved.max() <= C * (1 + 1e-5)
    assert moved[[0, 1, 3, 4, 5]].min() > 0.9 * C
    assert math.isfinite(poison) or moved[2] < 1e-5 * C


@given(st.sampled_from(PRECISIONS), st.integers(0, 12), st.integers(-8, -2), st.integers(0, 99), st.booleans())
def test_gradients_that_cancel_stay_bounded(precision, magnitude, residue, seed, convolution):
    torch.manual_seed(seed)
    a, g = torch.randn(4, 1, 96) * 10.0**magnitude, torch.randn(4, 1, 80)
    x, y = torch.cat([a, a * (1 + 10.0**residue * torch.randn_like(a))], 1), torch.cat([g, -g], 1)
    model = nn.Conv1d(96, 80, 1, bias=False) if convolution else nn.Linear(96, 80, bias=False)
    x, y = (x.mT, y.mT) if convolution else (x, y)
    assert influences(model, inner, x, y, precision).max() <= C * (1 + 1e-3)


@given(st.integers(0, 10), st.integers(-8, -2))
def test_tied_uses_that_cancel_stay_bounded(magnitude, residue):
    def forward(m, x):
        ids = torch.zeros(1, 1, dtype=torch.long)
        return (m.table(ids) * x).sum((1, 2)) - F.linear(x * (1 + 10.0**residue), m.table.weight)[:, 0, 0]

    model, x = zoo.Net(forward, table=nn.Embedding(70, 64)), torch.randn(3, 1, 64) * 10.0**magnitude
    assert influences(model, inner, x, torch.ones(3)).max() <= C * (1 + 1e-3)


def test_a_class_weighted_loss_cannot_couple_examples():
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([1e-3, 1e3]))
    moved = influences(nn.Linear(5, 2), criterion, torch.randn(12, 5), torch.arange(12).eq(0).long())
    assert 0 < moved.max() <= C * (1 + 1e-5)


def test_per_layer_and_automatic_clipping_and_pieces_follow_their_formulas():
    model, (x,), y = zoo.build("in-place residual")
    grads = oracle.example_grads(model, lambda m, x, y: zoo.loss(m(x), y), x, y)
    bounds = [rows.flatten(1).norm(dim=1).median().item() for rows in grads.values()]
    per_layer = {
        name: torch.tensordot((bound / rows.flatten(1).norm(dim=1)).clamp(max=1), rows, 1)
        for (name, rows), bound in zip(grads.items(), bounds, strict=True)
    }
    oracle.assert_same(clipped_grad_sum(model, zoo.loss, x, y, max_grad_norm=bounds), per_layer, 1e-4)
    automatic = {name: torch.tensordot(C / (oracle.norms(grads) + 0.01), rows, 1) for name, rows in grads.items()}
    actual = clipped_grad_sum(model, zoo.loss, x, y, max_grad_norm=C, automatic=True, max_physical_batch_size=4)
    oracle.assert_same(actual, automatic, 1e-4)


def test_an_empty_batch_sums_to_zero():
    model, x, y = nn.Linear(3, 2), torch.zeros(0, 3), torch.zeros(0, dtype=torch.long)
    assert clipped(model, F.cross_entropy, x, y).eq(0).all()
    assert per_example_grads(model, F.cross_entropy, x, y)["weight"].shape == (0, 2, 3)


def test_dropout_masks_are_secret_unless_seeded():
    def masks(**seed):
        torch.manual_seed(0)
        return per_example_grads(nn.Sequential(nn.Dropout(), nn.Linear(64, 1)), torch.sum, torch.ones(2, 64), **seed)

    assert not torch.equal(masks()["1.weight"], masks()["1.weight"])
    assert torch.equal(masks(seed=1)["1.weight"], masks(seed=1)["1.weight"])


class Remembers(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.layer = write, nn.Linear(3, 3)
        self.register_buffer("seen", torch.zeros(3))

    def forward(self, x):
        self.write(self, x.detach().mean(0))
        return self.layer(x)


@pytest.mark.parametrize(
    "write",
    [
        lambda m, mean: m.seen.copy_(mean),
        lambda m, mean: setattr(m, "seen", mean),
        lambda m, mean: m.seen.data.add_(mean),
        lambda m, mean: setattr(m.seen, "data", mean),
        lambda m, mean: m.seen.fill_(mean[0].item()),
        lambda m, mean: m.seen.fill_(int((mean > 0).sum())),
        lambda m, mean: m.seen.add_(1) if mean[0] > 0 else None,
        lambda m, mean: m.layer.bias.data.copy_(mean),
    ],
)
def test_state_written_from_data_is_refused_and_undone(write):
    model = Remembers(write)
    before = oracle.flat(model.state_dict())
    with pytest.raises(PrivacyError, match="writes to"):
        per_example_grads(model, torch.sum, torch.rand(4, 3))
    assert torch.equal(oracle.flat(model.state_dict()), before)


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(3, affine=False),
        nn.BatchNorm1d(3, track_running_stats=False).eval(),
        nn.InstanceNorm1d(3, track_running_stats=True),
    ],
)
def test_statistics_are_refused(layer):
    with pytest.raises(PrivacyError, match="statistics"):
        per_example_grads(nn.Sequential(nn.Conv1d(3, 3, 1), layer), torch.sum, torch.randn(4, 3, 5))
    assert layer.running_mean is None or layer.running_mean.eq(0).all()


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((torch.ones(3, 2), torch.ones(4)), {}, "rows"),
        ((torch.ones(3, 2), 1.0), {}, "tensors"),
        ((torch.ones(3, 2),), {"max_grad_norm": 0}, "positive"),
        ((torch.ones(3, 2),), {"max_grad_norm": [1.0]}, "one bound for each"),
    ],
)
def test_bad_input(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        clipped_grad_sum(nn.Linear(2, 2), torch.sum, *inputs, **{"max_grad_norm": 1} | options)
