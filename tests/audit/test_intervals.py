import numpy as np
import pytest
from scipy import stats

from dpadv.audit.intervals import mean_difference, proportion


@pytest.mark.parametrize(("hits", "trials"), [(0, 10), (10, 10), (3, 17), (500, 1000)])
def test_proportion_is_wilsons_interval(hits, trials):
    estimate = proportion(hits, trials)
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(hits, trials).proportion_ci(method="wilson"))


def test_mean_difference_agrees_with_welch():
    rng = np.random.default_rng(0)
    first, second = rng.normal(1, 3, 2000), rng.normal(0, 1, 3000)
    gap = mean_difference(first, second)
    welch = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert (gap.low, gap.high) == pytest.approx(welch, abs=1e-4)
    assert mean_difference(first[:1], second) is None
