import pytest
import torch

from dpadv_kernels import outer_weighted_sum
from tests.kernels.cases import CASES, Case, assert_near, every_case, exact_gradients, on_torch, square


def check_sum(a, g, window, channels_last):
    factors = torch.rand(2 * len(a), device=a.device)[::2]
    factors[1::3] = 0
    grads = exact_gradients(a, g, window)
    out = torch.randn(grads.shape[1:], device=a.device)
    if channels_last:
        out = out.movedim(1, -1).contiguous().movedim(-1, 1)
    exact = out.cpu() + torch.tensordot(factors.cpu().double(), grads, 1)
    a[1::6], g[4::6] = torch.inf, torch.nan
    before, reference = [x.clone() for x in (a, g, factors)], out.cpu().clone()

    outer_weighted_sum(a, g, factors, out, window)
    on_torch(outer_weighted_sum, a, g, factors, reference, window)

    assert_near(out, exact)
    assert_near(out, reference)
    torch.testing.assert_close([a, g, factors], before, rtol=0, atol=0, equal_nan=True)


def test_many_rows_in_groups(device):
    check_sum(*Case((5, 2, 4, 13, 12), 6, square(3, 1, groups=2)).make(device), channels_last=False)


@every_case
def test_sum_skips_rows_with_factor_zero_and_changes_no_input(case, device):
    check_sum(*case.make(device), channels_last=True)


@pytest.mark.parametrize("case", [CASES["conv2d-uneven"], CASES["conv3d"], Case((300, 2, 3), 2)])
def test_sum_through_partial_sums(case, device):
    check_sum(*case.make(device), channels_last=False)


@pytest.mark.parametrize(("factors", "out"), [((3,), (5, 4)), ((2,), (4, 5))])
def test_wrong_shapes_are_refused(factors, out):
    with pytest.raises(ValueError, match="this pair needs"):
        outer_weighted_sum(torch.ones(2, 3, 4), torch.ones(2, 3, 5), torch.ones(factors), torch.zeros(out))
