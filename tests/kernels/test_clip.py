"""The clipping factors, and the promise that they keep together with the norms and sums."""

import pytest
import torch

import dpadv_kernels as kernels
from dpadv_kernels import clip_factors
from tests.kernels.cases import DTYPES, exact_gradients, on_torch, square


@pytest.mark.parametrize("stability", [None, 0.01])
@pytest.mark.parametrize(
    ("shape", "limits"), [((), None), ((0,), None), ((601,), None), ((3, 7), (3, 1)), ((2, 3, 5), ())]
)
def test_factors_are_just_under_the_exact_quotient(shape, limits, stability, device):
    sq_norms = torch.randn(shape, device=device).mul(3).exp()
    max_norm = 0.7 if limits is None else torch.rand(limits, device=device) + 0.5
    factors = clip_factors(sq_norms, max_norm, stability)
    exact = max_norm / (sq_norms.double().sqrt() + (stability or 0))
    exact = exact if stability else exact.clamp(max=1)
    assert (factors <= exact).all()
    torch.testing.assert_close(factors.double(), exact, rtol=4.2e-6, atol=0)
    torch.testing.assert_close(factors.cpu(), on_torch(clip_factors, sq_norms, max_norm, stability), rtol=5e-7, atol=0)


@pytest.mark.parametrize("max_norm", [2, torch.inf])
def test_small_norms_are_untouched_and_broken_ones_dropped(max_norm, device):
    sq_norms = torch.tensor([0, 1, torch.inf, torch.nan, -1, -torch.inf], device=device)
    assert clip_factors(sq_norms, max_norm).tolist() == [1, 1, 0, 0, 0, 0]
    assert clip_factors(sq_norms, max_norm, 0.01)[2:].tolist() == [0, 0, 0, 0]


def hostile_rows(dtype, rows, width):
    """Return a and g, [B, rows, width], whose examples cancel, overflow, underflow or hold NaN."""
    huge, tiny = (6e4, 1e-7) if dtype == torch.float16 else (1e25, 1e-24)
    signs = torch.ones(rows, 1)
    signs[rows // 2 :] = -1
    examples = []
    for size in (1e-1, 1e-2, 1e-3, 1e-4, 1e-6):
        examples.append((torch.randn(width) + size * torch.randn(rows, width), 1e3 * signs * torch.randn(width)))
        # Equal entries make every rounding error fall the same way.
        examples.append(((0.7 + size * signs).expand(rows, width), (1.3e3 * signs).expand(rows, width)))
    a, g = torch.randn(2, rows, width).clamp(-1, 1)
    examples += [(a, g), (a * huge, g * tiny), (a * tiny, g * huge**0.7), (a * huge, g * huge), (a * 1e-12, g * 1e-12)]
    examples += [(a * torch.inf, g * 0), (a, g.where(g < g.max(), torch.nan))]
    return (torch.stack(x).to(dtype) for x in zip(*examples, strict=True))


def contributions(route, a, g, window, max_norm, tf32=False):
    """Return the norm of what each example adds to an empty sum."""
    products = kernels.outer_products(a, g, window, tf32=tf32) if route == "dense" else None
    if route == "dense":
        factors = clip_factors(kernels.dense_sq_norms([products])[0], max_norm)
    else:
        factors = clip_factors(getattr(kernels, f"{route}_sq_norms")(a, g, window, tf32=tf32), max_norm)
    sums = torch.zeros(exact_gradients(a, g, window).shape, device=a.device)
    for b, out in enumerate(sums):
        if route == "dense":
            kernels.dense_weighted_sum([products[b : b + 1]], factors[b : b + 1], [out])
        else:
            kernels.outer_weighted_sum(a[b : b + 1], g[b : b + 1], factors[b : b + 1], out, window, tf32=tf32)
    return sums.double().flatten(1).norm(dim=1)


@pytest.mark.parametrize(("dtype", "tf32"), [*((dtype, False) for dtype in DTYPES), (torch.float32, True)], ids=str)
@pytest.mark.parametrize(
    ("route", "rows", "width", "is_conv"),
    [("gram", 1, 40, 0), ("gram", 2, 130, 0), ("gram", 36, 8, 1), ("direct", 64, 24, 0), ("dense", 16, 4, 1)],
)
def test_no_example_adds_more_than_the_limit(route, rows, width, is_conv, dtype, tf32, device):
    a, g = (x.to(device) for x in hostile_rows(dtype, rows, width))
    if is_conv:
        a, g = (x.mT.reshape(len(x), 1, width, 4, -1) for x in (a, g))
    norms = contributions(route, a, g, square(1) if is_conv else None, 1e-6, tf32)
    assert (norms <= 1e-6).all()
    assert norms[10] > 0.999e-6  # The ordinary example is clipped, not dropped.
    assert norms[-2:].tolist() == [0, 0]


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("route", "rows"), [("gram", 256), ("direct", 256), ("direct", 4096)])
@pytest.mark.parametrize("is_conv", [False, True])
def test_long_sums_whose_roundings_all_fall_one_way(route, rows, is_conv, place):
    g = (torch.rand(64, 1, 1) + 0.5).repeat(1, rows, 16)
    g[:, rows // 2 :] *= torch.logspace(-4, 0, 64).view(-1, 1, 1) - 1
    a = (torch.rand(64, 1, 1) + 0.5).repeat(1, rows, 8)
    if is_conv:
        a, g = (x.view(64, 1, 16, rows // 16, -1).movedim(-1, 2) for x in (a, g))
    assert (contributions(route, a.to(place), g.to(place), square(1) if is_conv else None, 1e-3) <= 1e-3).all()


@pytest.mark.parametrize("route", ["gram", "direct", "dense"])
def test_squares_that_underflow_do_not_hide_a_gradient(route, device):
    a = torch.full((1, 2, 8), 1e-12, device=device)
    assert contributions(route, a, a, None, 1e-26) <= 1e-26


@pytest.mark.parametrize("route", ["gram", "direct", "dense"])
@pytest.mark.parametrize("is_conv", [False, True])
def test_autocast_and_tf32_settings_change_nothing(route, is_conv, device):
    a, g = torch.randn((2, 2, 1, 16, 4, 8) if is_conv else (2, 2, 32, 16), device=device)
    window = square(1) if is_conv else None
    expected = contributions(route, a, g, window, 1.0)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            assert torch.equal(contributions(route, a, g, window, 1.0), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
