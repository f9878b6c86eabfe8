"""Check and time the GPU path, from a bare checkout, with what matters most first: `python -m bench.gpu`.

Each stage is saved as it ends. The default stages stop within ten minutes, and so does `--stages accuracy`.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 570
GRACE = 10  # For an interrupted stage to write what it has measured.
HEADLINE_ROWS = {"wrn-16-4": 4096, "paper-cnn": 4096, "vit": 1024, "gpt-2": 256}
GROUPS = ("values", "headline", "profile", "rest", "accuracy")
NEEDED = ("torch", "triton", "cryptography", "scipy", "hypothesis", "pytest", "pytest_benchmark", "xdist", "opacus")


class Stage(NamedTuple):
    group: str
    name: str
    share: float  # of the time that is left, which it may use up
    arguments: list[str]  # of `python -m`


def all_stages(out: Path) -> list[Stage]:
    pytest = ["pytest", "-q", "--tb=short"]
    # Most of the tests' time goes on compiling, so they run side by side.
    tests = [*pytest, "-m", "gpu", "-n", str(min(os.cpu_count() or 1, 8)), "-p", "no:benchmark"]
    short = ["tests/training/test_replay.py", "-k", "dp-adv and bf16 and (tanh or wrn)"]
    stages = [Stage("values", "values", 0.2, [*tests, *short])]
    for model, batch in HEADLINE_ROWS.items():
        row = [f"--models={model}", f"--batches={batch}", "--precision=bf16", "--no-compile", "--seconds=2"]
        stages.append(Stage("headline", model, 0.3, ["bench", *row, f"--out={out / model}"]))
    for model, batch in HEADLINE_ROWS.items():
        stages.append(Stage("profile", f"{model}-profile", 0.25, ["bench.kernel_times", model, str(batch)]))
    stages.append(Stage("rest", "tests", 0.5, [*tests, "tests", "--continue-on-collection-errors"]))
    for name, share in (("test_kernels", 0.5), ("test_layers", 1)):
        stages.append(Stage("rest", name, share, [*pytest, f"bench/{name}.py", f"--benchmark-json={out / name}.json"]))
    return [*stages, Stage("accuracy", "accuracy", 1, ["bench.time_to_accuracy", f"--out={out / 'accuracy'}"])]


def run_module(arguments: list[str], log: Path, seconds: float) -> str:
    """Return "passed", "failed" or "out of time", within `seconds`."""
    if seconds <= GRACE:
        return "out of time"
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", *arguments]
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        ) as process,
    ):
        try:
            return "passed" if process.wait(seconds - GRACE) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            stop(process)


def stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGINT)
        try:
            process.wait(GRACE)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)


def run_stages(stages: list[Stage], out: Path, deadline: float, facts: dict[str, str]) -> dict[str, str]:
    """Run the stages in turn, saving summary.json after each. Returns each one's outcome."""
    outcomes: dict[str, str] = {}
    for _, name, share, arguments in stages:
        outcomes[name] = run_module(arguments, out / f"{name}.log", share * (deadline - time.monotonic()))
        (out / "summary.json").write_text(json.dumps({**facts, "stages": outcomes}, indent=2) + "\n")
        print(f"{name}: {outcomes[name]} ({out / name}.log)", flush=True)
    return outcomes


def main() -> None:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="default: %(default)s")
    parser.add_argument("--stages", nargs="+", choices=GROUPS, default=GROUPS[:-1], help="default: all but accuracy")
    options = parser.parse_args()
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"Cannot import {', '.join(missing)}. Install the test dependencies: pip install -e '.[dev]'")

    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device, so there is nothing to run. For the CPU, use `python -m bench`.")
    out = options.out.resolve() / time.strftime("gpu-%Y%m%d-%H%M%S")
    out.mkdir(parents=True)
    facts = {"device": torch.cuda.get_device_name(), **{x: importlib.metadata.version(x) for x in ("torch", "triton")}}
    stages = [stage for stage in all_stages(out) if stage.group in options.stages]
    if set(run_stages(stages, out, deadline, facts).values()) != {"passed"}:
        sys.exit(1)


if __name__ == "__main__":
    main()
