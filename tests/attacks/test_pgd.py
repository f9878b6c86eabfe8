from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dpadv import FGSM, PGD, robust_accuracy
from dpadv.attacks import kl_divergence, margin, survives
from dpadv.replay import Replayed
from dpadv_kernels import stream_state
from tests import zoo

KEY = b"k" * 32


def cnn():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3))


def batch(size=8):
    return torch.rand(size, 2, 5, 5), torch.arange(size) % 3


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_reaches_the_known_optimum_of_a_linear_model(norm):
    model, x, y = nn.Linear(20, 2), torch.randn(150, 20), torch.arange(150) % 2
    uphill = (model.weight[1 - y] - model.weight[y]).detach()
    best = x + 0.3 * (uphill.sign() if norm == "linf" else F.normalize(uphill))
    for attack in (FGSM(0.3, norm, None), PGD(0.3, 0.3, 20, norm, None), PGD(0.3, 0.3, 20, norm, None, loss=margin)):
        torch.testing.assert_close(attack(model, x, y), best, atol=1e-3, rtol=0)


@given(st.sampled_from(["linf", "l2"]), st.floats(0, 3), st.integers(0, 3), st.integers(1, 2), st.booleans())
def test_stays_in_the_ball_and_the_box(norm, radius, steps, restarts, per_channel):
    x, y = batch()
    upper = torch.tensor([1.0, 2.0]).view(2, 1, 1) if per_channel else 1
    x_adv = PGD(radius, 0.5, steps, norm, (0, upper), restarts)(cnn(), x, y)
    distance = (x_adv - x).flatten(1).norm(float("inf") if norm == "linf" else 2, dim=1)
    assert (distance <= radius + 1e-5).all()
    assert (x_adv >= 0).all() and (x_adv <= upper).all() and x_adv.is_contiguous()


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_leaves_the_model_as_it_was(context):
    model = cnn()
    model[2].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    with context():
        x, y = batch()
        x_adv = PGD(0.1, 0.05, 2)(model, x, y)
    assert not x_adv.requires_grad and not torch.equal(x, x_adv)
    assert [layer.training for layer in model] == [True, True, False, True, True, True]
    assert model[0].weight.grad.eq(1).all() and model[0].bias.grad is None
    assert model[1].running_mean.eq(0).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("other", [0.5, float("nan")])
@pytest.mark.parametrize("mixes", [False, True])
def test_no_example_depends_on_another(norm, other, mixes):
    model = zoo.Net(lambda m, x: m.cnn(x * (1 + 9 * x.mean(0))), cnn=cnn()) if mixes else cnn()
    x, y = batch()
    attack = PGD(0.3, 0.1, 4, norm, restarts=2)
    before = attack(model, x, y, key=KEY)
    x[0] = other
    assert torch.equal(attack(model, x, y, key=KEY)[1:], before[1:])


def test_starts_are_secret_unless_keyed():
    model, (x, y), attack = cnn(), batch(), PGD(0.1, 0, 0)

    def start(**key):
        torch.manual_seed(0)
        return attack(model, x, y, **key)

    assert not torch.equal(start(), start())
    assert torch.equal(start(key=KEY), start(key=KEY))


def test_restarts_keep_each_examples_worst():
    model, (x, y) = cnn().eval(), batch(40)
    once, often = (model(PGD(0.5, 0, 0, restarts=n)(model, x, y, key=KEY)) for n in (1, 8))
    right_once, right_often = once.argmax(1) == y, often.argmax(1) == y
    assert not (right_often & ~right_once).any() and right_often.sum() < right_once.sum()
    gain = F.cross_entropy(often, y, reduction="none") - F.cross_entropy(once, y, reduction="none")
    assert (gain[right_once == right_often] >= -1e-6).all()


def test_trades_objective_rises():
    model, (x, _) = cnn().eval(), batch()
    clean = model(x).detach()
    start, end = (PGD(0.1, 0.03, steps, loss=kl_divergence)(model, x, clean, key=KEY) for steps in (0, 6))
    assert (kl_divergence(model(end), clean) > kl_divergence(model(start), clean)).all()


def test_robust_accuracy_is_exact_for_a_linear_model():
    model, pixels = nn.Linear(6, 2), torch.randint(256, (300, 6), dtype=torch.uint8)
    model.bias.data = -model.weight.data.sum(1) / 2
    y = torch.arange(300) % 2
    gap = -margin(model(pixels / 255), y)
    reach = 0.05 * (model.weight[0] - model.weight[1]).abs().sum()
    assert torch.equal(survives(model, pixels, y, FGSM(0.05, bounds=None), batch_size=70), gap > reach)
    assert robust_accuracy(model, pixels, y, None) == (gap > 0).double().mean()


