import math

import numpy as np
import pytest
from scipy import special, stats

from dpadv.audit.bounds import bound_from_scores, epsilon_lower_bound
from dpadv.privacy.randomized_response import randomized_response


def test_the_published_example():
    assert epsilon_lower_bound(100, 100, 75, delta=0.0, confidence=0.95) == pytest.approx(0.7022, abs=1e-4)


def test_the_bound_is_where_the_p_value_with_delta_reaches_five_percent():
    canaries, guesses, correct, delta = 1000, 100, 75, 1e-4
    epsilon = epsilon_lower_bound(canaries, guesses, correct, delta)
    right = stats.binom(guesses, special.expit(epsilon))
    slack = max((right.cdf(correct - 1) - right.cdf(correct - i - 1)) / i for i in range(1, correct + 1))
    assert 0 < epsilon < 0.7022
    assert right.sf(correct - 1) + 2 * canaries * delta * slack == pytest.approx(0.05, abs=1e-6)


@pytest.mark.parametrize("counts", [(0, 0, 0), (100, 0, 0), (100, 100, 0), (100, 100, 50)])
def test_no_evidence_gives_zero(counts):
    assert epsilon_lower_bound(*counts, delta=1e-5) == 0


@pytest.mark.parametrize(
    "arguments", [(10, 11, 5), (10, 5, 6), (10, 5, -1), (10, 5, 0.8), (10, 5, 5, 1.0), (10, 5, 5, 0.0, 95)]
)
def test_impossible_counts_are_refused(arguments):
    with pytest.raises(ValueError, match="must"):
        epsilon_lower_bound(*arguments)


@pytest.mark.parametrize("epsilon", [0.5, math.log(3), 3.0])
def test_on_randomized_response_the_bound_comes_close_from_below(epsilon):
    coins = np.random.default_rng(0).random(100_000) < 0.5
    correct = int((randomized_response(coins, epsilon, key=bytes(32)) == coins).sum())
    assert 0.95 * epsilon < epsilon_lower_bound(len(coins), len(coins), correct) < epsilon


def test_choosing_the_number_of_guesses_keeps_the_error_rate():
    # Randomized response is the mechanism for which the bound is tight, so any slack taken would show.
    rng, overshoots = np.random.default_rng(0), []
    for trial in range(250):
        coins = rng.random(512) < 0.5
        published = randomized_response(coins, 1.0, key=trial.to_bytes(32, "big"))
        overshoots.append(bound_from_scores(published, coins).epsilon > 1.0)
    assert np.mean(overshoots) <= 0.05


def test_equal_scores_show_nothing_even_when_the_coins_are_sorted():
    assert bound_from_scores(np.zeros(1000), np.arange(1000) >= 500).epsilon == 0


def test_perfect_scores_reach_the_ceiling():
    coins = np.arange(1000) % 2 == 0
    bound = bound_from_scores(coins, coins)
    assert bound.epsilon == bound.ceiling > 5
