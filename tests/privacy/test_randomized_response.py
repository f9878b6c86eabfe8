import math

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from dpadv.privacy.randomized_response import estimate_frequencies, randomized_response


def key(number):
    return number.to_bytes(32, "little")


@pytest.mark.parametrize(("epsilon", "categories"), [(math.log(3), 2), (0.0, 2), (0.5, 3), (2.0, 10)])
def test_the_truth_is_e_to_the_epsilon_times_as_likely_as_any_lie(epsilon, categories):
    count = 200_000
    published = randomized_response(np.ones(count, dtype=int), epsilon, categories, key(1))
    expected = np.ones(categories)
    expected[1] = math.exp(epsilon)
    np.testing.assert_allclose(np.bincount(published) / count, expected / expected.sum(), atol=4 * 0.5 / count**0.5)


def test_the_default_is_the_two_coin_scheme():
    assert randomized_response(np.ones(100_000, dtype=bool), key=key(2)).mean() == pytest.approx(0.75, abs=0.005)
    yes = 60
    assert estimate_frequencies([1] * yes + [0] * (100 - yes)).estimate[1] == pytest.approx((yes - 25) / 50)


def test_coins_are_secret_unless_a_key_is_given():
    def publish(**options):
        torch.manual_seed(0)
        np.random.seed(0)
        return randomized_response(torch.zeros(500, dtype=torch.long), **options)

    assert not torch.equal(publish(), publish())
    assert torch.equal(publish(key=key(3)), publish(key=key(3)))


@pytest.mark.parametrize(
    "answers",
    [
        torch.ones(3, 4, dtype=torch.bool),
        torch.ones(5, dtype=torch.bfloat16),
        torch.tensor(1),
        torch.zeros(0, dtype=torch.int32),
        np.ones((2, 3), dtype=np.uint8).T,
        np.ones(4),
    ],
)
def test_type_shape_and_dtype_are_kept(answers):
    published = randomized_response(answers)
    assert (type(published), published.shape, published.dtype) == (type(answers), answers.shape, answers.dtype)


@pytest.mark.parametrize("answers", [np.zeros(5000, dtype=np.uint8), torch.zeros(5000, dtype=torch.bool)])
def test_a_narrow_dtype_does_not_fold_categories_together(answers):
    assert randomized_response(answers, 0.1, 300, key(4)).max() == 299


def test_the_sign_of_zero_does_not_give_away_kept_answers():
    assert not np.signbit(randomized_response(np.full(100, -0.0))).any()


def test_a_huge_epsilon_keeps_the_answers():
    assert randomized_response([0, 1, 2], 1000.0, 3).tolist() == [0, 1, 2]


def test_estimates_are_unbiased_and_intervals_cover():
    shares = np.array([0.6, 0.3, 0.1])
    rng = np.random.default_rng(0)
    trials = [
        estimate_frequencies(randomized_response(rng.choice(3, 1000, p=shares), 1.0, 3, key(trial)), 1.0, 3)
        for trial in range(150)
    ]
    np.testing.assert_allclose(np.mean([trial.estimate for trial in trials], axis=0), shares, atol=0.01)
    assert 0.93 <= np.mean([(trial.low <= shares) & (shares <= trial.high) for trial in trials]) <= 0.985


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 2],), "none of the 2 categories"),
        (([0.5],), "none of the 2 categories"),
        (([math.nan],), "none of the 2 categories"),
        (([-1],), "none of the 2 categories"),
        ((["yes"],), "not a number"),
        (([0], -1.0), "epsilon"),
        (([0], math.nan), "epsilon"),
        (([0], math.inf), "epsilon"),
        (([0], 1.0, 1), "categories"),
    ],
)
@pytest.mark.parametrize("function", [randomized_response, estimate_frequencies])
def test_bad_input_is_refused(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_nothing_is_estimated_from_nothing():
    with pytest.raises(ValueError, match="no answers"):
        estimate_frequencies([])
    with pytest.raises(ValueError, match="says nothing"):
        estimate_frequencies([0, 1], epsilon=0.0)


@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy, np.ndarray.tolist])
def test_each_question_of_a_table_is_estimated_apart(form):
    truth = np.random.default_rng(0).random((20_000, 3)) < [0.9, 0.1, 0.5]
    published = randomized_response(form(truth), 1.0, key=key(5))
    found = estimate_frequencies(published, 1.0)
    np.testing.assert_allclose(found.estimate, [[0.1, 0.9], [0.9, 0.1], [0.5, 0.5]], atol=0.03)
    alone = estimate_frequencies(np.asarray(published)[:, 1], 1.0)
    np.testing.assert_array_equal([found.low[1], found.high[1]], [alone.low, alone.high])
    assert (found.row_epsilon, alone.row_epsilon) == (3.0, 1.0)


@pytest.mark.parametrize(("shape", "result", "cost"), [((), (3,), 1), ((9, 1), (3,), 1), ((9, 2, 4), (2, 4, 3), 8)])
def test_the_first_axis_counts_people(shape, result, cost):
    found = estimate_frequencies(np.zeros(shape), 1.0, 3)
    assert found.estimate.shape == found.low.shape == result and found.row_epsilon == cost


@pytest.mark.parametrize("yes", [0, 7, 20])
def test_intervals_are_clopper_and_pearsons(yes):
    found = estimate_frequencies([1] * yes + [0] * (20 - yes), epsilon=100.0, confidence=0.9)
    assert (found.low[1], found.high[1]) == pytest.approx(binomtest(yes, 20).proportion_ci(0.9), abs=1e-9)
