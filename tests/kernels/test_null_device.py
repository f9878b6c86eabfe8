"""What the launchers ask of CUDA, counted on the null device."""

import os
import subprocess
import sys

import pytest
import torch

import dpadv_kernels as kernels
from dpadv_kernels import contact
from tests.null_gpu import counts

pytestmark = pytest.mark.null_gpu


@pytest.fixture
def checked():
    kernels.check_kernels("cuda")


def capture(run):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph


def test_the_first_op_outside_a_capture_checks_the_kernels(checked, monkeypatch):
    monkeypatch.setattr(contact, "_wrong", {})
    x, before = torch.ones(4, device="cuda"), torch.cuda.get_rng_state()
    capture(lambda: kernels.clip_factors(x, 1.0))
    assert not contact._wrong
    with counts() as first:
        kernels.clip_factors(x, 1.0)
    with counts() as second:
        kernels.clip_factors(x, 1.0)
    assert list(contact._wrong.values()) == [[]]
    assert first.launches < 8 * len(contact._cases)
    assert (second.launches, second.syncs) == (1, 0)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_case_may_use_autograd_while_autograd_waits_for_the_check(monkeypatch):
    monkeypatch.setattr(contact, "_wrong", {})
    monkeypatch.setattr(contact, "_cases", [])

    @contact.case("square")
    def _(inputs):
        x = inputs.normal(3).requires_grad_()
        return torch.autograd.grad(x.square().sum(), x)

    x = torch.ones((), device="cuda", requires_grad=True)
    x.register_hook(lambda _: kernels.check_kernels("cuda"))
    (2 * x).backward()
    assert list(contact._wrong.values()) == [[]]


def test_a_layer_is_tuned_once_in_few_launches_and_never_in_a_capture(checked, monkeypatch):
    from dpadv_kernels import tuning_triton

    monkeypatch.setattr(tuning_triton, "_chosen", {})
    a = torch.empty(1024, 128, 128, device="cuda", dtype=torch.bfloat16)
    kernels.gram_sq_norms(a[:2], a[:2])
    capture(lambda: kernels.gram_sq_norms(a, a))
    assert not tuning_triton._chosen
    with counts() as first:
        kernels.gram_sq_norms(a, a)
    with counts() as later:
        kernels.gram_sq_norms(a[:1000], a[:1000])
    assert len(tuning_triton._chosen) == 1
    assert (first.launches, later.launches, later.syncs) == (12, 2, 0)


def test_the_pinned_memory_of_a_captured_table_is_not_handed_out_again(checked, monkeypatch):
    from dpadv_kernels import table_triton

    pinned, addresses, device = table_triton._pinned, [], torch.device("cuda", 0)

    def spy(entries):
        tensor = pinned(entries)
        addresses.append(tensor.data_ptr())
        return tensor

    def tables():
        for size in (1, 2):
            table_triton.make_table([1], [(size, len(addresses))], device)

    monkeypatch.setattr(table_triton, "_pinned", spy)
    first = capture(tables)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), pool=first.pool()):
        tables()
    torch.accelerator.empty_cache()
    tables()
    assert len(addresses) == 6
    assert all(addresses.count(address) == 1 for address in addresses[:4])


SCRIPT = """
import warnings, torch, dpadv_kernels as kernels
warnings.simplefilter("always")
kernels.check_kernels("cuda")
a, out = torch.ones(2, 3, 4, device="cuda"), torch.zeros(4, 4, device="cuda")
kernels.outer_weighted_sum(a, a, kernels.clip_factors(kernels.gram_sq_norms(a, a), 1.0), out)
kernels.add_noise([out], kernels.stream_state(bytes(32), "cuda"), 1.0, 1.0)
"""


@pytest.mark.parametrize("found", ["no C compiler", "a C compiler that fails"])
def test_without_a_working_c_compiler_the_ops_take_pytorch_and_say_so_once(found, tmp_path):
    env = {name: value for name, value in os.environ.items() if name not in ("CC", "DPADV_BACKEND")}
    env |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    if found != "no C compiler":
        (tmp_path / "gcc").write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / "gcc").chmod(0o700)
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=env, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(f"Triton found {found}") == 1
