"""Check and time everything on a GPU in under eight minutes, from a bare checkout: `python -m bench.gpu`."""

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

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 460
GRACE = 10  # For an interrupted pytest to write what it has measured.
TESTS_SHARE = 0.5
BENCHMARKS = ("test_kernels", "test_layers", "test_steps")  # each gets the time that those before it leave
NEEDED = ("torch", "triton", "cryptography", "scipy", "hypothesis", "pytest", "pytest_benchmark", "xdist")


def run_pytest(arguments: list[str], log: Path, seconds: float) -> str:
    """Return "passed", "failed" or "out of time", within `seconds`."""
    if seconds <= GRACE:
        return "out of time"
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments]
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


def run_stages(out: Path, deadline: float, facts: dict[str, str]) -> dict[str, str]:
    """Run the GPU tests, then each benchmark file, saving summary.json after each. Returns each one's outcome."""
    workers = str(min(os.cpu_count() or 1, 8))  # Most of the tests' time goes on compiling.
    stages = {"tests": ["tests", "-m", "gpu", "-n", workers, "-p", "no:benchmark", "--continue-on-collection-errors"]}
    for name in BENCHMARKS:
        stages[name] = [f"bench/{name}.py", f"--benchmark-json={out / name}.json"]
    outcomes: dict[str, str] = {}
    for name, arguments in stages.items():
        share = TESTS_SHARE if name == "tests" else 1 / (len(stages) - len(outcomes))
        outcomes[name] = run_pytest(arguments, out / f"{name}.log", share * (deadline - time.monotonic()))
        (out / "summary.json").write_text(json.dumps({**facts, "stages": outcomes}, indent=2) + "\n")
        print(f"{name}: {outcomes[name]} ({out / name}.log)", flush=True)
    return outcomes


def main() -> None:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="default: %(default)s")
    base = parser.parse_args().out.resolve()
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"Cannot import {', '.join(missing)}. Install the test dependencies: pip install -e '.[dev]'")

    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device, so there is nothing to run. For the CPU, use `python -m bench`.")
    out = base / time.strftime("gpu-%Y%m%d-%H%M%S")
    out.mkdir(parents=True)
    facts = {"device": torch.cuda.get_device_name(), **{x: importlib.metadata.version(x) for x in ("torch", "triton")}}
    if set(run_stages(out, deadline, facts).values()) != {"passed"}:
        sys.exit(1)


if __name__ == "__main__":
    main()
