"""Large fp32 matrix products on a CPU, by the faster of PyTorch's two libraries."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_ROWS, _LEAST_WIDTH, _LEAST_WORK = 128, 64, 2**24  # Below these, oneDNN's set-up takes what it gains.


@functools.cache
def _mkl_runs_at_half_speed() -> bool:
    """On an AMD processor with AVX-512, oneDNN (behind `conv2d`) measured twice as fast as MKL (behind `matmul`)."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_convolution(x: Tensor, weight: Tensor) -> bool:
    return (
        x.device.type == "cpu"
        and x.dtype == weight.dtype == torch.float32
        and len(x) >= _LEAST_ROWS
        and min(weight.shape) >= _LEAST_WIDTH
        and len(x) * weight.numel() >= _LEAST_WORK
        and _mkl_runs_at_half_speed()
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)` for x [N, D], with autograd. No row of the result depends on another.

    Example:
        >>> linear(torch.ones(1, 3), torch.ones(2, 3))
        tensor([[3., 3.]])
    """
    if not suits_convolution(x, weight):
        return F.linear(x, weight, bias)
    image = x.contiguous().view(1, len(x), 1, -1).permute(0, 3, 1, 2)  # N pixels with D channels
    convolve, filters = (F.conv2d, weight) if weight.is_contiguous() else (F.conv_transpose2d, weight.mT.contiguous())
    out = convolve(image, filters.view(len(filters), 1, 1, -1).permute(0, 3, 1, 2), bias)
    return out.permute(0, 2, 3, 1).reshape(len(x), -1)


def add_product(out: Tensor, g: Tensor, a: Tensor) -> None:
    """out += gᵀa, for g [N, P] and a [N, D]."""
    if suits_convolution(a, out):
        # The first operand has to be copied, so it is the narrower one.
        out += linear(g.mT, a.mT) if g.shape[1] <= a.shape[1] else linear(a.mT, g.mT).mT
    else:
        out.addmm_(g.mT, a)
