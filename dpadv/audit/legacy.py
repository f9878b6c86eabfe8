"""Faults that dpadv 0.3 let into a run, and what they do to its figures."""

from dpadv.audit.verdict import Finding
from dpadv.data import Data
from dpadv.training import Run
from dpadv.training.run_data import overlap_in
from dpadv.training.statement import rounded_up

_REWRITE = "To correct it, delete run.json and train with --resume, giving the run's folder as --recipe too."


def legacy_faults(run: Run, data: Data) -> list[Finding]:
    findings = []
    if overlap_in(data):
        released = run.figures.get("test_accuracy") is not None
        findings.append(
            Finding(
                "bad",
                "The test set holds training records.",
                "Those stand in for non-members here, so membership leakage is understated and accuracy overstated. "
                + ("ε does not cover the accuracies in run.json: do not release them. " if released else "")
                + "Remove the records from one of the two splits, and train again.",
            )
        )
    elif data.legacy_fault:
        findings.append(
            Finding(
                "bad",
                "dpadv 0.3 trained this model on data with a fault.",
                f"The figures are for the data as it was read then, so train again. The fault: {data.legacy_fault}.",
            )
        )
    if "weights_sha256" in run.figures:  # 0.3 did not write this run.json
        return findings
    if run.figures.get("earlier_steps") and run.figures["epsilon"] is not None:
        findings.append(
            Finding(
                "bad",
                "The ε in run.json is too low.",
                "It leaves out the training behind the starting weights. With that, ε is "
                f"{rounded_up(run.figures['epsilon'])}. {_REWRITE}",
            )
        )
    attack = run.recipe.attack
    if attack.step_size not in (None, attack.build().step_size):
        findings.append(
            Finding(
                "bad",
                "The robust accuracy in run.json is too high.",
                f"Its attack's {attack.steps} steps of {attack.step_size:g} could not reach the radius of "
                f"{attack.radius:g}. The attack here does. {_REWRITE}",
            )
        )
    return findings
