"""With `tf32=True` every kernel sees the same rounded operands, and its products lose nothing more."""

import pytest
import torch

import dpadv_kernels as kernels
from dpadv_kernels.precision import round_to_tf32
from tests.kernels.cases import CASES, assert_near, exact_gradients, on_torch
from tests.kernels.harness import backend_override, interpreter


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu":
        with backend_override("triton"):
            yield "cuda"
    else:
        with interpreter():
            yield "cpu"


def test_rounding_is_to_the_nearest_and_keeps_what_is_not_finite(device):
    gpu_nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    x = torch.tensor([1 + 2**-12, 1 + 2**-11, -1 - 2**-11, 2 - 2**-23, 0, torch.inf, 0])
    x[-1] = gpu_nan
    expected = torch.tensor([1, 1 + 2**-10, -1 - 2**-10, 2, 0, torch.inf, torch.nan])
    a = x.to(device).view(-1, 1, 1)
    for rounded in (round_to_tf32(x), kernels.outer_products(a, torch.ones_like(a), tf32=True)):
        torch.testing.assert_close(rounded.cpu().flatten(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["one-row", "few-rows", "sequence", "sequence-mixed", "conv2d", "few-rows-bf16"])
def test_every_op_works_on_the_rounded_pair(name, device):
    a, g, window = CASES[name].make(device)
    rounded = round_to_tf32(a), round_to_tf32(g), window
    exact = exact_gradients(*rounded)
    assert_near(kernels.outer_products(a, g, window, tf32=True), exact)
    for op in (kernels.gram_sq_norms, kernels.direct_sq_norms, kernels.rounding_allowance):
        assert_near(op(a, g, window, tf32=True), on_torch(op, *rounded))
    factors = torch.rand(len(a), device=device)
    for dtype in (torch.float32, torch.float64):  # A float64 sum takes the PyTorch route, though its norms did not.
        out = torch.zeros(exact.shape[1:], dtype=dtype, device=device)
        kernels.outer_weighted_sum(a, g, factors, out, window, tf32=True)
        assert_near(out.float(), torch.tensordot(factors.cpu().double(), exact, 1))
