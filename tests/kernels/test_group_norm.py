import pytest
import torch
import torch.nn.functional as F

from dpadv_kernels import group_norm_backward, group_norm_forward
from tests.kernels.cases import assert_near
from tests.kernels.harness import compiler

SHAPES = {
    "channel-a-group": ((2, 16, 5, 3), 16),
    "two-programs": ((3, 64, 4, 4), 16),
    "odd-groups": ((2, 45, 7, 9), 15),
    "one-wide-group": ((2, 70, 3, 11), 1),
    "wide-groups": ((1, 60, 1, 1), 3),
    "shared-image": ((2, 6, 37, 31), 2),
    "one-channel": ((1, 1, 50, 50), 1),
    "three-axes": ((2, 4, 3, 2, 5), 2),
    "too-wide": ((1, 1100, 2, 1), 1),
}


def both_passes(x, groups, weight, bias, grad):
    out, statistics = group_norm_forward(x, groups, weight, bias, 1e-3)
    return out, *group_norm_backward(grad, x, statistics, groups, weight)


def exact(x, groups, weight, bias, grad):
    x, weight, bias, grad = (tensor.cpu().double().contiguous().requires_grad_() for tensor in (x, weight, bias, grad))
    out = F.group_norm(x, groups, weight, bias, 1e-3)
    each = [torch.stack(torch.autograd.grad(out[n], (weight, bias), grad[n], retain_graph=True)) for n in range(len(x))]
    return out.detach(), torch.autograd.grad(out, x, grad)[0], torch.stack(each)


def make(shape, groups, device, dtype=torch.float32):
    x, grad = (torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1).to(device, dtype) for _ in range(2))
    return x, groups, *torch.randn(2, shape[1]).to(device), grad


@pytest.mark.parametrize(("shape", "groups"), SHAPES.values(), ids=SHAPES)
def test_both_passes_equal_torch_in_float64(shape, groups, device):
    arguments = make(shape, groups, device)
    results = both_passes(*arguments)
    for actual, expected in zip(results, exact(*arguments), strict=True):
        assert_near(actual, expected)
    assert all(images.movedim(1, -1).is_contiguous() for images in results[:2])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_images_are_rounded_once_and_their_sums_never(dtype, device):
    arguments = make((2, 24, 9, 5), 4, device, dtype)
    (*images, each), (*exact_images, exact_each) = both_passes(*arguments), exact(*arguments)
    assert_near(each, exact_each)
    for actual, expected in zip(images, exact_images, strict=True):
        assert actual.dtype == dtype
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


def test_no_weights_and_another_layout(device):
    x, groups, weight, _, grad = make((2, 6, 5, 4), 3, device)
    expected = exact(x, groups, torch.ones_like(weight), torch.zeros_like(weight), grad)
    for actual, value in zip(both_passes(x.contiguous(), groups, None, None, grad.contiguous()), expected, strict=True):
        assert_near(actual, value)


def test_a_large_mean_does_not_drown_the_variance(device):
    x, groups, *_ = make((1, 8, 40, 40), 2, device)
    x += 1e4
    inverse = (x.cpu().double().reshape(2, -1).var(1, correction=0) + 1e-3).rsqrt()
    assert_near(group_norm_forward(x, groups, None, None, 1e-3)[1][0, 1], inverse.repeat_interleave(4))


def test_a_nan_stays_in_its_own_image(device):
    x, *rest = make((3, 12, 5, 5), 4, device)
    expected = exact(x, *rest)
    x[1], rest[-1][1] = torch.nan, torch.inf
    for actual, value in zip(both_passes(x, *rest), expected, strict=True):
        assert_near(actual[::2], value[::2])


def test_no_images(device):
    shapes = [list(result.shape) for result in both_passes(*make((0, 4, 3, 3), 2, device))]
    assert shapes == [[0, 4, 3, 3], [0, 4, 3, 3], [0, 2, 4]]


def test_shapes_that_do_not_fit_are_refused():
    x, _, weight, bias, grad = make((2, 6, 3, 3), 3, "cpu")
    for arguments in ((x, 4, weight, bias, grad), (x, 3, weight[:3], bias, grad), (x, 3, weight, bias, grad[:1])):
        with pytest.raises(ValueError, match="expected"):
            both_passes(*arguments)


@pytest.mark.parametrize("capability", [80, 90])
def test_compiles_without_spills_and_with_wide_loads(capability):
    with compiler(capability) as binaries:
        both_passes(*make((2, 64, 32, 32), 16, "cpu", torch.bfloat16))
        both_passes(*make((2, 256, 56, 56), 1, "cpu"))
    assert len(binaries) == 6
    for binary in binaries:
        assert binary.stack_bytes == 0 and "atom." not in binary.ptx, binary.name
        assert "ld.global.v4" in binary.ptx, binary.name
