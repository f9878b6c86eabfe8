"""Train and audit the four strategies, and compare them in one report."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from dpadv.audit.intervals import Estimate, difference
from dpadv.audit.options import DEFAULT_OPTIONS, AuditOptions
from dpadv.audit.published import published_figures
from dpadv.audit.report import study_page
from dpadv.audit.report.samples import sample_images
from dpadv.audit.run import FORMAT_VERSION, NOTICE, Say, audit_run, extra_trainings, quiet
from dpadv.audit.verdict import Finding
from dpadv.data import Data
from dpadv.training import STRATEGIES, Recipe, Trainer, folder_lock, write_atomically, write_json
from dpadv.training.files import RunFolder


def run_study(
    recipes: Mapping[str, Recipe],
    data: Data,
    out: str | Path,
    options: AuditOptions = DEFAULT_OPTIONS,
    *,
    seed: int | None = None,
    resume: bool = False,
    device: torch.device | str | None = None,
    say: Say = quiet,
) -> dict[str, Any]:
    """Train each strategy's recipe in out/STRATEGY, and write study.json and report.html in out/confidential."""
    if {name: recipe.strategy for name, recipe in recipes.items()} != {name: name for name in STRATEGIES}:
        raise ValueError(f"a study needs one recipe for each of {', '.join(STRATEGIES)}, under its strategy's name")
    if len({recipe.attack for recipe in recipes.values()}) > 1:
        raise ValueError(
            "the strategies have different evaluation attacks, so their robust accuracies could not be compared: "
            "give one [attack] table for all, and vary [training_attack] instead"
        )
    folder = RunFolder(Path(out).expanduser())
    if folder.figures.exists() or folder.checkpoint.exists():
        raise ValueError(
            f"{folder.root} holds a single run, whose report a study would overwrite: choose another folder"
        )
    # Making a Trainer checks its recipe, so a fault in the last one shows before the first is trained.
    trainers = {
        name: Trainer(
            recipes[name],
            data,
            out=folder.root / name,
            seed=seed,
            resume=resume,
            device=device,
            progress=say is not quiet,
        )
        for name in STRATEGIES
    }
    for name in STRATEGIES:
        RunFolder(folder.root / name).check_available(resume)
    options = replace(options, paper_protocol=True)

    folder.confidential.mkdir(mode=0o700, parents=True, exist_ok=True)
    with folder_lock(folder.confidential) as lock:
        say(
            f"The study trains {len(STRATEGIES)} models, and {extra_trainings(options)} more to audit each. "
            "For a quicker and weaker audit, give --references 0 --input-canaries 0."
        )
        models, runs = {}, {}
        for name, trainer in trainers.items():
            say(f"== training {name}")
            lock.check()
            models[name] = trainer.fit().model
        for name in STRATEGIES:
            say(f"== auditing {name}")
            lock.check()
            # The caller's own recipe named any code that the run's does.
            runs[name] = audit_run(folder.root / name, options, data=data, trust_code=True, device=device, say=say)
        study = {
            "format_version": FORMAT_VERSION,
            "notice": NOTICE,
            "findings": [asdict(finding) for finding in compare({name: run["verdict"] for name, run in runs.items()})],
            "published": published_figures(data.source),
            "runs": runs,
        }
        samples = sample_images(models["dp-adv"], data.test, recipes["dp-adv"].attack.build(), data.classes)
        page = study_page(study, samples)
        write_json(folder.confidential / "study.json", study, lock)
        write_atomically(folder.confidential / "report.html", page, lock)
    return study


def compare(verdicts: Mapping[str, Mapping[str, Any]]) -> list[Finding]:
    """Every alarm that an audit raised, then the paper's questions."""
    findings = [
        Finding("bad", f"{name}: {finding['headline']}", finding["detail"])
        for name, verdict in verdicts.items()
        for finding in verdict["findings"]
        if finding["tone"] == "bad"
    ]

    def gap(figure: str, first: str, second: str) -> Estimate | None:
        pair = verdicts[first][figure], verdicts[second][figure]
        return difference(Estimate(**pair[0]), Estimate(**pair[1])) if all(pair) else None

    if leak := gap("attack_accuracy", "dp-adv", "dp"):
        detail = f"The strongest attack's accuracy on dp-adv minus that on dp is {_points(leak)}."
        if leak.low > 0:
            findings.append(Finding("bad", "dp-adv leaks more than dp.", detail))
        else:
            findings.append(Finding("good", "There is no sign that dp-adv leaks more than dp.", detail))
    else:
        findings.append(Finding("open", "Not enough data to compare leakage.", "The test set is too small."))
    for other, subject in (
        ("dp", "Adversarial training {} the robust accuracy of a private model."),
        ("adv", "Privacy {} robust accuracy."),
    ):
        if change := gap("robust_accuracy", "dp-adv", other):
            effect = "raises" if change.low > 0 else "lowers" if change.high < 0 else "does not measurably change"
            detail = f"Under PGD, dp-adv minus {other} is {_points(change)}."
            findings.append(Finding("plain", subject.format(effect), detail))
    return findings


def _points(change: Estimate) -> str:
    return f"{100 * change.value:+.1f} points (95% interval {100 * change.low:+.1f} to {100 * change.high:+.1f})"
