"""The report's plots. Each takes figures as audit.json holds them, and returns an SVG data URI."""

import base64
import functools
import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.integrate import trapezoid

Json = Mapping[str, Any]
P = ParamSpec("P")

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222")
WIDTH = 9.6
SMOOTHING = 10
MAX_BARS = 20
CHANCE: dict[str, Any] = {"color": "#777777", "linestyle": ":", "linewidth": 1}
STYLE = {
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "figure.constrained_layout.use": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "svg.fonttype": "none",  # The browser draws the text, so every script that it knows is legible.
    "svg.hashsalt": "dpadv",
    "text.parse_math": False,  # A class named "$5 or $10" is not a formula.
}


def _as_svg(draw: Callable[P, Figure]) -> Callable[P, str]:
    @functools.wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> str:
        svg = io.BytesIO()
        with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            draw(*args, **kwargs).savefig(svg, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    return render


def running_mean(values: np.ndarray) -> np.ndarray:
    """Centred, so that it does not lag. The window narrows towards both ends."""
    reaches = (min(SMOOTHING // 2, index, len(values) - 1 - index) for index in range(len(values)))
    return np.array(
        [
            trapezoid(values[i - reach : i + reach + 1]) / (2 * reach) if reach else values[i]
            for i, reach in enumerate(reaches)
        ]
    )


@_as_svg
def leakage_by_epoch(runs: Mapping[str, Sequence[Json]]) -> Figure:
    figure = Figure(figsize=(WIDTH, 3.3))
    attack, gap = figure.subplots(1, 2)
    for (name, epochs), colour in zip(runs.items(), COLOURS, strict=False):
        _trace(attack, epochs, [epoch["attack"] and epoch["attack"]["accuracy"] for epoch in epochs], colour, name)
        _trace(gap, epochs, [epoch["loss_gap"] for epoch in epochs], colour)
    attack.axhline(0.5, **CHANCE)
    attack.set_title("Accuracy of the confidence attack")
    attack.yaxis.set_major_formatter(PercentFormatter(1))
    gap.axhline(0, **CHANCE)
    gap.set_title("Test loss minus training loss")
    if len(runs) > 1:
        figure.legend(loc="outside upper left", ncols=len(runs))
    return figure


@_as_svg
def accuracy_by_epoch(runs: Mapping[str, Sequence[Json]]) -> Figure:
    figure = Figure(figsize=(WIDTH, 3))
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for axes, (name, epochs) in zip(panels, runs.items(), strict=True):
        for split, colour in (("train", COLOURS[-1]), ("test", COLOURS[4])):
            _trace(axes, epochs, [epoch[f"{split}_accuracy"] for epoch in epochs], colour, split)
        axes.set_title(f"Accuracy, {name}")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    panels[0].legend(loc="lower right")
    return figure


@_as_svg
def per_class_bars(classes: Sequence[str], series: Mapping[str, Sequence[Json | None]]) -> Figure:
    """Attack accuracy by class, as bars from chance. Of very many classes, those with the highest figure."""
    accuracy = np.stack([_columns([row and row["accuracy"] for row in rows]) for rows in series.values()])
    shown = np.sort(np.argsort(-np.nan_to_num(accuracy[:, 0]).max(axis=0), kind="stable")[:MAX_BARS])
    names = [name if len(name) <= 22 else name[:21] + "…" for name in (classes[index] for index in shown)]
    figure = Figure(figsize=(WIDTH, 3.5))
    axes, places, width = figure.subplots(), np.arange(len(shown)), 0.8 / len(series)
    for number, (name, (value, low, high)) in enumerate(zip(series, accuracy[:, :, shown], strict=True)):
        centres = places - 0.4 + (number + 0.5) * width
        axes.bar(centres, value - 0.5, width * 0.92, bottom=0.5, color=COLOURS[number], label=name)
        axes.vlines(centres, low, high, color="#444444", linewidth=0.8)
    for place in places[np.isnan(accuracy[:, 0, shown]).all(axis=0)]:
        axes.text(place, 0.5, " not enough data", rotation=90, ha="center", va="bottom", color="#666666", size=8)
    slanted = sum(map(len, names)) > 70
    axes.set_xticks(places, names, rotation=30 * slanted, ha="right" if slanted else "center")
    axes.set(xlim=(-0.6, len(shown) - 0.4), ylabel="attack accuracy")
    axes.use_sticky_edges = False
    axes.axhline(0.5, **CHANCE)
    axes.grid(False, axis="x")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper left", ncols=len(series))
    return figure


@_as_svg
def roc(curves: Mapping[str, Sequence[Sequence[float]]]) -> Figure:
    figure = Figure(figsize=(WIDTH, 4.2))
    axes = figure.subplots()
    floor = min(points[0][0] for points in curves.values())
    for name, points in curves.items():
        axes.loglog(*np.transpose(points), label=name, linewidth=1.5)
    axes.plot([floor, 1], [floor, 1], label="chance", **CHANCE)
    axes.set(xlim=(floor, 1), ylim=(floor, 1.1), xlabel="non-members accused (FPR)", ylabel="members found (TPR)")
    axes.minorticks_off()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda rate, _: f"{100 * rate:g}%")
    figure.legend(loc="outside right upper")
    return figure


@_as_svg
def robustness_curves(runs: Mapping[str, Json]) -> Figure:
    figure = Figure(figsize=(WIDTH, 3.4))
    axes = figure.subplots()
    for (name, robustness), colour in zip(runs.items(), COLOURS, strict=False):
        radii = [point["radius"] for point in robustness["curve"]]
        value, low, high = _columns([point["accuracy"] for point in robustness["curve"]])
        axes.plot(radii, value, "o-", color=colour, markersize=4, label=name)
        axes.fill_between(radii, low, high, color=colour, alpha=0.12, linewidth=0)
        axes.axvline(robustness["attack"]["radius"], **CHANCE)
    axes.set(xlabel="radius", ylabel="accuracy under PGD", ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(runs) > 1:
        figure.legend(loc="outside upper left", ncols=len(runs))
    return figure


def _columns(estimates: Sequence[Json | None]) -> np.ndarray:
    """Rows of values, lows and highs. A missing estimate is NaN, which matplotlib leaves blank."""
    return np.array([[row[key] if row else math.nan for row in estimates] for key in ("value", "low", "high")])


def _trace(
    axes: Axes, epochs: Sequence[Json], estimates: Sequence[Json | None], colour: str, label: str | None = None
) -> None:
    numbers, (value, low, high) = [epoch["epoch"] for epoch in epochs], _columns(estimates)
    axes.fill_between(numbers, low, high, color=colour, alpha=0.07, linewidth=0)
    axes.plot(numbers, value, ".-", color=colour, alpha=0.45, linewidth=0.7, markersize=2.5)
    axes.plot(numbers, running_mean(value), color=colour, linewidth=2, label=label)
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator(nbins="auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
