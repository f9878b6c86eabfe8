import numpy as np
import pytest
import torch
from torch import nn

from dpadv import FGSM, PGD
from dpadv.attacks import survives
from tests.attacks.forms import KEY

MEAN, STD = torch.tensor([0.5, 0.4, 0.3]), torch.tensor([0.5, 0.25, 0.125])
SHAPES = {
    "flat": lambda values: values,
    "example": lambda values: values.view(3, 1, 1),
    "batch": lambda values: values.view(1, 3, 1, 1),
    "full": lambda values: values.view(3, 1, 1).expand(3, 4, 5),
    "list": lambda values: values.tolist(),
    "tuple": lambda values: tuple(values.tolist()),
    "array": lambda values: values.double().numpy(),
    "array example": lambda values: values.numpy()[:, None, None],
}


def normalised(pixels):
    return (pixels - MEAN.view(3, 1, 1)) / STD.view(3, 1, 1)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_radius_for_each_channel_is_the_attack_on_the_pixels(shape, norm):
    model, pixels, shaped = nn.Sequential(nn.Flatten(), nn.Linear(60, 3)), torch.rand(3, 3, 4, 5), SHAPES[shape]
    x, bounds = normalised(pixels), (shaped(-MEAN / STD), shaped((1 - MEAN) / STD))
    y = model(x).argmax(1)
    for on_pixels, by_channel in [
        (FGSM(0.1, norm), FGSM(shaped(0.1 / STD), norm, bounds)),
        (FGSM(0.1, norm, random_start=True), FGSM(shaped(0.1 / STD), norm, bounds, random_start=True)),
        (PGD(0.1, 0.03, 4, norm, restarts=2), PGD(shaped(0.1 / STD), shaped(0.03 / STD), 4, norm, bounds, 2)),
    ]:
        expected = on_pixels(lambda pixels: model(normalised(pixels)), pixels, y, key=KEY)
        torch.testing.assert_close(by_channel(model, x, y, key=KEY), normalised(expected))
        expected = survives(lambda pixels: model(normalised(pixels)), pixels, y, on_pixels, key=KEY)
        assert torch.equal(survives(model, x, y, by_channel, key=KEY), expected)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_column_with_no_radius_stays(norm):
    x, y = torch.rand(8, 3), torch.arange(8) % 2
    moved = (PGD([0.0, 0.1, 0.2], 0.1, 3, norm, None)(nn.Linear(3, 2), x, y) - x).abs()
    assert not moved[:, 0].any() and (moved[:, 1:] > 0).all() and (moved <= torch.tensor([0, 0.1001, 0.2001])).all()


def test_channels_may_come_last():
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(60, 2)), torch.rand(2, 4, 5, 3)
    torch.testing.assert_close((FGSM(STD, bounds=None)(model, x, [0, 1]) - x).abs(), STD.expand_as(x))


def test_settings_that_do_not_fit_are_refused():
    model, x, y = nn.Sequential(nn.Flatten(), nn.Linear(27, 2)), torch.rand(2, 3, 3, 3), [0, 1]
    for call, message in [
        (lambda: FGSM(STD)(model, x, y), "both the first and the last"),
        (lambda: FGSM(torch.ones(2, 1, 1, 1))(model, x, y), "one for each channel"),
        (lambda: FGSM(np.array([0.1, -0.1])), "0 or more"),
        (lambda: PGD(STD, STD.flip(0), 1, "l2"), "multiple of the radius"),
        (lambda: FGSM(0.1, bounds=(0, None))(model, x - 1, y), "outside the attack's bounds"),
        (lambda: FGSM(0.1, bounds=(0, torch.inf))(model, x - 1, y), "outside the attack's bounds"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
