import math

import pytest
import torch

from dpadv_kernels import (
    Jacobian,
    add_pulled_back,
    centred_filters,
    inverse_root_jacobian,
    outer_products,
    outer_weighted_sum,
    standardised_dense_sq_norms,
    standardised_sq_norms,
)
from dpadv_kernels.pairs import make_pair
from dpadv_kernels.precision import round_to_tf32
from tests.kernels.cases import BF16, CASES, Case, assert_near, every_case, exact_gradients, on_torch, square
from tests.kernels.harness import compiler


def any_jacobian(shape, device):
    """Not one that standardisation could have: the ops must not count on e's length or mean, or on the signs."""
    directions = torch.randn(shape[0], math.prod(shape[1:]))
    directions = (directions + 0.3) / directions.shape[1] ** 0.5
    return Jacobian(directions.to(device), torch.randn(shape[0]).to(device), torch.randn(shape[0]).to(device))


def standardising(weight):
    return inverse_root_jacobian(weight, 1.0, 0.0)


def exact_pull_back(grads, jacobian):
    e, scale, radial = (x.cpu().double() for x in (jacobian.directions, jacobian.scale, jacobian.radial))
    last = grads.cpu().double().movedim(2, -1)
    rows = last.flatten(2)
    pulled = scale[:, None] * (rows - rows.mean(2, keepdim=True)) + radial[:, None] * e * (rows * e).sum(2, True)
    return pulled.view(last.shape).movedim(-1, 2)


def on_cpu(jacobian):
    return Jacobian(jacobian.directions.cpu(), jacobian.scale.cpu(), jacobian.radial.cpu())