def test_bad_input():
    model, (x, y) = cnn(), batch()
    assert PGD(0.1, 0.1, 1)(model, x[:0], y[:0]).shape == (0, 2, 5, 5)
    for call, message in [
        (lambda: PGD(-1, 0.1, 1), "radius"),
        (lambda: PGD(1, 0.1, 1, norm="l1"), "norm"),
        (lambda: PGD(0.1, 0.1, 1)(model, 2 * x - 1, y), "outside the attack's bounds"),
        (lambda: PGD(0.1, 0.1, 1)(model, x.byte(), y), "floats"),
        (lambda: PGD(0.1, 0.1, 1, loss=F.cross_entropy)(model, x, y), "each example"),
        (lambda: robust_accuracy(model, x[:0], y[:0], None), "no examples"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_grey_model_is_attacked_in_channels_last_and_keeps_its_own_layout():
    seen = []

    class Grey(nn.Conv2d):
        rowwise = True

        def forward(self, x):
            seen.append(super().forward(2 * x))
            return seen[-1].mean((2, 3))

    model = Grey(1, 4, 3)
    weight, strides = model.weight.detach().clone(), model.weight.stride()
    PGD(0.1, 0.05, 1)(model, torch.rand(2, 1, 6, 6), torch.arange(2))
    assert seen[0].is_contiguous(memory_format=torch.channels_last)
    assert model.weight.stride() == strides and torch.equal(model.weight, weight)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: F.cross_entropy(z - z.mean(0), y, reduction="none") + z[:, 0],
        lambda z, y: F.cross_entropy(z, y, reduction="none") * z.sum().sign(),
        lambda z, y: z[torch.arange(len(y)), y] * float(z.detach().sum()),
    ],
    ids=["centred", "signed", "through a float"],
)
@pytest.mark.filterwarnings("ignore::dpadv.gradients.SlowPathWarning")
def test_a_loss_that_mixes_rows_sees_each_example_alone(loss):
    model, (x, y) = nn.Sequential(nn.Flatten(), nn.Linear(50, 3)), batch()
    attack = PGD(0.1, 0.05, 3, bounds=None, random_start=False, restarts=2, loss=loss)
    x[0] = 100
    alone = torch.cat([attack(model, x[row : row + 1], y[row : row + 1]) for row in range(len(x))])
    assert torch.equal(attack(model, x, y), alone) and (alone != x).flatten(1).any(1).all()


def test_a_loss_that_holds_other_examples_rows_is_refused():
    model, (x, y) = cnn().eval(), batch()
    clean = model(x).detach()
    with pytest.raises(ValueError, match="pass that as the targets"):
        PGD(0.1, 0.05, 1, loss=lambda z, _: (z - clean).square().sum(1))(model, x, y)


def test_a_users_loss_gets_the_models_own_outputs():
    model, (x, y) = nn.Sequential(nn.Flatten(), nn.Linear(50, 1), nn.Sigmoid(), nn.Flatten(0)), batch()
    y = (y > 0).double().numpy()
    assert torch.equal(FGSM(0.1, loss=nn.BCELoss(reduction="none"))(model, x, y), FGSM(0.1)(model, x, y))


def test_restarts_of_a_targeted_attack_keep_the_hits():
    model, (x, y) = nn.Sequential(nn.Flatten(), nn.Linear(50, 3)), batch(40)
    attacks = (PGD(0.5, 0, 0, restarts=n, loss=lambda z, y: -margin(z, y)) for n in (1, 8))
    once, often = (model(attack(model, x, y, key=KEY)).argmax(1) == y for attack in attacks)
    assert not (once & ~often).any() and often.sum() > once.sum()


@dataclass(frozen=True)
class Shifted(PGD):
    shift: float = 0.0

    def perturb(self, model, x, y, stream, scale=1.0, rows=None):
        return x + self.shift


class Called(PGD):
    def __init__(self, shift):
        super().__init__(0.1, 0.1, 1, bounds=None)
        self.shift = shift

    def __call__(self, model, x, y):
        return x + self.shift


@pytest.mark.parametrize(
    "attack", [Shifted(0.1, 0.1, 1, bounds=None, restarts=2, shift=-5), Called(-5), lambda model, x, y: x.sub_(5)]
)
def test_survives_runs_the_attack_that_it_was_given(attack):
    x = torch.arange(0.5, 10)[:, None]
    assert torch.equal(survives(lambda x: x, x, [1] * 10, attack), x[:, 0] > 5)


def test_replace_keeps_the_type_and_checks_the_settings():
    assert Called(3).replace(radius=0.2).shift == 3 and FGSM(0.1).replace(radius=0.2) == FGSM(0.2)
    for changes, message in [({"radius": -1}, "0 or more"), ({"eps": 1}, "no setting 'eps'")]:
        with pytest.raises(ValueError, match=message):
            FGSM(0.1).replace(**changes)


@pytest.mark.filterwarnings("error::dpadv.replay.ReplayWarning")
@pytest.mark.parametrize("loss", [None, lambda z, y: (z - y).abs()])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_perturb_can_be_recorded_whatever_the_task(dtype, norm, loss):
    model = zoo.Net(lambda m, x: (m.cnn(x).softmax(1), x.flatten(1)), cnn=cnn()).to(dtype)
    attack = PGD(torch.tensor([0.1, 0.2]), 0.05, 2, norm, restarts=2, loss=loss)
    replayed = Replayed(lambda x, y, stream: attack.perturb(model, x, y, stream), model.eval())
    for _ in range(7):
        x, y = batch()[0].to(dtype), torch.rand(8, 3).softmax(1)
        expected = attack.perturb(model, x, y, stream_state(KEY, x.device))
        assert torch.equal(replayed(x, y, stream_state(KEY, x.device)), expected)
