import numpy as np
import pytest
from sklearn import metrics

from dpadv.audit.thresholds import grade, held_out_attack, pair_up, paper_attack


def test_without_leakage_the_interval_covers_one_half_95_times_in_100():
    rng = np.random.default_rng(0)
    results = [held_out_attack(rng.normal(size=(400, 2))).accuracy for _ in range(1000)]
    assert 0.935 <= np.mean([result.low <= 0.5 <= result.high for result in results]) <= 0.97
    assert np.mean([result.value for result in results]) == pytest.approx(0.5, abs=0.002)


def test_figures_equal_scikit_learns():
    guessed = np.random.default_rng(0).random((300, 2)) < [0.8, 0.3]
    truth, graded = np.tile([1, 0], 300), grade(guessed)
    for name in ("accuracy", "precision", "recall", "f1"):
        assert getattr(graded, name).value == pytest.approx(getattr(metrics, f"{name}_score")(truth, guessed.ravel()))


@pytest.mark.parametrize(
    ("name", "truth"), [("accuracy", 0.75), ("precision", 8 / 11), ("recall", 0.8), ("f1", 16 / 21)]
)
def test_every_interval_covers_its_true_value(name, truth):
    rng = np.random.default_rng(1)
    results = [getattr(grade(rng.random((200, 2)) < [0.8, 0.3]), name) for _ in range(600)]
    assert np.mean([result.low <= truth <= result.high for result in results]) >= 0.93


def test_equal_scores_name_nobody_and_have_no_precision():
    result = held_out_attack(np.ones((50, 2)))
    assert (result.accuracy.value, result.precision) == (0.5, None)


def test_a_threshold_per_class_finds_what_one_threshold_misses():
    classes = np.repeat(np.arange(4), 50)
    scores = 10.0 * classes[:, None] + [1, 0]
    assert held_out_attack(scores, classes).accuracy.value == 1
    assert held_out_attack(scores).accuracy.value < 0.65


def test_the_papers_protocol_beats_chance_on_noise_by_what_its_baseline_says():
    rng = np.random.default_rng(0)
    results = [paper_attack(rng.normal(size=(1000, 2))) for _ in range(40)]
    assert min(result.guesses.accuracy.value for result in results) > 0.5
    baseline = results[0].without_leakage.value
    assert baseline == pytest.approx(0.513, abs=0.002)
    assert np.median([result.guesses.accuracy.value for result in results]) == pytest.approx(baseline, abs=0.003)


def test_pairs_match_by_class_and_use_no_record_twice():
    members, non_members = np.repeat([0, 1, 3], [50, 5, 9]), np.repeat([2, 1, 0], [7, 40, 20])
    pairs = pair_up(members, non_members)
    assert members[pairs[:, 0]].tolist() == non_members[pairs[:, 1]].tolist() == [0] * 20 + [1] * 5
    assert len(set(pairs[:, 0])) == len(set(pairs[:, 1])) == 25
    assert len(pair_up(members, non_members, limit=10)) == 10
