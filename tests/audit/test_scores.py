import numpy as np
import pytest
from scipy import special, stats

from dpadv.audit import scores


def test_scores_follow_their_definitions():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(0, 2, (50, 7)), rng.integers(7, size=50)
    p = special.softmax(logits, axis=1)
    p_true = p[np.arange(50), labels]
    wrong = (p * np.log(1 - p)).sum(axis=1) - p_true * np.log(1 - p_true)
    np.testing.assert_allclose(scores.confidence_scores(logits), special.logit(p.max(axis=1)))
    np.testing.assert_allclose(scores.cross_entropy(logits, labels), -np.log(p_true))
    np.testing.assert_allclose(scores.modified_entropy_scores(logits, labels), (1 - p_true) * np.log(p_true) + wrong)


@pytest.mark.parametrize("score", [scores.true_label_log_odds, scores.modified_entropy_scores])
def test_saturated_softmaxes_stay_finite_and_ordered(score):
    logits = np.float32([[margin, 0, 0] for margin in (-900, -60, 0, 50, 60, 200)])
    values = score(logits, np.zeros(6, dtype=int))
    assert np.isfinite(values).all()
    assert (np.diff(values) > 0).all()


def test_lira_is_the_ratio_of_gaussians_with_pooled_variance():
    references = np.array([[4.0, 9], [6, 11], [0, 2], [4, 6]])
    trained_on = np.array([[True, True], [True, True], [False, False], [False, False]])
    target = np.array([5.0, 3])
    expected = stats.norm.logpdf(target, [5, 10], 2**0.5) - stats.norm.logpdf(target, [2, 4], 8**0.5)
    np.testing.assert_allclose(scores.lira_scores(target, references, trained_on), expected)


def test_lira_uses_each_records_variance_when_models_are_many():
    references = np.random.default_rng(0).normal(0, [1, 10], (40, 2))
    expected = (3 - references.mean(axis=0)) / references.std(axis=0, ddof=1)
    np.testing.assert_allclose(scores.lira_scores(np.full(2, 3.0), references, np.zeros((40, 2), bool)), expected)


def test_rmia_is_the_share_of_the_population_with_a_lower_ratio():
    rng = np.random.default_rng(0)
    target, references = rng.normal(size=30), rng.normal(size=(2, 30))
    first = rng.random(30) < 0.5
    ratio = special.expit(target) / (0.65 * special.expit(np.where(first, references[1], references[0])) + 0.35)
    found = scores.rmia_scores(target, references, np.stack([first, ~first]))
    np.testing.assert_allclose(found, (ratio[:, None] > ratio).mean(axis=1))


def test_reference_models_that_cannot_calibrate_are_refused():
    with pytest.raises(ValueError, match="every reference model"):
        scores.rmia_scores(np.zeros(2), np.zeros((1, 2)), np.array([[True, False]]))
    with pytest.raises(ValueError, match="Only some records"):
        scores.lira_scores(np.zeros(2), np.zeros((2, 2)), np.array([[True, False], [False, False]]))
