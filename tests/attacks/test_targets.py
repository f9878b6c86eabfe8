import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dpadv import FGSM, robust_accuracy
from dpadv.attacks import binary_cross_entropy, cross_entropy, margin, squared_error, survives
from tests.attacks.forms import BINARY_LABELS, LABELS, fgsm, problem, weights

ATTACK = FGSM(0.1, bounds=None)


@pytest.mark.parametrize(
    ("outputs", "form"),
    [(4, form) for form in LABELS] + [(outputs, form) for outputs in (1, 2) for form in BINARY_LABELS],
)
def test_every_form_of_the_labels_gives_the_same(outputs, form):
    model, x, y = problem(outputs)
    given, logits = BINARY_LABELS[form](y), model(x)
    assert torch.equal(ATTACK(model, x, given), ATTACK(model, x, y))
    assert torch.equal(survives(model, x.numpy(), given, ATTACK), survives(model, x, y, ATTACK))
    two_or_more = F.pad(logits, (1, 0)) if outputs == 1 else logits
    torch.testing.assert_close(
        cross_entropy({"logits": logits}, given), F.cross_entropy(two_or_more, y, reduction="none")
    )
    torch.testing.assert_close(margin(logits, given), margin(two_or_more, y))


@pytest.mark.parametrize("shape", [(60,), (60, 1), (60, 3)])
def test_a_regression_is_pushed_away_from_its_targets(shape):
    model, x, _ = problem(shape[-1] if len(shape) > 1 else 1)
    y = 3 * torch.randn(shape)
    expected = fgsm(model, x, lambda out: F.mse_loss(out, y.view_as(out)))
    assert torch.equal(ATTACK(model, x, y), expected) and torch.equal(ATTACK(model, x, y.double().numpy()), expected)
    with pytest.raises(ValueError, match="no accuracy"):
        robust_accuracy(model, x, y, ATTACK)


def test_a_perfect_fit_is_still_attacked():
    x = torch.arange(3.0, 9).view(6, 1)
    torch.testing.assert_close((ATTACK(lambda x: 2 * x, x, 2 * x) - x).abs(), torch.full_like(x, 0.1))


@pytest.mark.parametrize(
    "y", [torch.linspace(0.1, 0.9, 60), torch.arange(60), torch.arange(60.0), torch.arange(60.0) % 2 * 2 - 1]
)
def test_targets_that_could_be_labels_or_values_ask_for_the_loss(y):
    model, x, _ = problem(1)
    with pytest.raises(ValueError, match="squared_error"):
        ATTACK(model, x, y)
    expected = fgsm(model, x, lambda out: F.mse_loss(out[:, 0], y.float()))
    assert torch.equal(FGSM(0.1, bounds=None, loss=squared_error)(model, x, y), expected)


def test_soft_labels():
    model, x, y = problem(4)
    soft = 0.8 * F.one_hot(y) + 0.05
    soft[::2] = F.one_hot(y)[::2].float()
    assert torch.equal(ATTACK(model, x, soft), fgsm(model, x, lambda z: F.cross_entropy(z, soft)))
    assert torch.equal(survives(model, x, soft, ATTACK), survives(model, x, y, ATTACK))
    model, x, y = problem(1)
    soft = 0.1 + 0.8 * y[:, None]
    expected = fgsm(model, x, lambda z: F.binary_cross_entropy_with_logits(z, soft))
    assert torch.equal(FGSM(0.1, bounds=None, loss=binary_cross_entropy)(model, x, soft), expected)
    assert torch.equal(ATTACK(nn.Sequential(model, nn.Sigmoid()), x, soft), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_several_labels_for_an_example(dtype):
    model, x = nn.Linear(20, 3), torch.randn(200, 20)
    labels = (model(x) > 0).detach()
    y, single = labels.to(dtype), labels.sum(1) == 1
    expected = fgsm(model, x, lambda z: F.binary_cross_entropy_with_logits(z, labels.float()), 0.1)
    assert torch.equal(FGSM(0.1, bounds=None, loss=binary_cross_entropy)(model, x, y), expected)
    assert torch.equal(ATTACK(nn.Sequential(model, nn.Sigmoid()), x, y), expected)
    assert torch.equal(ATTACK(model, x[~single], y[~single]), expected[~single])
    with pytest.raises(ValueError, match="binary_cross_entropy"):  # alone, a row with one label is a class label
        ATTACK(model, x, y)
    right = ((model(expected) > 0) == labels).all(1)
    assert torch.equal(survives(model, x, y, ATTACK, batch_size=7), right) and 0.1 < right.float().mean() < 0.9


def test_masks_and_sequences():
    model, x, y = nn.Conv2d(2, 3, 3, padding=1), torch.randn(6, 2, 4, 5), torch.randint(3, (6, 4, 5))
    y[:, 0] = -100
    assert torch.equal(ATTACK(model, x, y), fgsm(model, x, lambda z: F.cross_entropy(z, y)))
    model, x, y = nn.Linear(8, 3), torch.randn(6, 5, 8), torch.randint(3, (6, 5))
    assert torch.equal(ATTACK(model, x, y), fgsm(model, x, lambda z: F.cross_entropy(z.mT, y)))
    assert survives(model, x, model(x).argmax(2), None).all()


def test_a_binary_model_with_one_class_in_the_batch():
    model, x, _ = problem(1)
    assert torch.equal(ATTACK(model, x, torch.ones(60)), x - 0.1 * weights(model).sign())


@pytest.mark.parametrize(
    ("outputs", "y", "message"),
    [
        (4, torch.arange(60) % 5, "label 4, but the model has 4"),
        (4, torch.arange(60) % 4 - 1, "not class numbers"),
        (4, torch.full((60,), 0.5), "not class numbers"),
        (4, ["cat"] * 60, "not class numbers"),
        (4, torch.zeros(60, 3), "one class number for each example"),
        (1, torch.arange(60) % 3, "make them 0 or 1"),
        (1, torch.full((60,), torch.nan), "NaN"),
    ],
)
def test_labels_that_do_not_fit_are_refused(outputs, y, message):
    model, x, _ = problem(outputs)
    for call in (lambda: ATTACK(model, x, y), lambda: survives(model, x, y, None)):
        with pytest.raises(ValueError, match=message):
            call()
