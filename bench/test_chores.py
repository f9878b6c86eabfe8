"""What users wait for besides the step, beside Opacus where it does the same: `pytest bench/test_chores.py`."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bench.workloads import CIFAR
from dpadv.audit import audit_membership
from dpadv.data import load_data

both = pytest.mark.parametrize("library", ["dpadv", "opacus"])
CALIBRATE = """
import time
from {module} import get_noise_multiplier
start = time.perf_counter()
noise = get_noise_multiplier(target_epsilon=3, target_delta=1e-5, sample_rate={rate}, steps={steps}, accountant="prv")
print(noise, time.perf_counter() - start)
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def images(count):
    return torch.randint(256, (count, *CIFAR), dtype=torch.uint8), torch.arange(count) % 10


@both
def test_start_up(benchmark, library):
    benchmark.group = "import PrivacyEngine, fresh process"
    benchmark.pedantic(python, ("-c", f"from {library} import PrivacyEngine"), rounds=3)


def test_help(benchmark):
    benchmark.group = "dpadv --help"
    assert "train" in benchmark.pedantic(python, ("-m", "dpadv", "--help"), rounds=3)


@both
@pytest.mark.parametrize(("rate", "steps"), [(2048 / 50_000, 720), (128 / 50_000, 78_000)])
def test_calibration(benchmark, library, rate, steps):
    benchmark.group = f"calibrate for {steps} steps, fresh process"  # results are cached within one
    module = "opacus.accountants.utils" if library == "opacus" else library
    code = CALIBRATE.format(module=module, rate=rate, steps=steps)
    noise, seconds = map(float, benchmark.pedantic(python, ("-c", code), rounds=2).split())
    benchmark.extra_info.update(noise_multiplier=noise, seconds_after_import=seconds)
    assert 1 < noise < 2


@both
@pytest.mark.parametrize("batch", [64, 4096])
def test_private_loader(benchmark, library, batch):
    benchmark.group = f"an epoch of 50,000 images in Poisson batches of {batch}"
    kind = importlib.import_module("opacus.data_loader" if library == "opacus" else library).DPDataLoader
    loader = kind.from_data_loader(DataLoader(TensorDataset(*images(50_000)), batch))
    assert benchmark.pedantic(lambda: sum(len(y) for _, y in loader), rounds=3) == pytest.approx(50_000, rel=0.03)


def test_load_npz(benchmark, tmp_path):
    benchmark.group = "load a compressed .npz of CIFAR-10's size"
    (x, y), path = images(60_000), tmp_path / "data.npz"
    np.savez_compressed(path, x_train=x[:50_000], y_train=y[:50_000], x_test=x[50_000:], y_test=y[50_000:])
    assert len(benchmark.pedantic(load_data, (path,), rounds=3).train) == 50_000


@pytest.mark.parametrize("pairs", [500, 25_000])
def test_audit(benchmark, pairs):
    benchmark.group = f"membership audit of a linear model on {2 * pairs} records"
    members, others = ((torch.randn(pairs, 20), torch.arange(pairs) % 10) for _ in range(2))
    options = {"reference_models": [nn.Linear(20, 10) for _ in range(2)]}
    benchmark.pedantic(audit_membership, (nn.Linear(20, 10), members, others), options, rounds=3)
