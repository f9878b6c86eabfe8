"""Starting weights that dpadv has trained before: their ε is part of the total, or they are refused."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dpadv import PrivacyEngine, PrivacyError, Recipe, Trainer, load_model
from dpadv.audit.options import AuditOptions
from dpadv.audit.run import audit_run
from dpadv.privacy import provenance
from dpadv.privacy.accounting import history_epsilon
from dpadv.privacy.mechanism import Mechanism
from dpadv.privacy.spending import Spending
from dpadv.training import open_run
from tests.audit.helpers import NO_TRAINING
from tests.dropin.setting import private, train
from tests.training.helpers import (
    SEED,
    as_written_by_0_3_0,
    contents,
    crash_after,
    fit,
    flat,
    spy,
    steady_model,
    tiny_arrays,
    tiny_data,
    tiny_model,
    tiny_recipe,
)

QUICK_AUDIT = AuditOptions(references=2, input_canaries=2, gradient_canaries=20, autoattack=0, restarts=1, records=24)


def new_process():
    provenance._known.clear()


def recipe(**changes):
    return tiny_recipe(**{"strategy": "dp", "model": "tanh-cnn", "epochs": 1} | changes)


def steps_of(figures):
    return [figures["noise_multiplier"], figures["sample_rate"], figures["steps"]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    fit(recipe(strategy="none"), out=folder / "none")
    fit(recipe(epsilon=1.0, ema_decay=0.5), out=folder / "dp")
    return folder


@pytest.fixture(params=["in its folder", "copied", "from 0.3.0"])
def weights_of(request, runs, tmp_path):
    def weights(name):
        new_process()
        folder = shutil.copytree(runs / name, tmp_path / name)
        if request.param == "copied":
            return str(shutil.copy(folder / "model.safetensors", tmp_path / "pretrained.safetensors"))
        if request.param == "from 0.3.0":
            as_written_by_0_3_0(folder)
        return str(folder / "model.safetensors")

    return weights


def test_weights_trained_without_privacy_need_the_statement(weights_of, tmp_path):
    tuning = recipe(weights=weights_of("none"))
    with pytest.raises(PrivacyError, match=r"without privacy.*--pretrained-on-others"):
        fit(tuning, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    figures = fit(tuning.replace(pretrained_on_others=True)).figures
    assert figures["epsilon"] == figures["own_epsilon"] == pytest.approx(2, rel=0.01)
    assert "other people's records (pretrained_on_others)" in " ".join(figures["privacy_statement"])


def test_epsilon_is_the_total_with_that_of_the_weights(weights_of, runs):
    tuning, first = recipe(weights=weights_of("dp")), open_run(runs / "dp").figures
    with pytest.raises(PrivacyError, match="nothing is left"):
        fit(tuning.replace(epsilon=1.0))
    figures = fit(tuning).figures
    assert figures["earlier_steps"] == [steps_of(first)]
    assert figures["own_epsilon"] < 1.98 < figures["epsilon"] <= 2
    assert figures["epsilon"] == history_epsilon([steps_of(first), steps_of(figures)], figures["delta"])
    assert "total of this run and of the 3 private steps" in " ".join(figures["privacy_statement"])


def test_a_run_without_privacy_spoils_a_private_history(runs, tmp_path):
    fit(recipe(strategy="adv", weights=str(runs / "dp/model.safetensors")), out=tmp_path)
    with pytest.raises(PrivacyError, match="without privacy"):
        fit(recipe(weights=str(tmp_path / "model.safetensors")))


@pytest.mark.parametrize(
    ("weights", "changes", "cause"),
    [
        ("dp/confidential/checkpoint.safetensors", {}, "is a run's checkpoint"),
        ("none/model.safetensors", {"strategy": "none", "label_epsilon": 1.0}, "label_epsilon would not hold"),
    ],
)
def test_other_uses_of_trained_weights_are_refused(runs, weights, changes, cause):
    with pytest.raises(ValueError, match=cause):
        fit(recipe(weights=str(runs / weights), **changes))


def test_one_module_in_several_trainers():
    model, data = tiny_model(), tiny_data()
    trainers = [Trainer(recipe(epsilon=epsilon), data, model=model) for epsilon in (1.0, 3.0, 2.0, 8.0)]
    first, second = (trainer.fit().figures for trainer in trainers[:2])
    with pytest.raises(PrivacyError, match=r"has spent ε = [23]"):
        trainers[2].fit()
    last = trainers[3].fit().figures
    assert sorted(last["earlier_steps"]) == sorted([steps_of(first), steps_of(second)]) and 7.9 < last["epsilon"] <= 8


def copied_state(model):
    fresh = tiny_model()
    fresh.load_state_dict(model.state_dict())
    return fresh


def trained_by_hand(model):
    x, y, *_ = tiny_arrays()
    nn.functional.cross_entropy(model(x), y).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model


def through_a_file(model, folder):
    save_file({name: value.contiguous() for name, value in model.state_dict().items()}, folder / "again.safetensors")
    return {"recipe": tiny_recipe(weights=str(folder / "again.safetensors"))}


FOR_THE_FACTORY = []


def factory():
    return FOR_THE_FACTORY.pop()


def through_a_factory(model, _):
    FOR_THE_FACTORY.append(copy.deepcopy(model))
    return {"recipe": recipe(model=f"{__name__}:factory")}


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(
    "hand_over",
    [
        lambda model, _: {"model": copy.deepcopy(model)},
        lambda model, _: {"model": copied_state(model)},
        lambda model, _: {"model": trained_by_hand(copy.deepcopy(model))},
        lambda model, _: {"model": nn.Sequential(model[:4].requires_grad_(False), nn.Linear(64, 3))},
        through_a_file,
        through_a_factory,
    ],
)
def test_trained_weights_are_recognised_in_copies(tmp_path, hand_over, loaded):
    model = fit(tiny_recipe(strategy="none"), out=tmp_path).model
    if loaded:
        new_process()
        model = load_model(tmp_path, trust_code=True)
    with pytest.raises(PrivacyError, match="without privacy"):
        fit(**hand_over(model, tmp_path))


def test_a_module_that_was_reset_and_layers_that_stayed_frozen_carry_nothing(tmp_path):
    model = fit(recipe(strategy="none", train_only=["4"]), model=steady_model(), out=tmp_path).model
    new_process()
    load_model(tmp_path, model=model)
    assert fit(recipe(), model=steady_model()).figures["earlier_steps"] == []
    model[4].reset_parameters()
    assert fit(recipe(), model=model).figures["earlier_steps"] == []


def test_an_interrupted_run_has_spent_its_steps_and_counts_them_once_when_resumed(tmp_path):
    model = tiny_model()
    with crash_after(1):
        fit(recipe(), model=model, out=tmp_path, checkpoint_seconds=0)
    assert fit(recipe(epsilon=5.0), model=copy.deepcopy(model)).figures["earlier_steps"][0][2] == 2
    for _ in range(2):
        figures = fit(recipe(), model=model, out=tmp_path, resume=True).figures
        assert figures["earlier_steps"] == [] and 1.98 < figures["epsilon"] <= 2
    assert fit(recipe(epsilon=5.0), model=model).figures["earlier_steps"] == [steps_of(figures)]


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_trainer_and_the_drop_in_count_each_other(wrapped):
    def loop(model):
        engine = PrivacyEngine()
        parts = private(model.train(), loader=DataLoader(records, 12), engine=engine, noise_multiplier=4.0)
        train(*parts)
        return parts[0], engine

    records, model = TensorDataset(*tiny_arrays()[:2]), tiny_model()
    wrapper, _ = loop(model)
    figures = fit(recipe(), model=wrapper if wrapped else model).figures
    assert figures["earlier_steps"] == [[4.0, 0.5, 2]]
    assert sorted(loop(model)[1].accountant.spent.history) == sorted([(4.0, 0.5, 4), tuple(steps_of(figures))])


def test_a_drop_in_model_trains_without_privacy_as_a_plain_one_does():
    model = steady_model()
    private(model, TensorDataset(*tiny_arrays()[:2]))
    trained = (fit(recipe(strategy="none"), model=each, seed=SEED).model for each in (model, steady_model()))
    assert torch.equal(*map(flat, trained))


def test_seeded_runs_that_differ_only_in_their_history_share_no_noise(runs, tmp_path):
    save_file(load_file(runs / "dp/model.safetensors"), tmp_path / "model.safetensors")
    with spy(Mechanism, "step") as steps:
        for folder in (tmp_path, runs / "dp"):
            new_process()
            fit(recipe(weights=str(folder / "model.safetensors")), seed=SEED)
    assert len({args[1] for args, _ in steps}) == 6


def test_the_audit_gives_the_total_and_retrains_with_the_runs_own_noise(runs, tmp_path):
    figures = fit(recipe(weights=str(runs / "dp/model.safetensors")), out=tmp_path).figures
    audit = audit_run(tmp_path, QUICK_AUDIT, data=tiny_data())
    assert audit["verdict"]["epsilon"] == figures["epsilon"]
    assert audit["canaries"]["gradient"]["promised_epsilon"] == figures["own_epsilon"]
    repeats = [json.loads(path.read_text()) for path in tmp_path.glob("confidential/audit/*/run.json")]
    assert [each["epsilon"] for each in repeats] == [pytest.approx(figures["own_epsilon"], rel=0.01)] * 3


def test_a_run_of_0_3_0_from_unprotected_weights_loses_its_epsilon_until_the_statement_is_made(runs, tmp_path):
    tuning = recipe(weights=str(runs / "none/model.safetensors"))
    fit(tuning.replace(pretrained_on_others=True), out=tmp_path)
    as_written_by_0_3_0(tmp_path)
    before = contents(tmp_path)
    figures = fit(tuning, out=tmp_path, resume=True).figures
    assert figures["epsilon"] is None and "no privacy guarantee" in figures["privacy_statement"][0]
    assert contents(tmp_path) == before
    finding = audit_run(tmp_path, QUICK_AUDIT, data=tiny_data())["verdict"]["findings"][0]
    assert (finding["tone"], finding["headline"]) == ("bad", "No privacy promise holds.")
    fit(tuning.replace(pretrained_on_others=True), out=tmp_path, resume=True)
    assert open_run(tmp_path).figures["epsilon"] == pytest.approx(2, rel=0.01)


def test_an_unfinished_run_of_0_3_0_can_be_given_the_statement_after_it_was_resumed_without(runs, tmp_path):
    tuning = recipe(weights=str(runs / "none/model.safetensors"))
    with crash_after(1):
        fit(tuning.replace(pretrained_on_others=True), out=tmp_path, checkpoint_seconds=0)
    as_written_by_0_3_0(tmp_path)
    assert fit(tuning, out=tmp_path, resume=True).figures["epsilon"] is None
    fit(tuning.replace(pretrained_on_others=True), out=tmp_path, resume=True)
    assert open_run(tmp_path).figures["epsilon"] == pytest.approx(2, rel=0.01)


def test_the_audit_tells_a_run_of_0_3_0_how_to_correct_its_figures(runs, tmp_path):
    tuning = recipe(weights=str(runs / "dp/model.safetensors"), pretrained_on_others=True).model_dump()
    tuning["attack"] |= {"step_size": 0.001}
    fit(Recipe.of_record(tuning), out=tmp_path)
    as_written_by_0_3_0(tmp_path)

    def alarms():
        findings = audit_run(tmp_path, NO_TRAINING, data=tiny_data())["verdict"]["findings"]
        return [each["headline"] for each in findings if "run.json" in each["headline"]]

    assert alarms() == ["The ε in run.json is too low.", "The robust accuracy in run.json is too high."]
    total = open_run(tmp_path).figures["epsilon"]
    (tmp_path / "run.json").unlink()
    fit(Recipe.load(tmp_path), out=tmp_path, resume=True)
    assert json.loads((tmp_path / "run.json").read_text())["epsilon"] == total > 2.05 and alarms() == []


def test_a_layer_whose_bias_has_changed_out_of_recognition_keeps_its_history():
    layer = nn.Linear(8, 40)
    provenance.mark(layer, Spending.of("a", [(2.0, 0.1, 5)]), ["weight", "bias"])
    with torch.no_grad():
        layer.weight.mul_(1.1)
        layer.bias.normal_()
    assert provenance.spent_on(layer).history == [(2.0, 0.1, 5)]
