"""Pairs of awkward shapes and layouts, and the plain float64 formulas that the ops are held to."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from dpadv_kernels import Window
from tests.kernels.harness import backend_override

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def square(kernel, padding=0, stride=1, groups=1):
    return Window((kernel,) * 2, (stride,) * 2, (padding,) * 2, (1, 1), groups)


def lay_out(x, layout):
    """Return the same values in another memory layout; dimension 2 is the channels."""
    if layout == "channels_last":
        return x.movedim(2, -1).contiguous().movedim(-1, 2)
    if layout == "reversed":
        order = list(reversed(range(x.ndim)))
        return x.permute(order).contiguous().permute(order)
    if layout == "gaps":
        return torch.stack([torch.full_like(x, torch.nan), x], -1)[..., 1]
    return x


@dataclass(frozen=True)
class Case:
    a_shape: tuple
    outputs: int
    window: Window | None = None
    layout: str = "channels_last"
    dtypes: tuple = (torch.float32, torch.float32)

    def make(self, device="cpu", fill=torch.randn):
        positions = self.window.output_size(self.a_shape[3:]) if self.window else ()
        shapes = (self.a_shape, (*self.a_shape[:2], self.outputs, *positions))
        a, g = (fill(shape).to(device, dtype) for shape, dtype in zip(shapes, self.dtypes, strict=True))
        return lay_out(a, self.layout), lay_out(g, self.layout), self.window


BF16, FP16 = (torch.bfloat16,) * 2, (torch.float16,) * 2
CASES = {
    "one-row": Case((5, 1, 301), 7),
    "one-by-one": Case((1, 1, 1), 1),
    "few-rows": Case((13, 3, 70), 19, layout="gaps"),
    "sequence": Case((2, 67, 35), 69),
    "sequence-reversed": Case((3, 17, 5), 9, layout="reversed"),
    "sequence-bf16": Case((2, 70, 144), 32, dtypes=BF16),
    "few-rows-bf16": Case((4, 2, 33), 9, dtypes=BF16),
    "sequence-fp16": Case((3, 19, 21), 131, dtypes=FP16),
    "sequence-mixed": Case((2, 18, 9), 5, dtypes=(torch.float32, torch.bfloat16)),
    "many-examples": Case((19, 16, 3), 2),
    "conv1d": Case((3, 2, 4, 19), 6, Window((4,), (3,), (2,), (2,), 2), "contiguous"),
    "conv2d": Case((2, 1, 3, 9, 7), 5, square(5, 2)),
    "conv2d-wide": Case((2, 1, 9, 6, 5), 4, square(3, 1)),
    "conv2d-uneven": Case((2, 2, 18, 7, 8), 4, Window((3, 2), (2, 1), (0, 3), (1, 2), 2), "gaps"),
    "conv2d-one-position": Case((3, 1, 4, 3, 3), 6, square(3, groups=2)),
    "conv2d-depthwise": Case((2, 1, 3, 5, 5), 6, square(3, 1, 2, groups=3), "contiguous"),
    "conv2d-pointwise": Case((2, 3, 8, 4, 5), 3, square(1, stride=2), "reversed"),
    "conv2d-bf16": Case((2, 1, 16, 5, 5), 16, square(3, 1), dtypes=BF16),
    "conv3d": Case((2, 1, 2, 5, 4, 6), 3, Window((2, 3, 2), (1, 2, 2), (1, 1, 0), (2, 1, 1))),
    "no-examples": Case((0, 3, 4), 5),
    "no-images": Case((0, 1, 2, 4, 4), 3, square(3, 1)),
    "no-rows": Case((2, 0, 4), 5),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def exact_gradients(a, g, window):
    """Return [B, *weight shape] in float64, from autograd, one example at a time."""
    a, g = a.cpu().double().contiguous(), g.cpu().double().contiguous()
    if window is None:
        return g.mT @ a
    weight = a.new_zeros((g.shape[2], a.shape[2] // window.groups, *window.kernel_size), requires_grad=True)
    grads = a.new_zeros((len(a), *weight.shape))
    for b in range(len(a)):
        out = CONVOLUTIONS[a.ndim - 3](
            a[b], weight, None, window.stride, window.padding, window.dilation, window.groups
        )
        grads[b] = torch.autograd.grad(out, weight, g[b])[0]
    return grads


def exact_sq_norms(a, g, window):
    return exact_gradients(a, g, window).flatten(1).square().sum(1)


def slack(g):
    rows = g.shape[1] * g.shape[3:].numel()
    return 1 + min(rows + 2, 128) ** 2 * 2.0**-26


def on_torch(op, *args, **kwargs):
    """Call an op's PyTorch version, on the CPU."""
    with backend_override("torch"):
        return op(*(x.cpu() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)


def assert_near(actual, expected, tolerance=1e-5):
    """Compare an fp32 result to within a share of the largest expected entry."""
    assert actual.dtype == torch.float32
    peak = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=0, atol=tolerance * peak)
