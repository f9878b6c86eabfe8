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


def test_every_stage_runs_and_is_saved_even_after_a_failure(tmp_path, monkeypatch):
    for name, source in {
        "tests/test_a.py": "import pytest\n@pytest.mark.gpu\ndef test_a(): assert False",
        "bench/test_b.py": "def test_b(benchmark): benchmark.pedantic(int)",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(source)
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    monkeypatch.setattr(gpu, "BENCHMARKS", ["test_b"])
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would switch the benchmark off
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    gpu.run_stages(tmp_path, time.monotonic() + 600, {"device": "card"})
    stages = {"tests": "failed", "test_b": "passed"}
    assert json.loads((tmp_path / "summary.json").read_text()) == {"device": "card", "stages": stages}
    assert len(json.loads((tmp_path / "test_b.json").read_text())["benchmarks"]) == 1


def test_a_stage_that_hangs_is_stopped(tmp_path, monkeypatch):
    (tmp_path / "test_hangs.py").write_text("import threading\ndef test_hangs(): threading.Event().wait()")
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    assert gpu.run_pytest([], tmp_path / "log", gpu.GRACE + 0.2) == "out of time"
