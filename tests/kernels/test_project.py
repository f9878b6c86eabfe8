import math

import pytest
import torch

from dpadv_kernels import project_step
from tests.kernels.cases import assert_near, lay_out, on_torch

both_norms = pytest.mark.parametrize("norm", ["linf", "l2"])
UNBOUNDED = {"lower": -math.inf, "upper": math.inf}


def exact_step(x_adv, grad, x, *, step_size, radius, norm, lower, upper):
    out = torch.empty(x.shape, dtype=torch.float64)
    for b in range(len(x)):
        start, slope, centre = (t[b].cpu().double() for t in (x_adv, grad, x))
        slope = slope.where(slope.isfinite(), 0)
        if norm == "linf":
            delta = (start + step_size * slope.sign() - centre).clamp(-radius, radius)
        else:
            delta = start + (step_size * slope / slope.norm() if slope.any() else 0) - centre
            delta = delta * radius / delta.norm() if delta.norm() > radius else delta
        out[b] = (centre + delta).clamp(*(torch.as_tensor(bound, dtype=torch.float64) for bound in (lower, upper)))
    return out


def check_step(*tensors, **settings):
    result = project_step(*tensors, **settings)
    assert_near(result, exact_step(*tensors, **settings), 1e-6)
    assert_near(result, on_torch(project_step, *tensors, **settings), 1e-6)
    return result


@both_norms
@pytest.mark.parametrize("shape", [(0, 3), (4,), (5, 37), (2, 3, 5, 7), (3, 9001)])
def test_step_ball_and_box(shape, norm, device):
    x, grad = torch.rand(shape, device=device), torch.randn(shape, device=device)
    x_adv = x + 0.1 * torch.randn_like(x)
    x_adv[:1] = x[:1]
    check_step(x_adv, grad, x, step_size=0.07, radius=0.1, norm=norm, lower=0, upper=1)


@both_norms
@pytest.mark.parametrize("upper", [math.inf, torch.rand(5, generator=torch.Generator().manual_seed(0)) + 0.5])
def test_bounds_per_channel_and_mixed_layouts(upper, norm, device):
    x = torch.rand(2, 3, 4, 5, device=device)
    x_adv, grad = x.contiguous(memory_format=torch.channels_last), lay_out(torch.randn_like(x).bfloat16(), "gaps")
    lower = torch.tensor([0.0, 0.2, 0.4]).view(3, 1, 1)
    result = check_step(x_adv, grad, x, step_size=0.3, radius=0.2, norm=norm, lower=lower, upper=upper)
    assert result.is_contiguous(memory_format=torch.channels_last)


@both_norms
@pytest.mark.parametrize("width", [9, 4100])
def test_zero_tiny_huge_and_broken_gradients(width, norm, device):
    x = torch.rand(6, width, device=device)
    grad = torch.randn_like(x) * torch.tensor([0, 1e-30, 1e30, torch.nan, 1, 1], device=device)[:, None]
    grad[4, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    grad[5, :-2] = 0
    check_step(x, grad, x, step_size=0.5, radius=1.0, norm=norm, **UNBOUNDED)


@both_norms
def test_radius_zero_returns_the_input(norm, device):
    x = torch.rand(2, 5, device=device)
    grad = torch.tensor([[0.0], [1.0]], device=device).expand(2, 5)
    assert torch.equal(project_step(x, grad, x, step_size=0.1, radius=0, norm=norm, **UNBOUNDED), x)


@both_norms
def test_no_row_depends_on_another(norm, device):
    x_adv, grad, x = torch.rand(3, 3, 11, device=device)
    settings = {"step_size": 0.1, "radius": 0.2, "norm": norm, **UNBOUNDED}
    before = project_step(x_adv, grad, x, **settings)
    x_adv[1], grad[1], x[1] = torch.nan, 1e30, torch.inf
    assert torch.equal(project_step(x_adv, grad, x, **settings)[::2], before[::2])


def test_bad_arguments_are_refused():
    x = torch.ones(2, 3)
    with pytest.raises(ValueError, match="Unknown norm"):
        project_step(x, x, x, step_size=1, radius=1, norm="l1", **UNBOUNDED)
    with pytest.raises(ValueError, match="one shape"):
        project_step(x, x[:1], x, step_size=1, radius=1, norm="l2", **UNBOUNDED)
    with pytest.raises(ValueError, match="one radius"):
        project_step(x, x, x, step_size=1, radius=torch.ones(3), norm="l2", **UNBOUNDED)


@pytest.mark.parametrize(("norm", "shape"), [("linf", ()), ("linf", (3, 1, 1)), ("l2", ()), ("l2", (1, 1, 1))])
def test_radius_and_step_size_may_be_tensors(norm, shape, device):
    x = lay_out(torch.rand(2, 3, 4, 5, device=device), "channels_last")
    step_size, radius = 0.1 + 0.2 * torch.rand((2, *shape))
    settings = {"step_size": step_size, "radius": radius, "norm": norm, "lower": 0, "upper": 1}
    check_step(x + 0.1 * torch.randn_like(x), torch.randn_like(x), x, **settings)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("norm", "radius"), [("linf", 0.03), ("linf", 8 / 255), ("l2", 0.3)])
def test_a_16_bit_result_stays_inside_the_ball_and_the_box(norm, radius, dtype, device):
    x = (0.11 + 0.78 * torch.rand(16, 300, device=device)).to(dtype)
    grad = torch.randn_like(x)
    settings = {"step_size": 2 * radius, "radius": radius, "norm": norm, "lower": 0.1003, "upper": 0.8999}
    result = project_step(x, grad, x, **settings)
    assert result.dtype == dtype
    assert ((result.double() - x).norm(math.inf if norm == "linf" else 2, dim=1) <= radius).all()
    assert result.double().min() >= 0.1003 and result.double().max() <= 0.8999
    assert (result.cpu() - exact_step(x, grad, x, **settings)).abs().max() <= torch.finfo(dtype).eps / 2
