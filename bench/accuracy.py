"""The table of docs/results.md: `python -m bench.accuracy [RUN_FOLDER ...]`.

Each folder given is attacked with AutoAttack, and its figures are saved beside the docs.
"""

import argparse
import json
from pathlib import Path

from dpadv import Recipe, load_model
from dpadv.audit import audit_robustness
from dpadv.audit.published import published_figures
from dpadv.data import load_data

SAVED = Path(__file__).parents[1] / "docs" / "measured" / "accuracy"
IMAGES = 1000
_KEPT = ("data", "strategy", "epsilon", "delta", "noise_multiplier", "test_accuracy", "robust_accuracy", "recipe")


def record(folder: Path) -> None:
    run = json.loads((folder / "run.json").read_text())
    attack, test = Recipe(**run["recipe"]).attack.build(), load_data(run["data"]).test
    found = audit_robustness(load_model(folder), test, attack, autoattack=IMAGES, max_records=IMAGES)
    figures = {key: run[key] for key in _KEPT}
    figures["sample"] = {"images": IMAGES, "pgd": found.pgd.value, "autoattack": found.autoattack.accuracy.value}
    SAVED.mkdir(parents=True, exist_ok=True)
    (SAVED / f"{folder.name}.json").write_text(json.dumps(figures, indent=1) + "\n")


def table() -> list[str]:
    def pair(first: float, second: float) -> str:
        return f"{100 * first:.2f} / {100 * second:.2f}"

    lines = [f"| Data | ε | Paper: clean / PGD | Ours: clean / PGD | On {IMAGES:,} images: PGD / AutoAttack |"]
    lines.append("|---|---|---|---|---|")
    for run in (json.loads(path.read_text()) for path in sorted(SAVED.glob("*.json"), reverse=True)):
        paper, sample = published_figures(run["data"])[run["strategy"]], run["sample"]
        cells = [
            pair(paper["clean_accuracy"], paper["robust_accuracy"]),
            pair(run["test_accuracy"], run["robust_accuracy"]),
            f"{100 * sample['pgd']:.1f} / {100 * sample['autoattack']:.1f}",
        ]
        lines.append(f"| `{run['data']}` | {run['epsilon']:.2f} | {' | '.join(cells)} |")
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    for folder in parser.parse_args().folders:
        record(folder)
    print(*table(), sep="\n")
