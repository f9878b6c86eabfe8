"""The auditor reads models and labels as the attacks do."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from dpadv import PGD
from dpadv.attacks import squared_error
from dpadv.audit import audit_membership, audit_robustness, lira_scores, rmia_scores
from tests.attacks.forms import BINARY_LABELS, LABELS, ONE_LOGIT, SEVERAL_CLASSES, fgsm, problem, weights

ATTACK = PGD(0.1, 0.1, 1, bounds=None, random_start=False)


def figures(model, x, y):
    membership = audit_membership(model, (x[:60], y[:60]), (x[60:], y[60:]), attack=ATTACK)
    robustness = audit_robustness(model, (x, y), ATTACK, autoattack=0)
    return [each.auc.value for each in membership.attacks.values()], robustness


@pytest.mark.parametrize(("outputs", "forms"), [(4, SEVERAL_CLASSES), (1, ONE_LOGIT)])
def test_every_form_of_the_model_gives_the_same_figures(outputs, forms):
    model, x, y = problem(outputs, 120)
    areas, robustness = figures(model, x, y)
    for name, form in forms.items():
        assert figures(form(model), x, y) == (pytest.approx(areas), robustness), name


@pytest.mark.parametrize(("outputs", "forms"), [(4, LABELS), (1, BINARY_LABELS)])
def test_every_form_of_the_labels_gives_the_same_figures(outputs, forms):
    model, x, y = problem(outputs, 120)
    expected = figures(model, x, y)
    for name, form in forms.items():
        assert figures(model, x, form(y)) == expected, name
    one_hot = TensorDataset(x, nn.functional.one_hot(y).float())
    assert audit_robustness(model, one_hot, ATTACK, autoattack=0) == expected[1]


def test_one_logit_is_audited_as_its_two_classes():
    model, x, y = problem(1, 120)
    areas, robustness = figures(model, x, y)
    assert areas == pytest.approx(figures(lambda x: nn.functional.pad(model(x), (1, 0)), x, y)[0])
    gap = model(x)[:, 0] * (2 * y - 1)
    assert robustness.pgd.value == (gap > 0.1 * weights(model).abs().sum()).double().mean()


def memorising(x, y, loss):
    model = nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, y.shape[1]))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(100):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("task", ["regression", "shares", "multi-label"])
def test_other_tasks_are_audited_by_their_own_loss(task):
    x, values = torch.randn(600, 20), torch.randn(600, 3)
    y = {"regression": values[:, :1], "shares": values.sigmoid(), "multi-label": (values > 0).float()}[task]
    members, others, rest = zip(x.split(200), y.split(200), strict=True)
    loss = nn.BCEWithLogitsLoss() if task == "multi-label" else nn.MSELoss()
    model, named = memorising(*members, loss), {"loss": squared_error} if task == "shares" else {}
    result = audit_membership(
        model, members, others, attack=ATTACK, reference_models=[memorising(*rest, loss)], **named
    )
    assert list(result.attacks) == ["loss", "adversarial_loss", "lira", "rmia"]
    assert result.leak_detected and result.attacks["loss"].auc.low > 0.85
    assert not audit_membership(model, rest, others, **named).leak_detected
    if task == "multi-label":
        robustness = audit_robustness(model, members, ATTACK.replace(radius=0.2, step_size=0.2))
        right = (
            (model(fgsm(model, members[0], lambda z: loss(z.double(), members[1].double()), 0.2)) > 0) == members[1]
        ).all(1)
        assert robustness.clean.value == 1 and robustness.pgd.value == right.double().mean() < 0.9
    else:
        with pytest.raises(ValueError, match=r"no accuracy|soft labels or values"):
            audit_robustness(model, members, ATTACK)


def test_a_radius_for_each_channel_gives_the_figures_of_the_pixels():
    model, x, y = problem(4)
    std = 2.0 ** torch.arange(-10, 10)
    expected = audit_robustness(model, (x, y), ATTACK)
    result = audit_robustness(
        lambda x: model(x * std), (x / std, y), ATTACK.replace(radius=0.1 / std, step_size=0.1 / std)
    )
    assert [point.accuracy for point in result.curve] == [point.accuracy for point in expected.curve]
    assert json.loads(json.dumps(asdict(result)))["attack"]["radius"] == (0.1 / std).tolist()


def test_a_subclass_is_kept_at_every_radius():
    class Harmless(PGD):
        def __init__(self):
            super().__init__(10.0, 10.0, 1, bounds=None)

        def __call__(self, model, x, y):
            return x

    model, x, y = problem(4)
    assert {point.accuracy.value for point in audit_robustness(model, (x, y), Harmless()).curve} == {0.9}


@pytest.mark.parametrize("score", [lira_scores, rmia_scores])
def test_who_trained_on_what_may_be_given_as_0_and_1(score):
    rng = np.random.default_rng(0)
    target, references, first = rng.normal(size=30), rng.normal(size=(4, 30)), rng.random((2, 30)) < 0.5
    trained_on = np.concatenate([first, ~first])
    given = torch.from_numpy(target), references.tolist(), trained_on.astype(int)
    np.testing.assert_array_equal(score(*given), score(target, references, trained_on))
