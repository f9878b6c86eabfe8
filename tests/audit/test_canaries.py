import numpy as np
import pytest
import torch

from dpadv.audit import canaries
from dpadv.audit.canaries import audit_gradient_canaries, audit_input_canaries
from dpadv.audit.retraining import joined
from dpadv.data import Data
from dpadv.privacy import clipping, mechanism
from dpadv.privacy.accounting import compute_epsilon
from dpadv.privacy.clipping import Clipping
from dpadv.training import Trainer
from tests.audit.helpers import memorising_recipe, noise_data

RUN = {"noise_multiplier": 2.6, "sample_rate": 0.18, "steps": 90, "delta": 1e-5}
BATCH = 256


def audit(bound=Clipping(0.1), **changes):  # noqa: B008
    return audit_gradient_canaries(**{**RUN, "clipping": bound, "expected_batch_size": BATCH, "seed": 0, **changes})


@pytest.fixture
def noise_divided_by_the_batch_size(monkeypatch):
    update = mechanism.noisy_update
    monkeypatch.setattr(
        mechanism,
        "noisy_update",
        lambda optimizer, sums, key, std, scale: update(optimizer, sums, key, std * scale, scale),
    )


@pytest.fixture
def clipping_switched_off(monkeypatch):
    monkeypatch.setattr(clipping, "clip_factors", lambda sq_norms, *_: torch.ones_like(sq_norms))


@pytest.mark.parametrize("bound", [Clipping(0.1), Clipping(1.0, automatic=True), Clipping((0.3, 0.4))])
def test_the_real_mechanism_stays_under_its_epsilon_but_is_not_invisible(bound):
    result = audit(bound)
    assert result.promised_epsilon == compute_epsilon(**RUN)
    assert 0.5 < result.bound.epsilon < result.promised_epsilon < result.bound.ceiling
    assert not result.refuted


@pytest.mark.parametrize("fault", ["noise_divided_by_the_batch_size", "clipping_switched_off"])
def test_a_planted_fault_goes_over_the_claimed_epsilon(fault, request):
    request.getfixturevalue(fault)
    result = audit()
    assert result.bound.epsilon > result.promised_epsilon + 1
    assert result.refuted


def test_a_run_too_long_to_replay_is_held_against_the_epsilon_of_the_part_replayed(monkeypatch):
    monkeypatch.setattr(canaries, "MAX_STEPS", 10)
    result = audit(claimed_epsilon=3.0, canaries=100)
    assert result.promised_epsilon == compute_epsilon(**{**RUN, "steps": 10})
    assert "first 10 of 90 steps" in result.tested


def test_too_many_gradient_canaries_are_refused():
    with pytest.raises(ValueError, match="10,000"):
        audit(canaries=10**6)


def audit_training(recipe):
    data = noise_data(train=20, test=4)

    def train(added):
        model, figures = Trainer(recipe, Data(joined(data.train, added), data.test, data.classes), seed=0).fit()
        return model, figures["epsilon"]

    return audit_input_canaries(train, data, canaries=200, delta=1e-5, seed=0)


PRIVATE = memorising_recipe("dp", epsilon=0.5, epochs=25, max_grad_norm=1.0, learning_rate=0.02)


def test_input_canaries_expose_a_model_that_memorises():
    result = audit_training(memorising_recipe())
    assert result.bound.epsilon > 1.5
    assert (result.promised_epsilon, result.refuted) == (None, False)


def test_input_canaries_stay_under_the_epsilon_of_real_private_training():
    result = audit_training(PRIVATE)
    assert result.bound.epsilon < result.promised_epsilon <= 0.5


@pytest.mark.usefixtures("noise_divided_by_the_batch_size")
def test_input_canaries_catch_a_planted_fault_through_the_whole_trainer():
    assert audit_training(PRIVATE).refuted


def test_input_canaries_fit_any_image_shape():
    data = noise_data()
    wide = data.train.from_tensors(torch.rand(4, 3, 5, 20), torch.arange(4))

    def train(added):
        assert added.shape == (3, 5, 20)
        assert np.unique(added.pixels(slice(None))).tolist() == [0, 255]
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(300, 4)), None

    assert (
        audit_input_canaries(train, Data(wide, wide, data.classes), canaries=50, delta=0.0, seed=0).bound.epsilon == 0
    )
