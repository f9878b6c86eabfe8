"""One small JSON file for each run: the parts of run.json and audit.json that the results page uses."""

import json
from pathlib import Path

from dpadv.training import STRATEGIES, Recipe, open_run

MEASURED = Path(__file__).parents[2] / "docs" / "measured"
DATA = ("mnist", "fashion-mnist", "cifar10")
RECIPES = ("fast", "best", "paper")
PER_CLASS = ("confidence", "adversarial_confidence", "rmia")
_KEPT = ("data", "strategy", "epsilon", "delta", "noise_multiplier", "test_accuracy", "robust_accuracy", "classes")


def shipped_name(data: str, recipe: Recipe) -> str:
    for name in RECIPES if data in DATA else ():
        if Recipe.load(name, data, strategy=recipe.strategy) == recipe:
            return name
    raise ValueError(f"the page is about the recipes {RECIPES} on {DATA}, unchanged, and this run used another")


def save_run(folder: Path) -> Path:
    """A study's run is named after its strategy, and a repeat after its folder, such as dp-adv-2."""
    run = open_run(folder)
    name = shipped_name(run.figures["data"], run.recipe)
    figures = {key: run.figures[key] for key in _KEPT}
    figures |= {"name": folder.name, "recipe_name": name, "recipe": run.figures["recipe"]}
    audit_file = run.folder.confidential / "audit.json"
    if audit_file.exists() or run.recipe.strategy == "dp-adv":  # its PGD figure never stands without AutoAttack's
        audit = json.loads(audit_file.read_bytes())
        figures["autoattack"] = audit["robustness"]["autoattack"]
        if audit["membership"]["paper_protocol"]:
            figures["leakage"] = json.loads(json.dumps(_leakage(audit)), parse_float=lambda text: round(float(text), 5))
    path = MEASURED / "runs" / f"{figures['data']}.{name}.{folder.name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(figures, separators=(",", ":")) + "\n")
    return path


def _leakage(audit: dict) -> dict:
    membership = audit["membership"]
    return {
        "pairs": membership["pairs"],
        "strongest": membership["strongest"],
        "leak_detected": audit["verdict"]["leak_detected"],
        "attacks": {attack: _attack(attack, result) for attack, result in membership["attacks"].items()},
        "paper_protocol": {
            attack: {
                **result["overall"],
                "per_class": [row["guesses"]["accuracy"]["value"] for row in result["per_class"]],
            }
            for attack, result in membership["paper_protocol"].items()
        },
        "canaries": {kind: result["bound"] for kind, result in audit["canaries"].items()},
        "epochs": [epoch | {"attack": _accuracy(epoch["attack"])} for epoch in audit["epochs"]],
    }


def _attack(name: str, result: dict) -> dict:
    kept = {**_accuracy(result["held_out"]), "auc": result["auc"], "tpr_at_fpr": result["tpr_at_fpr"]}
    return kept | {"per_class": list(map(_accuracy, result["per_class"]))} if name in PER_CLASS else kept


def _accuracy(guesses: dict) -> dict:
    return {"accuracy": guesses["accuracy"]}


def load_runs() -> list[dict]:
    def place(run: dict) -> tuple:
        return (
            RECIPES.index(run["recipe_name"]),
            DATA.index(run["data"]),
            STRATEGIES.index(run["strategy"]),
            run["name"],
        )

    return sorted((json.loads(path.read_bytes()) for path in (MEASURED / "runs").glob("*.json")), key=place)


def studies(runs: list[dict]) -> dict[tuple[str, str], dict[str, dict]]:
    """The runs whose leakage was audited in full, by data and recipe and then by strategy."""
    grouped: dict[tuple[str, str], dict[str, dict]] = {}
    for run in runs:
        if "leakage" in run:
            grouped.setdefault((run["data"], run["recipe_name"]), {})[run["strategy"]] = run
    return grouped
