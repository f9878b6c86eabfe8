"""The step benchmark's table and plot. `python -m bench.report FILE` prints the table of a saved run."""

import json
import sys
from pathlib import Path

OURS = ("drop-in", "functional", "trainer")
BASELINES = ("non-private", "Opacus as written", "Opacus tuned")


def _medians(row: dict) -> dict[str, float]:
    return {side["side"]: side["seconds"][1] for side in row["sides"]}


def _label(row: dict) -> str:
    return f"{row['model']}{'*' * row['held_out']}, {row['step']}, {row['batch']}"


def _span(values: list[float], spec: str) -> str:
    return "–".join(dict.fromkeys(format(value, spec) for value in (min(values), max(values)))) if values else ""


def table(rows: list[dict]) -> list[str]:
    """Markdown lines. Times are medians in ms; a ratio runs from our slowest interface to our fastest."""
    ratios = ("× tuned", "× as written", "share of non-private", "memory × non-private", "Opacus's best")
    lines = [["model, step, batch", *BASELINES, *OURS, *ratios]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        times, sides = _medians(row), {side["side"]: side for side in row["sides"]}
        cells = [_label(row), *(f"{1e3 * times[name]:.4g}" if name in times else "" for name in (*BASELINES, *OURS))]
        for baseline, spec in zip(reversed(BASELINES), (".1f", ".1f", ".0%"), strict=True):
            cells.append(
                _span([times[baseline] / times[name] for name in OURS if {name, baseline} <= set(times)], spec)
            )
        plain = sides["non-private"]["peak_bytes"]
        cells.append(_span([sides[name]["peak_bytes"] / plain for name in OURS if name in sides and plain], ".1f"))
        lines.append([*cells, sides.get("Opacus tuned", {}).get("detail", "none is right")])
    return [f"| {' | '.join(cells)} |" for cells in lines]


def plot(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in results["rows"] if "Opacus tuned" in _medians(row)]
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(("non-private", *OURS), "|os^", strict=True):
        speedups = [_medians(row)["Opacus tuned"] / _medians(row).get(name, float("nan")) for row in rows]
        axes.plot(speedups, [_label(row) for row in rows], marker, markersize=12 if marker == "|" else 6, label=name)
    axes.axvline(1, color="grey")
    axes.set(xlabel="speed, as a multiple of Opacus tuned", title=results["device"], xlim=(0, None))
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    print(*table(json.loads(Path(sys.argv[1]).read_text())["rows"]), sep="\n")
