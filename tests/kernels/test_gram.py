import torch

from dpadv_kernels import gram_sq_norms, rounding_allowance
from dpadv_kernels.pairs import make_pair, matrix_chunks
from tests.kernels.cases import CASES, assert_near, every_case, exact_sq_norms, on_torch, slack
from tests.kernels.harness import interpreter


def own_error_bound(a, g, window):
    """Return the bound on the errors of the fp32 Gram matrices themselves."""
    pair = make_pair(a.cpu(), g.cpu(), window)
    bound = torch.zeros(pair.batch, dtype=torch.float64)
    if pair.rows > 1 and not pair.is_empty:
        for examples, a_rows, g_rows in matrix_chunks(pair, torch.float64):
            for x, other, ulps in ((a_rows, g_rows, 192), (g_rows, a_rows, 128)):
                norms = x.norm(dim=2, keepdim=True)
                terms = (ulps + x.shape[2] / 32) * 2.0**-24 * norms * norms.mT * (other @ other.mT).abs()
                bound[examples] += terms.view(-1, pair.groups * pair.rows**2).sum(1)
    return bound


@every_case
def test_gram_norms_are_exact_norms_plus_the_allowance(case, device):
    pair = case.make(device)
    sq_norms, exact, own = gram_sq_norms(*pair), exact_sq_norms(*pair), own_error_bound(*pair)
    assert (sq_norms.cpu() >= exact).all()
    assert_near(sq_norms, (exact + on_torch(rounding_allowance, *pair) + own) * slack(pair[1]))
    assert_near(sq_norms, on_torch(gram_sq_norms, *pair))


def test_one_kernel_reads_the_pair():
    with interpreter() as launched:
        gram_sq_norms(*CASES["sequence"].make())
    assert launched == ["_gram_kernel", "_total_kernel"]


def test_float64_stays_float64(device):
    a, g, window = CASES["conv2d"].make(device)
    a, g = a.double(), g.double()
    torch.testing.assert_close(gram_sq_norms(a, g, window).cpu(), exact_sq_norms(a, g, window), rtol=1e-11, atol=0)
