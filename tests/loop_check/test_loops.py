"""A loop that couples records is refused before the weights move, and a sound one runs exactly."""

import re

import pytest
import torch

from dpadv import PrivacyEngine, PrivacyError
from tests import oracle
from tests.dropin.setting import classify, clipped_sum, influence, mlp, private, records, train
from tests.loop_check.loops import COUPLED, RANDOM, SOUND

pytestmark = pytest.mark.filterwarnings("ignore::dpadv.gradients.SlowPathWarning", "ignore:Using a target size")


@pytest.mark.parametrize("name", COUPLED)
def test_refused_at_the_line_at_fault(name):
    loop, at_fault = COUPLED[name]
    model, optimizer, loader = private(dataset=records(24), batch_size=24)
    before = oracle.flat(model.parameters())
    with pytest.raises(PrivacyError, match=re.escape(at_fault)) as refusal:
        train(model, optimizer, loader, loss=loop)
    assert "loops.py:" in str(refusal.value)
    assert torch.equal(oracle.flat(model.parameters()), before)
    train(model, optimizer, loader, loss=classify)


@pytest.mark.parametrize("size", [2, 6, 24])
@pytest.mark.parametrize("name", SOUND)
def test_sound_loops_equal_the_oracle(name, size):
    model, batch = mlp(), records(size).tensors
    bound, expected = oracle.clip_half(oracle.example_grads(model, SOUND[name], *batch))
    oracle.assert_same(clipped_sum(model, SOUND[name], *batch, max_grad_norm=bound), expected, 1e-4)


@pytest.mark.filterwarnings("ignore:With a generator")
@pytest.mark.parametrize("name", SOUND | RANDOM)
def test_sound_loops_run_through_poisson_batches(name):
    model, optimizer, loader = private(
        dataset=records(240), batch_size=24, noise_generator=torch.Generator().manual_seed(0)
    )
    before = oracle.flat(model.parameters())
    train(model, optimizer, loader, loss=(SOUND | RANDOM)[name])
    assert not torch.equal(oracle.flat(model.parameters()), before)


@pytest.mark.parametrize("name", RANDOM)
def test_draws_are_not_confused_when_the_batch_is_as_long_as_they_are_wide(name):
    engine = PrivacyEngine()
    for size in (3, 6, 24):
        train(*private(dataset=records(size), batch_size=size, engine=engine), loss=RANDOM[name])
    assert len(engine.accountant) == 3


@pytest.mark.parametrize("name", ["scaled_by_the_maximum", "standardised", "through_item"])
def test_without_the_check_they_run_and_leak(name):
    x, y = records(24).tensors
    x[0] *= 30
    moved = influence(mlp(), COUPLED[name][0], x, y, check_loop=False, max_grad_norm=1e-3)
    assert moved > 1.1
