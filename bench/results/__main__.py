"""`python -m bench.results [RUN_FOLDER ...]` saves runs with their audits, and remakes the results page."""

import argparse
from pathlib import Path

from bench.results.page import PAGE, draw_plots, with_tables
from bench.results.saved import load_runs, save_run

parser = argparse.ArgumentParser(prog="python -m bench.results", description=__doc__)
parser.add_argument("folders", nargs="*", type=Path)
for folder in parser.parse_args().folders:
    print(save_run(folder))
runs = load_runs()
PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), runs), encoding="utf-8")
draw_plots(runs)
