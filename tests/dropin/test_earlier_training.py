"""Weights that one engine trained bring what was spent on them to the next."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn

from dpadv import ModuleValidator, PrivacyEngine, PrivacyError
from tests.dropin.setting import mlp, private, train

ONCE, TWICE = [(2.0, 0.25, 4)], [(2.0, 0.25, 8)]


def trained(model=None, **options):
    engine, model = PrivacyEngine(), mlp() if model is None else model
    options = options if "epochs" in options else {"noise_multiplier": 2.0} | options
    train(*private(model, engine=engine, **options))
    return model, engine


def loaded(state):
    model = mlp()
    model.load_state_dict(state)
    return model


def nudged(model):
    with torch.no_grad():
        for param in model.parameters():
            param.mul_(0.9).add_(0.01 * torch.randn_like(param))
    return model


@pytest.mark.parametrize(
    "hand_over",
    [
        lambda model: model,
        copy.deepcopy,
        ModuleValidator.fix,
        nudged,
        lambda model: nudged(copy.deepcopy(model)),
        lambda model: nudged(pickle.loads(pickle.dumps(model))),
        lambda model: loaded(model.state_dict()),
        lambda model: loaded({name: value.bfloat16() for name, value in model.state_dict().items()}),
        lambda model: nn.Sequential(copy.deepcopy(model[0]).requires_grad_(False), nn.Linear(16, 3)),
    ],
)
def test_a_second_engine_counts_the_first_once(hand_over):
    model, first = trained()
    assert trained(hand_over(model))[1].accountant.history == TWICE
    assert first.accountant.history == ONCE


def test_a_copy_from_the_middle_of_a_run_carries_the_steps_before_it():
    parts = private(noise_multiplier=2.0)
    train(*parts)
    best = copy.deepcopy(parts[0].state_dict())
    train(*parts)
    del parts
    gc.collect()
    assert trained(loaded(best))[1].accountant.history == TWICE


def test_weights_loaded_after_make_private_count_from_the_next_step():
    state, engine = trained()[0].state_dict(), PrivacyEngine()
    parts = private(engine=engine, noise_multiplier=2.0)
    train(*parts)
    parts[0].load_state_dict(state)
    assert engine.accountant.history == ONCE
    train(*parts)
    assert len(engine.accountant) == 12


def test_new_and_restored_starting_weights_carry_nothing():
    model = mlp()
    start = copy.deepcopy(model.state_dict())
    trained(model)
    model.load_state_dict(start)
    assert trained(model)[1].accountant.history == trained(loaded(start))[1].accountant.history == ONCE


def test_a_target_is_for_the_total():
    budget = {"target_delta": 1e-5, "epochs": 1}
    model, _ = trained(target_epsilon=3.0, **budget)
    for epsilon in (1.0, 3.0):
        with pytest.raises(PrivacyError, match=r"has spent ε = [23].*pretrained_on_others"):
            trained(model, target_epsilon=epsilon, **budget)
    _, engine = trained(model, target_epsilon=5.0, **budget)
    assert len(engine.accountant) == 8 and 4.98 < engine.get_epsilon(1e-5) <= 5


def test_weights_trained_without_noise_need_the_statement_which_then_stays_with_them():
    model, _ = trained(noise_multiplier=0.0)
    model[0].requires_grad_(False)
    with pytest.raises(PrivacyError, match="without privacy"):
        trained(model)
    assert trained(model, pretrained_on_others=True)[1].accountant.history == ONCE
    assert trained(model)[1].accountant.history == TWICE


@pytest.mark.parametrize("same_module", [True, False])
def test_a_checkpoint_is_not_counted_beside_its_own_weights(tmp_path, same_module):
    model, first = trained()
    first.save_checkpoint(path=tmp_path / "run.pt", module=model)
    engine = PrivacyEngine()
    parts = private(model if same_module else mlp(), engine=engine, noise_multiplier=2.0)
    engine.load_checkpoint(path=tmp_path / "run.pt", module=parts[0])
    train(*parts)
    assert engine.accountant.history == TWICE


def test_clients_that_pass_weights_round_count_only_their_own_steps():
    engines = PrivacyEngine(), PrivacyEngine()
    clients = [private(engine=engine, noise_multiplier=2.0, pretrained_on_others=True) for engine in engines]
    for turn in range(4):
        clients[turn % 2][0].load_state_dict(clients[1 - turn % 2][0].state_dict())
        train(*clients[turn % 2])
    assert [engine.accountant.history for engine in engines] == [TWICE, TWICE]


def test_a_trained_model_is_saved_and_exported_without_dpadv():
    parts = private(noise_multiplier=2.0)
    train(*parts)
    model, x = parts[0].to_standard_module(), torch.rand(2, 6)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
    saved = pickle.dumps(model)
    assert b"dpadv." not in saved
    copied = pickle.loads(saved)
    copied.load_state_dict(copied.state_dict())
