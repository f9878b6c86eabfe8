"""Self-contained HTML pages, drawn from the same figures that the JSON files hold."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from dpadv.audit.membership import FALSE_POSITIVE_RATES, PAPER_ATTACKS
from dpadv.audit.report import plots
from dpadv.audit.report.plots import Json
from dpadv.audit.roc import non_members_needed
from dpadv.audit.verdict import ATTACK_NAMES
from dpadv.training.statement import rounded_up

STRATEGY_NAMES = {"none": "plain", "adv": "adversarial", "dp": "private", "dp-adv": "private and adversarial"}


def audit_page(audit: Json, samples: Sequence[Json]) -> str:
    name, membership = audit["run"]["strategy"], audit["membership"]
    attacks = membership["attacks"]
    class_attacks = [key for key in dict.fromkeys([*PAPER_ATTACKS, membership["strongest"]]) if key in attacks]
    drawn = _training_plots({name: audit}) | {
        "roc": _roc({ATTACK_NAMES[key]: attack["roc"] for key, attack in attacks.items()}),
        "per_class": _bars(audit, {ATTACK_NAMES[key]: attacks[key]["per_class"] for key in class_attacks}),
    }
    return _render("audit.html.j2", audit=audit, samples=samples, plots=drawn, class_attacks=class_attacks)


def study_page(study: Json, samples: Sequence[Json]) -> str:
    runs = study["runs"]
    attacks = {name: audit["membership"]["attacks"] for name, audit in runs.items()}
    strongest = {
        f"{name} ({ATTACK_NAMES[key]})": attacks[name][key]
        for name, audit in runs.items()
        if (key := audit["membership"]["strongest"])
    }
    private = {
        "dp": attacks["dp"]["confidence"]["per_class"],
        "dp-adv": attacks["dp-adv"]["confidence"]["per_class"],
        "dp-adv, adversarial inputs": attacks["dp-adv"]["adversarial_confidence"]["per_class"],
    }
    drawn = _training_plots(runs) | {
        "roc": _roc({name: attack["roc"] for name, attack in strongest.items()}),
        "private_per_class": _bars(runs["dp"], private),
        "strongest_per_class": _bars(runs["dp"], {name: attack["per_class"] for name, attack in strongest.items()}),
    }
    return _render("study.html.j2", study=study, samples=samples, plots=drawn)


def _training_plots(runs: Mapping[str, Json]) -> dict[str, str | None]:
    epochs = {name: audit["epochs"] for name, audit in runs.items() if audit["epochs"]}
    return {
        "leakage_by_epoch": plots.leakage_by_epoch(epochs) if epochs else None,
        "accuracy_by_epoch": plots.accuracy_by_epoch(epochs) if epochs else None,
        "robustness": plots.robustness_curves({name: audit["robustness"] for name, audit in runs.items()}),
    }


def _roc(curves: Mapping[str, Sequence[Sequence[float]]]) -> str | None:
    return plots.roc(curves) if any(curves.values()) else None


def _bars(audit: Json, series: Mapping[str, Sequence[Json | None]]) -> str | None:
    classes = [printable(name) for name in audit["run"]["classes"]]
    return plots.per_class_bars(classes, series) if any(map(any, series.values())) else None


def printable(text: str) -> str:
    """A control character in a class name or path would break the SVG, or reorder the text round it."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def _render(template: str, **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        percent=lambda value, digits=1: f"{value:.{digits}%}",
        interval=lambda estimate, digits=1: f"{100 * estimate['low']:.{digits}f}–{100 * estimate['high']:.{digits}f}",
        number=lambda value: f"{value:.3g}",
        rounded_up=rounded_up,
        count=lambda value: f"{value:,}",
        attack_name=ATTACK_NAMES.get,
    )
    return environment.get_template(template).render(
        attack_names=ATTACK_NAMES,
        strategy_names=STRATEGY_NAMES,
        non_members_needed=[non_members_needed(rate) for rate in FALSE_POSITIVE_RATES],
        **context,
    )
