"""The page's tables. Each takes the saved runs, and yields rows as {heading: cell}."""

from collections.abc import Iterator
from itertools import groupby
from statistics import mean

from bench.results.saved import PER_CLASS, studies
from dpadv.audit.intervals import Estimate, difference
from dpadv.audit.published import published_figures
from dpadv.audit.verdict import ATTACK_NAMES

Rows = Iterator[dict[str, str]]
# Tramèr and Boneh's tanh CNNs at the same ε and δ, as rerun in arXiv 2311.14056.
TANH_CNN = {"mnist": 0.971, "fashion-mnist": 0.836, "cifar10": 0.604}
_GRADES = ("accuracy", "precision", "recall", "f1")


def _percent(*shares: float | None, digits: int = 2) -> str:
    return " / ".join(f"{100 * share:.{digits}f}" for share in shares if share is not None)


def _interval(estimate: dict, sign: str = "") -> str:
    value, low, high = (f"{100 * estimate[key]:{sign}.1f}" for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def _which(run: dict) -> dict[str, str]:
    return {"Data": f"`{run['data']}`", "Recipe": f"`{run['recipe_name']}`"}


def _published_accuracy(run: dict) -> str:
    paper = published_figures(run["data"])[run["strategy"]]
    return _percent(paper["clean_accuracy"], paper["robust_accuracy"])


def dp_adv(runs: list[dict]) -> Rows:
    chosen = [run for run in runs if run["strategy"] == "dp-adv"]
    for _, group in groupby(chosen, _which):
        repeats = list(group)
        pairs = [(run["test_accuracy"], run["robust_accuracy"]) for run in repeats]
        samples = [(run["autoattack"]["pgd"]["value"], run["autoattack"]["accuracy"]["value"]) for run in repeats]
        (images,) = {run["autoattack"]["images"] for run in repeats}
        yield _which(repeats[0]) | {
            "Paper": _published_accuracy(repeats[0]),
            "Ours, mean": f"**{_percent(*map(mean, zip(*pairs, strict=True)))}**",
            "Each seed": "<br>".join(_percent(*pair) for pair in pairs),
            f"PGD / AutoAttack on {images:,}": "<br>".join(_percent(*sample, digits=1) for sample in samples),
        }


def dp(runs: list[dict]) -> Rows:
    for run in runs:
        if run["strategy"] == "dp" and run["recipe_name"] != "paper":
            yield _which(run) | {
                "ε": f"{run['recipe']['epsilon']:g}",
                "Model": f"`{run['recipe']['model']}`",
                "Published": _percent(TANH_CNN[run["data"]], digits=1),
                "Ours": _percent(run["test_accuracy"]),
            }


def strategies(runs: list[dict]) -> Rows:
    for study in studies(runs).values():
        for name, run in study.items():
            paper, leakage = published_figures(run["data"])[name], run["leakage"]
            guesses = leakage["paper_protocol"]["confidence"]["guesses"]
            yield _which(run) | {
                "Strategy": f"`{name}`",
                "Clean / PGD: paper": _published_accuracy(run),
                "ours": _percent(run["test_accuracy"], run["robust_accuracy"]),
                "Attack: paper": _percent(*(paper[f"attack_{grade}"] for grade in _GRADES), digits=1),
                "ours, by its protocol": _percent(*(guesses[grade]["value"] for grade in _GRADES), digits=1),
                "held out": _interval(leakage["attacks"]["confidence"]["accuracy"]),
            }


def strong_audits(runs: list[dict]) -> Rows:
    for study in studies(runs).values():
        for name, run in study.items():
            attacks, canaries = run["leakage"]["attacks"], run["leakage"]["canaries"]
            if "rmia" in attacks:
                yield {
                    "Data": f"`{run['data']}`",
                    "Strategy": f"`{name}`",
                    "RMIA: AUC": _interval(attacks["rmia"]["auc"]),
                    "TPR at 1% FPR": _interval(attacks["rmia"]["tpr_at_fpr"]["0.01"]),
                    "LiRA: AUC": _interval(attacks["lira"]["auc"]),
                    "ε promised": f"{run['epsilon']:.2f}",
                    **{
                        f"ε ≥, by {kind} canaries": f"{canaries[kind]['epsilon']:.2f}" for kind in ("input", "gradient")
                    },
                }


def added_leakage(runs: list[dict]) -> Rows:
    """dp-adv minus dp. A class counts if the interval of its difference leaves out 0."""

    def gap(first: dict, second: dict) -> Estimate:
        return difference(Estimate(**first["accuracy"]), Estimate(**second["accuracy"]))

    for study in studies(runs).values():
        if not {"dp", "dp-adv"} <= set(study):
            continue
        for name in PER_CLASS:
            robust, plain = (study[strategy]["leakage"]["attacks"].get(name) for strategy in ("dp-adv", "dp"))
            if robust and plain:
                gaps = list(map(gap, robust["per_class"], plain["per_class"]))
                yield _which(study["dp"]) | {
                    "Attack": ATTACK_NAMES[name],
                    "`dp`": _percent(plain["accuracy"]["value"], digits=1),
                    "`dp-adv`": _percent(robust["accuracy"]["value"], digits=1),
                    "Difference": _interval(vars(gap(robust, plain)), "+"),
                    "Classes higher": str(sum(each.low > 0 for each in gaps)),
                    "lower": str(sum(each.high < 0 for each in gaps)),
                }
