import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from dpadv.audit.roc import auc, log_spaced_roc, true_positive_rate


def test_auc_equals_scikit_learns_with_ties():
    scores = np.random.default_rng(0).normal([1, 0], size=(200, 2)).round()
    assert auc(scores).value == pytest.approx(roc_auc_score(np.tile([1, 0], 200), scores.ravel()))


def test_perfect_separation_is_not_certainty():
    area = auc(np.tile([1.0, 0.0], (30, 1)))
    assert area.low < 0.95 < area.value == 1


@pytest.mark.parametrize("shift", [0, 2])
def test_intervals_cover_the_true_figures(shift):
    rng = np.random.default_rng(0)
    samples = [rng.normal([shift, 0], size=(800, 2)) for _ in range(300)]
    area, rate = stats.norm.cdf(shift / 2**0.5), stats.norm.sf(stats.norm.isf(0.01) - shift)
    assert 0.92 <= np.mean([found.low <= area <= found.high for found in map(auc, samples)]) <= 0.98
    rates = [true_positive_rate(scores, 0.01) for scores in samples]
    assert np.mean([found.low <= rate <= found.high for found in rates]) >= 0.93


@pytest.mark.parametrize(("rate", "needed"), [(0.01, 368), (0.001, 3688)])
def test_too_few_non_members_give_no_rate(rate, needed):
    scores = np.random.default_rng(0).normal([9, 0], size=(needed, 2))
    assert true_positive_rate(scores[1:], rate) is None
    assert true_positive_rate(scores, rate).value == 1


def test_ties_at_the_threshold_are_not_counted_as_found():
    assert true_positive_rate(np.zeros((1000, 2)), 0.01).value == 0
    assert log_spaced_roc(np.zeros((1000, 2)))[-2:] == [(0.933, 0.0), (1.0, 1.0)]
