import re
import runpy
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.filterwarnings("error::dpadv.gradients.SlowPathWarning")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_example_learns_within_its_budget(script, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    epsilon, accuracy = map(float, re.search(r"epsilon (\S+), .* accuracy (\S+)", capsys.readouterr().out).groups())
    assert 6 < epsilon <= 8
    assert accuracy > 0.55
