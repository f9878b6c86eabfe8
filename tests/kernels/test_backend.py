import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dpadv_kernels
from dpadv_kernels.backend import uses_triton
from tests.kernels.harness import backend_override, interpreter, needs_triton

SCRIPT = """
import sys, torch, dpadv_kernels as kernels
a = torch.ones(1, 16, 2, dtype=torch.bfloat16)
print(kernels.outer_products(a, a).sum().item(), "triton" in sys.modules)
"""


def run_fresh(**variables):
    root = str(Path(dpadv_kernels.__file__).parents[1])
    env = {**os.environ, "DPADV_BACKEND": "", "PYTHONPATH": root, **variables}
    return subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True).split()


def test_a_cpu_run_never_imports_triton():
    assert run_fresh() == ["64.0", "False"]


@needs_triton
def test_the_environment_alone_can_select_the_interpreter():
    if pytest.importorskip("triton").__version__.startswith("3.6"):
        pytest.skip("Triton 3.6's own interpreter cannot run a loop under numpy 2.4")
    assert run_fresh(DPADV_BACKEND="triton", TRITON_INTERPRET="1") == ["64.0", "True"]


def test_the_override_decides_except_for_float64():
    x = torch.ones(1)
    with backend_override("triton"):
        assert uses_triton(x)
        assert not uses_triton(x, x.double())
        assert not uses_triton(x, x.to("meta"))
    with backend_override(""):
        assert not uses_triton(x)
    with backend_override("cuda"), pytest.raises(ValueError, match="DPADV_BACKEND"):
        uses_triton(x)


def test_the_interpreter_launches_kernels_and_leaves_nothing_behind():
    x, before = torch.ones(1), dict(os.environ)
    with interpreter() as launched:
        dpadv_kernels.clip_factors(x, 1.0)
    dpadv_kernels.clip_factors(x, 1.0)
    assert launched == ["_factors_kernel"]
    assert dict(os.environ) == before


@pytest.mark.gpu
def test_cuda_tensors_take_the_kernels_and_nothing_is_read_back():
    a, out = torch.randn(4, 32, 16, device="cuda"), torch.zeros(16, 16, device="cuda")

    def step():
        products = dpadv_kernels.outer_products(a, a)
        factors = dpadv_kernels.clip_factors(
            dpadv_kernels.gram_sq_norms(a, a) + dpadv_kernels.dense_sq_norms([products])[0], 1.0
        )
        dpadv_kernels.outer_weighted_sum(a, a, factors, out)
        dpadv_kernels.dense_weighted_sum([products], factors, [out])
        dpadv_kernels.add_noise([out], dpadv_kernels.stream_state(bytes(32), "cuda"), 1.0, 1.0)

    with backend_override(""):
        assert uses_triton(a)
        step()
        first = out.clone()
        out.zero_()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, first)
