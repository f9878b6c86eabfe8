import pytest
import torch

from dpadv_kernels import direct, direct_sq_norms, outer_products, pairs, rounding_allowance
from tests.kernels.cases import (
    CASES,
    Case,
    assert_near,
    every_case,
    exact_gradients,
    exact_sq_norms,
    on_torch,
    slack,
    square,
)


def check_products_and_norms(pair):
    products, sq_norms = outer_products(*pair), direct_sq_norms(*pair)
    assert_near(products, exact_gradients(*pair))
    assert_near(products, on_torch(outer_products, *pair))
    assert_near(sq_norms, (exact_sq_norms(*pair) + on_torch(rounding_allowance, *pair)) * slack(pair[1]))
    assert_near(sq_norms, on_torch(direct_sq_norms, *pair))


@every_case
def test_products_and_their_norms(case, device):
    check_products_and_norms(case.make(device))


def test_rows_shared_between_programs(device):
    check_products_and_norms(Case((1, 2, 2, 33, 32), 4, square(3, 1, groups=2)).make(device))


@pytest.mark.parametrize("name", ["sequence", "sequence-bf16", "conv1d", "conv2d", "conv2d-uneven"])
def test_chunks_of_one_example(name, monkeypatch):
    monkeypatch.setattr(pairs, "_CPU_CHUNK_BYTES", 1)
    check_products_and_norms(CASES[name].make())


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("conv")])
@pytest.mark.parametrize("grouped", [False, True])
def test_both_cpu_routes_keep_a_nan_to_its_own_example(name, grouped, monkeypatch):
    monkeypatch.setattr(direct, "_can_group", lambda *_: grouped)
    monkeypatch.setattr(direct, "chunk_size", lambda *_: 2)
    a, g, window = CASES[name].make()
    check_products_and_norms((a, g, window))
    a[0], g[0] = torch.nan, torch.inf
    assert_near(outer_products(a, g, window)[1:], exact_gradients(a, g, window)[1:])


def test_float64_stays_float64(device):
    a, g, window = CASES["conv1d"].make(device)
    a, g = a.double(), g.double()
    torch.testing.assert_close(outer_products(a, g, window).cpu(), exact_gradients(a, g, window), rtol=0, atol=1e-12)
    torch.testing.assert_close(direct_sq_norms(a, g, window).cpu(), exact_sq_norms(a, g, window), rtol=1e-11, atol=0)


def test_a_gradient_broadcast_from_a_scalar(device):
    a = torch.randn(2, 20, 5, device=device)
    check_products_and_norms((a, torch.ones((), device=device).expand(2, 20, 3), None))


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    storage = torch.zeros(2**31 + 4096, dtype=torch.bfloat16, device="cuda")
    a = storage.as_strided((3, 32, 16), (2**30, 16, 1)).normal_()
    assert_near(outer_products(a, a), exact_gradients(a.contiguous(), a.contiguous(), None))
