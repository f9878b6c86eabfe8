import pytest

from dpadv_kernels import direct_sq_norms, gram_sq_norms, rounding_allowance
from tests.kernels.cases import CONVOLUTIONS, Case, assert_near, every_case, exact_sq_norms, on_torch, square


def exact_allowance(a, g, window):
    a, g = a.cpu().double().contiguous(), g.cpu().double().contiguous()
    if window is None:
        return 2.0**-20 * (a.norm(dim=2) * g.norm(dim=2)).sum(1).square()
    ones = a.new_ones((window.groups, a.shape[2] // window.groups, *window.kernel_size))
    geometry = (window.stride, window.padding, window.dilation, window.groups)
    a_norms = CONVOLUTIONS[a.ndim - 3](a.flatten(0, 1).square(), ones, None, *geometry).sqrt().unflatten(0, a.shape[:2])
    g_norms = g.unflatten(2, (window.groups, -1)).square().sum(3).sqrt()
    return 2.0**-20 * (a_norms * g_norms).flatten(3).sum((1, 3)).square().sum(1)


@every_case
def test_allowance_is_kappa_times_the_squared_mass(case, device):
    pair = case.make(device)
    allowance = rounding_allowance(*pair)
    assert_near(allowance, exact_allowance(*pair))
    assert_near(allowance, on_torch(rounding_allowance, *pair))


def test_more_groups_and_rows_than_one_block_holds(device):
    pair = Case((1, 1, 66, 5, 5), 66, square(1, groups=66)).make(device)
    assert_near(rounding_allowance(*pair), exact_allowance(*pair))


@pytest.mark.parametrize(
    ("sq_norms", "case"),
    [
        (gram_sq_norms, Case((1, 128, 256), 256)),
        (direct_sq_norms, Case((1, 1, 16, 32, 32), 16, square(3, 1))),
        (direct_sq_norms, Case((1, 1, 8, 14, 14), 8, square(3, 1, groups=8))),
    ],
)
def test_ordinary_norms_grow_by_well_under_a_thousandth(sq_norms, case, device):
    a, g, window = case.make(device)
    a = a.relu()  # Rows that all point one way are the dear case for a Gram matrix.
    growth = (sq_norms(a, g, window).cpu() / exact_sq_norms(a, g, window)).sqrt() - 1
    assert 0 < growth.item() < 7e-4
