import base64
import json
import multiprocessing
import shutil
import signal
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from torch.utils.data import TensorDataset

from dpadv.audit import audit_run, run
from dpadv.audit.retraining import joined
from dpadv.data import Data
from dpadv.training import Recipe, Trainer, folder_lock
from dpadv.training.state import TrainingState
from tests.audit.helpers import (
    NO_TRAINING,
    QUICK,
    Page,
    audit_until_killed,
    memorising_recipe,
    mlp,
    noise_data,
    quick_recipe,
    strict_json,
)
from tests.training.helpers import noise_multiplier

CLASSES = ("<script>alert(1)</script>", r"$\frac{1$ or $2", "猫 & {{ 7*7 }}", "bell\x07\udcff")
DATA = noise_data(classes=CLASSES)


@pytest.fixture
def no_page(monkeypatch):
    """Drawing is most of the cost of a tiny audit."""
    monkeypatch.setattr(run, "audit_page", lambda *_: "")


@pytest.fixture
def steps(monkeypatch):
    """Counts training steps, and interrupts the one after `limit`."""
    finish, count = TrainingState.finish_step, {"done": 0, "limit": None}

    def counted(self):
        if count["done"] == count["limit"]:
            raise KeyboardInterrupt
        count["done"] += 1
        finish(self)

    monkeypatch.setattr(TrainingState, "finish_step", counted)
    return count


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "<b>run&"
    Trainer(quick_recipe("dp-adv", epsilon=1.0, batch_size=80), DATA, out=folder, seed=0).fit()
    released = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    said = []
    figures = audit_run(folder, replace(QUICK, paper_protocol=True), data=DATA, say=said.append)
    return folder, figures, released, said


def test_a_sound_private_run_passes(private):
    folder, figures, _, said = private
    verdict = figures["verdict"]
    assert verdict["epsilon"] == strict_json(folder / "run.json")["epsilon"]
    assert verdict["epsilon_lower_bound"] < verdict["epsilon"]
    assert (verdict["promise_refuted"], verdict["leak_detected"]) == (False, False)
    assert [result["bound"]["confidence"] for result in figures["canaries"].values()] == [0.975, 0.975]
    assert len(figures["membership"]["attacks"]) == 7
    assert [epoch["epoch"] for epoch in figures["epochs"]] == [1, 2]
    assert "Models to train" in said[0]
    assert strict_json(folder / "confidential" / "audit.json") == json.loads(json.dumps(figures))


def test_nothing_is_written_outside_confidential(private):
    folder, _, released, _ = private
    assert {path: path.read_bytes() for path in folder.iterdir() if path.name != "confidential"} == released
    assert list(folder.parent.iterdir()) == [folder]


def test_the_report_is_self_contained_and_opens_with_the_verdict(private):
    folder, figures, _, _ = private
    page = Page(folder / "confidential" / "report.html")
    assert all(source.startswith("data:image/") for source in page.sources)
    assert sum("svg" in source[:20] for source in page.sources) == 5
    opening = page.text.partition("Membership inference")[0]
    assert "not covered by ε" in opening
    for name in ("attack_accuracy", "clean_accuracy", "robust_accuracy"):
        assert f"{figures['verdict'][name]['value']:.1%}" in opening
    assert "not enough data" in page.text  # 160 non-members cannot show a false-positive rate of 1%.
    assert "Accuracy with no leakage" in page.text


def test_class_names_and_paths_stay_text(private):
    page = Page(private[0] / "confidential" / "report.html")
    assert "script" not in page.tags
    assert all(text in page.text for text in (*CLASSES[:3], "<b>run&"))
    plots = [ElementTree.fromstring(base64.b64decode(s.partition(",")[2])) for s in page.sources if "svg" in s[:20]]
    labels = {element.text for plot in plots for element in plot.iter()}
    assert {CLASSES[1], CLASSES[2], "bell\ufffd\ufffd"} <= labels


def test_a_false_promise_is_refuted(private, tmp_path, no_page):
    folder = tmp_path / "run"
    with noise_multiplier(0.01):  # and a printed ε of 1
        Trainer(Recipe.load(private[0]), DATA, out=folder, seed=0).fit()
    verdict = audit_run(folder, replace(NO_TRAINING, gradient_canaries=1000), data=DATA)["verdict"]
    assert verdict["promise_refuted"]
    assert verdict["findings"][0]["headline"] == "The privacy promise is broken."


@pytest.mark.parametrize("canaries", [0, 4])
def test_an_audit_that_could_not_fail_does_not_pass_the_promise(private, tmp_path, no_page, canaries):
    folder = shutil.copytree(private[0], tmp_path / "run")
    verdict = audit_run(folder, replace(NO_TRAINING, gradient_canaries=canaries), data=DATA)["verdict"]
    assert "was not put to the test" in verdict["findings"][0]["headline"]


