"""`dpadv study`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

from dpadv.audit.options import DEFAULT_OPTIONS, AuditOptions
from dpadv.cli.audit import (
    AutoAttackImages,
    Device,
    GradientCanaries,
    InputCanaries,
    Records,
    References,
    Restarts,
    conclude,
    say,
)
from dpadv.data import locate


def study(
    out: Annotated[Path, Option(help="The study's folder. Each strategy gets a run folder inside it.")],
    data: Annotated[str, Option(help="As for `dpadv train`.")] = "digits",
    recipe: Annotated[str, Option(help="fast, best, paper, a TOML file or a study's folder.")] = "fast",
    epochs: Annotated[int | None, Option(help="Instead of the recipe's, for every strategy.")] = None,
    epsilon: Annotated[float | None, Option(help="ε of dp, and of dp-adv, instead of the recipe's.")] = None,
    delta: Annotated[float | None, Option(help="δ, instead of the recipe's.")] = None,
    model: Annotated[str | None, Option(help="As for `dpadv train`.")] = None,
    weights: Annotated[str | None, Option(help="As for `dpadv train`.")] = None,
    pretrained_on_others: Annotated[bool, Option("--pretrained-on-others", help="As for `dpadv train`.")] = False,
    batch_norm: Annotated[str | None, Option(help="As for `dpadv train`.")] = None,
    precision: Annotated[str | None, Option(help="As for `dpadv train`.")] = None,
    image_size: Annotated[int | None, Option(help="As for `dpadv train`.")] = None,
    pixel_max: Annotated[float | None, Option(help="As for `dpadv train`.")] = None,
    references: References = DEFAULT_OPTIONS.references,
    input_canaries: InputCanaries = DEFAULT_OPTIONS.input_canaries,
    gradient_canaries: GradientCanaries = DEFAULT_OPTIONS.gradient_canaries,
    autoattack: AutoAttackImages = DEFAULT_OPTIONS.autoattack,
    restarts: Restarts = DEFAULT_OPTIONS.restarts,
    records: Records = DEFAULT_OPTIONS.records,
    seed: Annotated[int | None, Option(help="Makes the study repeatable. Privacy then needs it to be secret.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the study in this folder.")] = False,
    device: Device = None,
) -> None:
    """Train none, adv, dp and dp-adv, audit each, and compare them in one report."""
    from dpadv.training.defaults import PRIVATE
    from dpadv.training.recipe import STRATEGIES, Recipe

    options = AuditOptions(references, input_canaries, gradient_canaries, autoattack, restarts, records)
    source = locate(data)
    changes = {"epochs": epochs, "epsilon": epsilon, "delta": delta, "model": model}
    changes |= {"weights": weights, "batch_norm": batch_norm, "precision": precision}
    changes |= {"pretrained_on_others": pretrained_on_others or None}
    overrides = {name: value for name, value in changes.items() if value is not None}
    shared = {name: value for name, value in overrides.items() if name not in ("epsilon", "delta")}
    recipes: dict[str, Recipe] = {
        name: Recipe.load(recipe, source, strategy=name, **(overrides if name in PRIVATE else shared))
        for name in STRATEGIES
    }

    from dpadv.audit.study import run_study
    from dpadv.models import names_code
    from dpadv.training.files import RunFolder
    from dpadv.training.run_data import data_for

    if any(names_code(each.model) for each in recipes.values()):
        sys.path.append(os.getcwd())  # As `dpadv train` does, to find the factory.
    loaded = data_for(source, RunFolder(out.expanduser() / "none") if resume else None, image_size, pixel_max)
    figures = run_study(recipes, loaded, out, options, seed=seed, resume=resume, device=device, say=say)
    _print_table(figures["runs"])
    conclude(figures["findings"], out)


def _print_table(runs: dict[str, Any]) -> None:
    row = "{:8}{:>12}{:>16}{:>19}{:>10}{:>8}{:>8}{:>12}".format
    echo("\n" + row("", "", "ε at least, by", "ε at least, by", "attack", "", "", "AutoAttack"))
    echo(row("", "ε promised", "input canaries", "gradient canaries", "accuracy", "clean", "PGD", "(a sample)"))
    for name, run in runs.items():
        verdict, canaries = run["verdict"], run["canaries"]
        bounds = (canaries[kind]["bound"]["epsilon"] if kind in canaries else None for kind in ("input", "gradient"))
        epsilons = ("-" if epsilon is None else f"{epsilon:.2f}" for epsilon in (verdict["epsilon"], *bounds))
        shares = (verdict[f"{key}_accuracy"] for key in ("attack", "clean", "robust", "autoattack"))
        echo(row(name, *epsilons, *(f"{share['value']:.1%}" if share else "-" for share in shares)))
