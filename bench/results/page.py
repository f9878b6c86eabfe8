"""Put the tables into docs/results.md, and draw its plots."""

import re
from urllib.request import urlopen

from bench.report import markdown
from bench.results import tables
from bench.results.saved import MEASURED, studies
from dpadv.audit.report import plots

PAGE = MEASURED.parent / "results.md"


def with_tables(page: str, runs: list[dict]) -> str:
    """A line `<!-- table: NAME -->` is followed by the table that `tables.NAME` makes."""

    def remade(marker: re.Match) -> str:
        rows = list(getattr(tables, marker["name"])(runs))
        return marker["line"] + "".join(f"{line}\n" for line in markdown(rows))

    return re.sub(r"(?P<line><!-- table: (?P<name>\w+) -->\n)(\|.*\n)*", remade, page)


def draw_plots(runs: list[dict]) -> None:
    for (data, recipe), study in studies(runs).items():
        epochs = {name: run["leakage"]["epochs"] for name, run in study.items()}
        drawn = {"leakage": plots.leakage_by_epoch(epochs), "accuracy": plots.accuracy_by_epoch(epochs)}
        series = {
            label: study[strategy]["leakage"]["attacks"][attack]["per_class"]
            for label, strategy, attack in (
                ("dp", "dp", "confidence"),
                ("dp-adv", "dp-adv", "confidence"),
                ("dp-adv, adversarial inputs", "dp-adv", "adversarial_confidence"),
            )
            if strategy in study
        }
        if series:
            drawn["classes"] = plots.per_class_bars(study["dp"]["classes"], series)
        for kind, data_uri in drawn.items():
            path = MEASURED / "plots" / f"{data}.{recipe}.{kind}.svg"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(urlopen(data_uri).read())
