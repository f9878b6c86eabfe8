import socket
import sys

import numpy as np
import pytest
import torch
from torch import nn

from dpadv import FGSM, PGD
from dpadv.audit import audit_robustness
from dpadv.audit.robustness import masks_gradients
from tests.attacks.forms import ONE_LOGIT


@pytest.fixture
def short_autoattack(monkeypatch):
    """The real attacks, for fewer iterations, and with no way to open a socket."""
    pyautoattack = pytest.importorskip("pyautoattack")
    run = pyautoattack.AutoAttack.run_standard_evaluation

    def shortened(self, *args, **kwargs):
        self.apgd.n_iter = self.apgd_targeted.n_iter = self.fab.n_iter = 10
        self.square.n_queries = 100
        with monkeypatch.context() as offline:
            offline.setattr(socket, "socket", None)
            return run(self, *args, **kwargs)

    monkeypatch.setattr(pyautoattack.AutoAttack, "run_standard_evaluation", shortened)


def linear_problem(classes=2, shape=(1, 6, 6), count=200):
    model = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), classes))
    x = 0.25 + 0.5 * torch.rand(count, *shape)
    with torch.no_grad():
        model[1].bias -= model(x).mean(dim=0)
        return model, (x, model(x).argmax(dim=1))


def test_figures_equal_the_exact_robust_accuracy_of_a_linear_model(short_autoattack):
    model, (x, y) = linear_problem()
    with torch.no_grad():
        distance = model(x).diff().abs().flatten() / model[1].weight.diff(dim=0).abs().sum()
    result = audit_robustness(model, (x, y), PGD(0.02, 0.01, 6, restarts=2), autoattack=200)
    exact = [(distance > point.radius).double().mean().item() for point in result.curve]
    assert [point.accuracy.value for point in result.curve] == pytest.approx(exact)
    assert 0.2 < exact[4] < 0.8
    assert [result.fgsm.value, result.pgd.value, result.autoattack.accuracy.value] == pytest.approx([exact[4]] * 3)
    assert (result.clean.value, result.autoattack.gradient_masking) == (1, False)


class Staircase(nn.Module):
    def forward(self, x):
        return (x * 255).round() / 255


def test_a_model_without_useful_gradients_is_flagged(short_autoattack):
    model, test = linear_problem()
    result = audit_robustness(nn.Sequential(Staircase(), model), test, PGD(0.1, 0.02, 10))
    assert result.autoattack.accuracy.high < 0.5 < result.autoattack.pgd.low
    assert result.autoattack.gradient_masking


@pytest.mark.parametrize(
    ("pgd", "auto", "images", "flagged"),
    [
        (500, 450, 1000, False),
        (500, 380, 1000, True),
        (80, 10, 1000, True),
        (35, 24, 100, False),
        (2, 0, 100, False),
        (0, 0, 100, False),
    ],
)
def test_only_a_large_and_certain_gap_is_masking(pgd, auto, images, flagged):
    assert masks_gradients(np.arange(images) < pgd, np.arange(images) < auto) is flagged


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("classes", "shape"), [(2, (1, 8, 8)), (3, (3, 6, 11)), (4, (3, 11, 6)), (5, (1, 4, 4)), (12, (1, 5, 5))]
)
def test_autoattack_copes_with_few_classes_and_odd_images(short_autoattack, classes, shape, norm):
    model, test = linear_problem(classes, shape, count=8)
    generator_state = torch.get_rng_state()
    result = audit_robustness(model, test, PGD(1e-5, 1e-5, 1, norm=norm))
    assert result.autoattack.accuracy.value == 1
    assert ("apgd-t" in result.autoattack.attacks) == (classes >= 4)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_a_sample_of_a_test_set_sorted_by_class_is_still_a_sample():
    model, (x, y) = linear_problem()
    labels = torch.where(torch.arange(200) < 100, y, 1 - y)
    assert (
        0.3 < audit_robustness(model, (x, labels), PGD(0.01, 0.01, 1), autoattack=0, max_records=60).clean.value < 0.7
    )


def test_a_model_that_is_always_wrong_scores_zero(short_autoattack):
    model, (x, y) = linear_problem()
    result = audit_robustness(model, (x, 1 - y), PGD(0.01, 0.01, 1))
    assert result.pgd.value == result.autoattack.accuracy.value == 0


def test_autoattack_is_not_run_on_inputs_that_it_would_clamp(short_autoattack):
    model, test = linear_problem(count=10)
    assert "[0, 1]" in audit_robustness(model, test, PGD(0.01, 0.01, 1, bounds=(-3, 3))).autoattack_skipped


def test_without_pyautoattack_the_result_says_so(monkeypatch):
    model, test = linear_problem(count=10)
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    missing = audit_robustness(model, test, PGD(0.01, 0.01, 1))
    assert missing.autoattack is None
    assert "pyautoattack is not installed" in missing.autoattack_skipped


@pytest.mark.parametrize("form", ["plain", "sigmoid", "dict", "function, inference mode"])
def test_autoattack_takes_one_logit_in_any_form(short_autoattack, form):
    model, (x, _) = linear_problem(classes=1, count=40)
    logits = model(x).detach()
    exact = (logits.abs() > 0.02 * model[1].weight.abs().sum()).double().mean().item()
    result = audit_robustness(ONE_LOGIT[form](model), (x, logits > 0), PGD(0.02, 0.01, 6))
    assert result.autoattack.accuracy.value == result.pgd.value == exact and 0.2 < exact < 0.8


def test_an_fgsm_with_a_radius_for_each_channel_is_audited_beside_a_pgd():
    model, x = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 1)), torch.randn(200, 3, 4, 4)
    radius, z = torch.tensor([0.02, 0.05, 0.1]), model(x).detach()[:, 0]
    exact = (z.abs() > model[1].weight.view(3, 16).abs().sum(1) @ radius).double().mean().item()
    result = audit_robustness(model, (x, z > 0), FGSM(radius, bounds=None))
    assert result.fgsm.value == result.pgd.value == pytest.approx(exact) and result.attack["steps"] == 10
