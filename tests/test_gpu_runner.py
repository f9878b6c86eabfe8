import json
import time

import pytest
import torch

from bench import gpu


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu, "NEEDED", ("torch",))
    monkeypatch.setattr("sys.argv", ["gpu", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="no CUDA device"):
        gpu.main()
    assert not list(tmp_path.iterdir())


def test_values_come_first_then_the_headline_rows_and_their_profiles(tmp_path):
    groups = [stage.group for stage in gpu.all_stages(tmp_path)]
    assert groups == sorted(groups, key=gpu.GROUPS.index) and set(groups) == set(gpu.GROUPS)


def test_every_stage_runs_and_is_saved_even_after_a_failure(tmp_path, monkeypatch):
    (tmp_path / "fails.py").write_text("assert False")
    (tmp_path / "reads.py").write_text("print(open('summary.json').read())")
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    stages = [gpu.Stage("rest", name, 0.5, [name]) for name in ("fails", "reads")]
    gpu.run_stages(stages, tmp_path, time.monotonic() + 600, {"device": "card"})
    saved = [json.loads((tmp_path / name).read_text()) for name in ("reads.log", "summary.json")]
    assert saved[0] == {"device": "card", "stages": {"fails": "failed"}}
    assert saved[1]["stages"] == {"fails": "failed", "reads": "passed"}


def test_a_stage_that_hangs_is_stopped(tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text("import threading\nthreading.Event().wait()")
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    assert gpu.run_module(["hangs"], tmp_path / "log", gpu.GRACE + 0.2) == "out of time"
