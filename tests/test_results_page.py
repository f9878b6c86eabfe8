"""docs/results.md shows what was measured, with the recipes that are shipped."""

import re

import pytest

from bench.results.page import PAGE, with_tables
from bench.results.saved import load_runs, shipped_name
from dpadv import Recipe


def test_the_tables_are_those_of_the_saved_runs():
    page = PAGE.read_text(encoding="utf-8")
    assert with_tables(page, load_runs()) == page != with_tables(page, load_runs()[1:])


def test_the_saved_runs_used_todays_recipes():
    for run in load_runs():
        assert shipped_name(run["data"], Recipe(**run["recipe"])) == run["recipe_name"]
    with pytest.raises(ValueError, match="this run used another"):
        shipped_name("mnist", Recipe.load("fast", "mnist", epochs=1))


def test_the_page_links_every_plot_and_no_other():
    linked = set(re.findall(r"\(measured/plots/(.*?)\)", PAGE.read_text(encoding="utf-8")))
    assert linked == {path.name for path in (PAGE.parent / "measured" / "plots").iterdir()}