@every_case
def test_norms_lie_just_above_the_true_ones(case, device):
    a, g, window = case.make(device)
    jacobian = any_jacobian(make_pair(a, g, window).weight_shape, device)
    grads = exact_gradients(a, g, window)
    exact = exact_pull_back(grads, jacobian).flatten(1).square().sum(1)
    from_pair = standardised_sq_norms(a, g, jacobian, window)
    from_dense = standardised_dense_sq_norms(grads.float().to(device), jacobian)
    for sq_norms in (from_pair, from_dense):
        assert (sq_norms.cpu() >= exact).all()
        if exact.any():  # or else it is the floor against underflow
            assert_near(sq_norms, exact, 2e-3)
    assert_near(from_pair, on_torch(standardised_sq_norms, a, g, on_cpu(jacobian), window))
    assert_near(from_dense, on_torch(standardised_dense_sq_norms, grads.float(), on_cpu(jacobian)))


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 3, 4, 3, 2), (1, 2, 1100), (0, 2, 3)])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_pull_back(shape, layout, device):
    grads, out = torch.randn(shape).to(device), torch.randn(shape).to(device)
    if layout == "channels_last":
        grads, out = (x.movedim(2, -1).contiguous().movedim(-1, 2) for x in (grads, out))
    jacobian = any_jacobian(shape[1:], device)
    expected = out.cpu() + exact_pull_back(grads, jacobian)
    add_pulled_back(grads, jacobian, out)
    assert_near(out, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_centred_filters(dtype, device):
    weight = torch.randn(4, 130, 3, 3)
    weight[1], weight[2] = 0.5, weight[2] + 1e3
    rows = weight.to(dtype).double().movedim(1, -1).flatten(1)
    centred = rows - rows.mean(1, keepdim=True)
    directions, sq_lengths = centred_filters(weight.to(device, dtype))
    assert_near(sq_lengths, centred.square().sum(1))
    assert_near(directions, torch.nn.functional.normalize(centred))


def test_the_inverse_root_jacobian_is_autograds(device):
    weight, grads = torch.randn(3, 4, 5), torch.randn(1, 3, 4, 5)
    weight[0] = 0.5
    exact = weight.double().requires_grad_()
    centred = exact - exact.mean((1, 2), keepdim=True)
    (expected,) = torch.autograd.grad(3 * centred / (centred.square().sum((1, 2), True) + 7).sqrt(), exact, grads[0])
    assert_near(exact_pull_back(grads, inverse_root_jacobian(weight.to(device), 3, 7))[0].float(), expected)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cancels", ["along ones", "along the filter", "between rows"])
@pytest.mark.parametrize(("rows", "width"), [(2, 2304), (18, 300), (300, 27)])
def test_the_norm_covers_what_the_sum_adds(rows, width, cancels, dtype, tf32, device):
    jacobian = standardising((torch.randn(1, width) + 50).to(device))
    base = {"along ones": 1, "along the filter": jacobian.directions.cpu(), "between rows": torch.randn(width)}[cancels]
    residues = torch.tensor([0, 1e-7, 1e-5, 1e-3, 1e-2]).view(-1, 1, 1)
    a = base * (1 + residues * torch.randn(len(residues), rows, width)) * torch.rand(len(residues), 1, 1)
    g = torch.full((len(a), rows, 1), 0.7)
    if cancels == "between rows":
        g[:, rows // 2 :] *= -1
    a, g = a.to(device, dtype), g.to(device, dtype)
    grads = outer_products(a, g, tf32=tf32)
    from_pair, from_dense = (
        standardised_sq_norms(a, g, jacobian, tf32=tf32),
        standardised_dense_sq_norms(grads, jacobian),
    )
    for b in range(len(a)):
        totals, added = torch.zeros(2, 2, 1, width, device=device)
        outer_weighted_sum(a[b : b + 1], g[b : b + 1], torch.full((1,), 0.3, device=device), totals[0], tf32=tf32)
        totals[1] = 0.3 * grads[b]
        add_pulled_back(totals, jacobian, added)
        assert (added.double().square().sum((1, 2)) <= 0.3**2 * torch.stack([from_pair[b], from_dense[b]])).all()


def test_tf32_norms_are_those_of_the_rounded_operands(device):
    a, g, window = CASES["conv2d-wide"].make(device)
    jacobian = any_jacobian(make_pair(a, g, window).weight_shape, device)
    seen = outer_products(a, g, window, tf32=True)
    rounded = (round_to_tf32(a), round_to_tf32(g)) if not torch.equal(seen, outer_products(a, g, window)) else (a, g)
    assert_near(
        standardised_sq_norms(a, g, jacobian, window, tf32=True), standardised_sq_norms(*rounded, jacobian, window)
    )


def test_squares_that_underflow_cannot_hide_a_gradient(device):
    jacobian = standardising(1e-15 * torch.randn(2, 40).to(device))
    a, g = 1e-12 * torch.randn(1, 3, 40).to(device), 1e-12 * torch.randn(1, 3, 2).to(device)
    exact = exact_pull_back(exact_gradients(a, g, None), jacobian).square().sum()
    assert standardised_sq_norms(a, g, jacobian).item() >= exact > 0
    assert standardised_dense_sq_norms(outer_products(a, g), jacobian).item() >= exact


def test_a_jacobian_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="expected"):
        standardised_dense_sq_norms(torch.zeros(2, 3, 5), any_jacobian((3, 4), "cpu"))


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtypes", [BF16, (torch.float32,) * 2])
def test_a_wide_resnet_layer_compiles_without_spills(dtypes, capability):
    a, g, window = Case((8, 1, 256, 8, 8), 256, square(3, 1), dtypes=dtypes).make(fill=torch.zeros)
    weight = torch.zeros(1, 256, 3, 3, 256).movedim(-1, 2)
    with compiler(capability) as binaries:
        jacobian = standardising(weight[0])
        standardised_sq_norms(a, g, jacobian, window)
        standardised_dense_sq_norms(weight, jacobian)
        add_pulled_back(weight, jacobian, weight.clone(), finite=True)
    for binary in binaries:
        assert binary.stack_bytes == 0 and binary.shared_bytes <= 99 * 1024 and "atom." not in binary.ptx, binary.name
    (tiles,) = [binary for binary in binaries if binary.name == "_pair_moments_kernel"]
    assert {80: " HMMA.", 90: " HGMMA."}[capability] in tiles.sass()
