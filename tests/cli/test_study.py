import numpy as np
import pytest

from dpadv.audit import run, study
from dpadv.audit.published import published_figures
from dpadv.training import STRATEGIES, Recipe, open_run, recipe_files
from tests.audit.helpers import Page, strict_json
from tests.cli.test_audit import dpadv


def test_a_study_of_own_data_survives_an_interruption_and_compares_all_four(tmp_path, monkeypatch, capsys):
    images, labels = np.random.default_rng(0).random((160, 8, 8)), np.tile(["cat", "<i>dog"], 80)
    np.savez(tmp_path / "own.npz", x_train=images[:100], y_train=labels[:100], x_test=images[100:], y_test=labels[100:])
    out = tmp_path / "study"
    command = ["study", "--data", tmp_path / "own.npz", "--out", out, "--epochs", 2, "--autoattack", 0]
    command += ["--references", 0, "--input-canaries", 0, "--gradient-canaries", 100, "--restarts", 1]

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "audit_page", interrupt)
    assert dpadv(*command) == 130
    weights = {name: (out / name / "model.safetensors").read_bytes() for name in STRATEGIES}
    assert dpadv(*command) == 1
    assert "--resume" in capsys.readouterr().err.splitlines()[-1]

    monkeypatch.setattr(run, "audit_page", lambda *_: "")
    monkeypatch.setattr(study, "published_figures", lambda _: published_figures("cifar10"))
    monkeypatch.setattr(recipe_files, "shipped_recipe", lambda *_: "width = 2")  # as if a release had retuned it
    assert dpadv(*command, "--resume") == 1
    assert dpadv(*command, "--resume", "--recipe", out) == 0
    for name in STRATEGIES:
        assert Recipe.load(out, strategy=name) == open_run(out / name).recipe
    assert Recipe.load(out).strategy == "dp-adv"
    assert weights == {name: (out / name / "model.safetensors").read_bytes() for name in STRATEGIES}

    files = {path.relative_to(out) for path in out.rglob("*") if path.is_file()}
    assert {path.name for path in files if "confidential" not in path.parts} == {"model.safetensors", "run.json"}
    runs = strict_json(out / "confidential" / "study.json")["runs"]
    assert [audit["verdict"]["epsilon"] for audit in runs.values()] == [None, None, *[pytest.approx(3, abs=0.01)] * 2]
    page = Page(out / "confidential" / "report.html")
    assert sum(source.startswith("data:image/svg") for source in page.sources) == 6
    assert all(text in page.text for text in ("not covered by ε", "paper's protocol", "72.19%", "<i>dog"))
    assert all(f"{audit['verdict']['robust_accuracy']['value']:.1%}" in page.text for audit in runs.values())
