"""The DP and DP-Adv steps under pytest-benchmark: `pytest bench/test_steps.py`. `python -m bench` is the wider run."""

import functools

import pytest

from bench.measure import ON_GPU, check_attacks, contenders, prepared, seconds
from bench.workloads import WORKLOADS

NAMES = ["non-private", "Opacus as written", "Opacus tuned", "drop-in", "functional", "trainer"]
ROWS = [("paper-cnn", 512), *([("tanh-cnn", 4096), ("wrn-16-4", 1024), ("vit", 1024)] if ON_GPU else [])]


@functools.cache
def checked_sides(model, batch):
    check_attacks(WORKLOADS[model])
    return {side.name: side for side in contenders(WORKLOADS[model], batch, compile=False)}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("step", ["dp", "dp-adv"])
@pytest.mark.parametrize(("model", "batch"), ROWS)
def test_step(benchmark, model, batch, step, name):
    side = checked_sides(model, batch).get(name)
    if side is None:
        pytest.skip("it does not fit in memory, or does not match the oracle")
    benchmark.group, benchmark.extra_info["detail"] = f"{model}, {step}, {batch}", side.detail
    run = prepared(side, WORKLOADS[model], batch, adversarial=step == "dp-adv")
    benchmark.pedantic(seconds, (run,), rounds=3, warmup_rounds=5)
