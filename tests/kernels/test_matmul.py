import pytest
import torch
import torch.nn.functional as F

from dpadv_kernels import matmul
from tests.kernels.cases import assert_near


@pytest.fixture(params=[False, True], ids=["matmul", "convolution"], autouse=True)
def library(request, monkeypatch):
    monkeypatch.setattr(matmul, "_mkl_runs_at_half_speed", lambda: request.param)
    assert matmul.suits_convolution(torch.empty(301, 257), torch.empty(230, 257)) == request.param


@pytest.mark.parametrize(
    "weight", [lambda w: w[:, :257].clone(), lambda w: w[:, :257], lambda w: w[:, :257].T.contiguous().T]
)
def test_linear_and_its_input_gradient_keep_rows_apart(weight):
    x, weight, bias = torch.randn(257, 301).T, weight(torch.randn(230, 300)), torch.randn(230)
    x[0], g = torch.nan, torch.randn(301, 230)
    g[0] = torch.inf
    out = matmul.linear(x.requires_grad_(), weight, bias)
    assert out.is_contiguous()
    assert_near(out[1:], F.linear(x.double(), weight.double(), bias.double())[1:])
    assert_near(torch.autograd.grad(out, x, g)[0][1:], g[1:].double() @ weight.double())


@pytest.mark.parametrize("widths", [(230, 257), (257, 230)])
def test_add_product(widths):
    out, (g, a) = torch.randn(widths), (torch.randn(301, width) for width in widths)
    exact = out + g.double().T @ a.double()
    matmul.add_product(out, g, a)
    assert_near(out, exact)
