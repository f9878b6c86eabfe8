"""The step benchmark's table and plot. `python -m bench.report FILE` prints the table of a saved run."""

import json
import sys
from pathlib import Path

OURS = ("drop-in", "functional", "trainer")
SIDES = ("non-private", "Opacus as written", "drop-in as written", "Opacus tuned", *OURS)


def _medians(row: dict) -> dict[str, float]:
    times = {side["side"]: side["seconds"][1] for side in row["sides"]}
    if "Opacus as written" in times:  # tuning has not paid if it came out slower
        times["Opacus tuned"] = min(times["Opacus tuned"], times["Opacus as written"])
    return times


def _label(row: dict) -> str:
    return f"{row['model']}{'*' * row['held_out']}, {row['step']}, {row['batch']}"


def _span(values: list[float], spec: str) -> str:
    return "–".join(dict.fromkeys(format(value, spec) for value in (min(values), max(values)))) if values else ""


def _cells(row: dict) -> dict[str, str]:
    times, sides = _medians(row), {side["side"]: side for side in row["sides"]}
    ours, plain = [name for name in OURS if name in times], sides["non-private"]["peak_bytes"]

    def speed(baseline: str, spec: str) -> str:
        return _span([times[baseline] / times[name] for name in ours if baseline in times], spec)

    best = sides.get("Opacus tuned", {}).get("detail", "none is right")
    as_written = "Opacus as written" in times and times["Opacus as written"] == times["Opacus tuned"]

    return {
        "model, step, batch": _label(row),
        **{name: f"{times[name] * 1e3:,.{int(times[name] < 0.1)}f}" if name in times else "" for name in SIDES},
        "× tuned": speed("Opacus tuned", ".1f"),
        "× as written": speed("Opacus as written", ".1f"),
        "share of non-private": speed("non-private", ".0%"),
        "memory × non-private": _span([sides[name]["peak_bytes"] / plain for name in ours if plain], ".1f"),
        "Opacus's best": "as written" if as_written else best,
    }


def table(rows: list[dict]) -> list[str]:
    """Markdown lines. Times are medians in ms; a ratio runs from our slowest interface to our fastest."""
    return markdown(list(map(_cells, rows)))


def markdown(rows: list[dict[str, str]]) -> list[str]:
    """The lines of a table whose rows are {heading: cell}."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)] if rows else []
    return [f"| {' | '.join(line)} |" for line in lines]


def plot(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in results["rows"] if "Opacus tuned" in _medians(row)]
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(("non-private", *OURS), "|os^", strict=True):
        speedups = [_medians(row)["Opacus tuned"] / _medians(row).get(name, float("nan")) for row in rows]
        axes.plot(speedups, [_label(row) for row in rows], marker, markersize=12 if marker == "|" else 6, label=name)
    axes.axvline(1, color="grey")
    axes.set(xlabel="speed, as a multiple of Opacus tuned", title=results["device"], xscale="log")
    axes.set_xticks(ticks := [0.5, 1, 1.5, 2, 3, 5, 10, 20], map(str, ticks))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    print(*table(json.loads(Path(sys.argv[1]).read_text())["rows"]), sep="\n")