def test_a_memorising_run_fails_and_its_code_runs_only_when_trusted(tmp_path, no_page):
    Trainer(memorising_recipe(), DATA, out=tmp_path, seed=0).fit()
    with pytest.raises(ValueError, match="trust"):
        audit_run(tmp_path, NO_TRAINING, data=DATA)
    figures = audit_run(tmp_path, NO_TRAINING, data=DATA, trust_code=True)
    assert figures["verdict"]["leak_detected"]
    assert figures["verdict"]["attack_accuracy"]["low"] > 0.7
    first, last = figures["epochs"][0], figures["epochs"][-1]
    assert last["loss_gap"]["low"] > first["loss_gap"]["high"]
    assert last["attack"]["accuracy"]["low"] > first["attack"]["accuracy"]["high"]
    assert last["train_accuracy"]["value"] > 0.9 > 0.4 > last["test_accuracy"]["value"]


def test_an_interrupted_audit_resumes_and_ends_as_an_unbroken_one(tmp_path, no_page, steps):
    Trainer(quick_recipe(), DATA, out=tmp_path / "a" / "run", seed=0).fit()
    broken = shutil.copytree(tmp_path / "a", tmp_path / "b") / "run"
    steps["done"] = 0
    expected = audit_run(tmp_path / "a" / "run", QUICK, data=DATA)
    needed = steps["done"]

    steps.update(done=0, limit=25)  # Inside the second reference model: each takes 20 steps.
    with pytest.raises(KeyboardInterrupt):
        audit_run(broken, QUICK, data=DATA)
    steps.update(done=0, limit=None)
    assert audit_run(broken, QUICK, data=DATA) == expected
    assert 0 < steps["done"] <= needed - 20
    steps.update(done=0, limit=0)
    assert audit_run(broken, QUICK, data=DATA) == expected


@pytest.mark.parametrize(("seed", "data"), [(1, DATA), (0, noise_data(classes=CLASSES, seed=1))])
def test_a_cache_is_not_reused_for_another_model_or_other_data(tmp_path, no_page, seed, data):
    options = replace(QUICK, input_canaries=0)
    Trainer(quick_recipe(), DATA, out=tmp_path / "old", seed=0).fit()
    audit_run(tmp_path / "old", options, data=DATA)
    Trainer(quick_recipe(), data, out=tmp_path / "a" / "new", seed=seed).fit()
    planted = shutil.copytree(tmp_path / "a", tmp_path / "b") / "new"
    shutil.copytree(tmp_path / "old" / "confidential" / "audit", planted / "confidential" / "audit")
    assert audit_run(planted, options, data=data) == audit_run(tmp_path / "a" / "new", options, data=data)


def test_other_data_and_a_second_audit_at_once_are_refused(private):
    with pytest.raises(ValueError, match="is not the data"):
        audit_run(private[0], NO_TRAINING, data=noise_data(classes=CLASSES, seed=1))
    with folder_lock(private[0] / "confidential"), pytest.raises(ValueError, match="another process"):
        audit_run(private[0], NO_TRAINING, data=DATA)


def test_a_users_own_module_and_datasets_are_audited(tmp_path, no_page):
    splits = noise_data(train=48, test=24)
    data = Data.from_datasets(*(TensorDataset(s.images(slice(None)), s.labels) for s in (splits.train, splits.test)))
    Trainer(quick_recipe(label_epsilon=2.0), data, model=mlp(), out=tmp_path, seed=0).fit()
    figures = audit_run(tmp_path, QUICK, data=data, build_model=mlp)
    assert figures["membership"]["attacks"]["rmia"]["auc"] is not None
    assert figures["canaries"]["input"]["bound"]["canaries"] == 12
    assert "protects the labels only" in figures["verdict"]["findings"][0]["detail"]
    lazy, eager = joined(data.train, data.test), joined(splits.train, splits.test)
    assert not lazy.in_memory
    assert torch.equal(lazy.images(slice(None)), eager.images(slice(None)))


def test_a_tiny_run_without_pyautoattack_reports_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    data = noise_data(train=7, test=1, classes=("a", "b"))
    Trainer(quick_recipe(epochs=1, batch_size=4), data, out=tmp_path, seed=0).fit()
    verdict = audit_run(tmp_path, replace(QUICK, autoattack=5, paper_protocol=True), data=data)["verdict"]
    assert verdict["attack_accuracy"] is verdict["leak_detected"] is verdict["epsilon_lower_bound"] is None
    assert strict_json(tmp_path / "confidential" / "audit.json")["verdict"]["autoattack_accuracy"] is None
    text = Page(tmp_path / "confidential" / "report.html").text
    assert "Not enough data for membership inference" in text
    assert "pyautoattack is not installed" in text


def test_an_audit_killed_again_and_again_ends_as_an_unbroken_one(tmp_path, no_page):
    Trainer(quick_recipe(), noise_data(), out=tmp_path / "a" / "run", seed=0).fit()
    killed = shutil.copytree(tmp_path / "a", tmp_path / "b") / "run"
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["dpadv.audit.run", "torch._dynamo"])
    for writes in (1, 4, 5, 3, 8, 5, 9, 7):
        child = processes.Process(target=audit_until_killed, args=(killed, writes))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    assert audit_run(killed, QUICK, data=noise_data()) == audit_run(tmp_path / "a" / "run", QUICK, data=noise_data())
