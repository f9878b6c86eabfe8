import doctest
import math
import tracemalloc

import dp_accounting as dp
import numpy as np
import pytest
from opacus.accountants import PRVAccountant
from scipy.stats import norm

from dpadv.dropin import accountant as dropin
from dpadv.gradients import PrivacyError
from dpadv.privacy import accounting, randomized_response
from dpadv.privacy.accounting import calibrate_noise, compute_epsilon, history_epsilon, round_up, tally
from tests.privacy.exact import inverted_epsilon, one_step_log_delta


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(
    ("noise", "rate", "steps", "delta"),
    [
        (1.1, 256 / 60000, 14000, 1e-5),
        (3.5, 2048 / 60000, 600, 1e-5),
        (0.7, 128 / 50000, 4000, 1e-3),
        (9, 0.5, 20, 1e-6),
    ],
)
def test_agrees_with_the_prv_accountant_within_its_error(noise, rate, steps, delta):
    reference = PRVAccountant()
    reference.history = [(noise, rate, steps)]
    upper = reference.get_epsilon(delta, eps_error=0.01)  # its estimate plus the error
    assert upper - 0.021 <= compute_epsilon(noise_multiplier=noise, sample_rate=rate, steps=steps, delta=delta) <= upper


@pytest.mark.parametrize(("noise", "steps"), [(0.3, 1), (5, 30), (300, 10)])
def test_full_batches_match_the_analytic_gaussian_from_above(noise, steps):
    epsilon = compute_epsilon(noise_multiplier=noise, sample_rate=1, steps=steps, delta=1e-5)
    mu = math.sqrt(steps) / noise

    def delta(eps):
        return norm.cdf(mu / 2 - eps / mu) - math.exp(eps) * norm.cdf(-mu / 2 - eps / mu)

    assert delta(epsilon) <= 1e-5 < delta(0.995 * epsilon)


@pytest.mark.parametrize(("epsilon", "accountant"), [(0.05, "pld"), (1, "pld"), (20, "pld"), (3, "rdp")])
def test_calibration_spends_the_budget_and_no_more(epsilon, accountant):
    run = {"delta": 1e-5, "sample_rate": 0.04, "steps": 500, "accountant": accountant}
    noise = calibrate_noise(epsilon=epsilon, **run)
    assert 0.995 * epsilon < compute_epsilon(noise_multiplier=noise, **run) <= epsilon


def test_a_long_schedule_is_bounded_from_above():
    schedule = [(2 + step / 1000, 0.05, 5) for step in range(60)]
    low, high = (history_epsilon([(noise, 0.05, 300)], 1e-5) for noise in (2.03, 1.98))
    assert low < history_epsilon(schedule, 1e-5) < high


def test_edges():
    assert history_epsilon([], 1e-5) == 0
    assert history_epsilon([(0, 0.1, 1)], 1e-5) == math.inf


@pytest.mark.parametrize(
    "bad", [{"epsilon": 0}, {"epsilon": math.nan}, {"delta": 0}, {"delta": 1}, {"sample_rate": 1.5}, {"steps": 0}]
)
def test_bad_input_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        calibrate_noise(**{"epsilon": 1, "delta": 1e-5, "sample_rate": 0.1, "steps": 10} | bad)


@pytest.mark.parametrize(
    ("step", "delta", "epsilon"),
    [
        ((1.1, 0.01, 5000), 1e-5, 3.530243),
        ((3.5, 0.034, 600), 1e-5, 0.9177769),
        ((0.7, 0.00256, 4000), 1e-3, 1.256128),
        ((5, 1, 30), 1e-5, 4.866139),
    ],
)
def test_ordinary_figures_are_those_of_dp_accounting_on_the_same_grid(step, delta, epsilon):
    assert history_epsilon([step], delta) == pytest.approx(epsilon, rel=1e-6)


@pytest.mark.parametrize("step", [(1.1, 0.01, 5000), (0.6, 0.05, 300), (8, 0.001, 100), (2, 1, 10)])
def test_the_renyi_bound_is_that_of_dp_accounting(step):
    noise, rate, steps = step
    reference = dp.rdp.RdpAccountant().compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
    assert history_epsilon([step], 1e-6, "rdp") == pytest.approx(reference.get_epsilon(1e-6), rel=1e-6)


def test_a_delta_below_the_rounding_of_an_fft():
    assert inverted_epsilon([(1.1, 0.01, 5000)], 1e-14) == pytest.approx(6.7428, abs=5e-5)
    assert 6.7428 < history_epsilon([(1.1, 0.01, 5000)], 1e-14) < 6.75
    assert history_epsilon([(1.1, 0.01, 5000)], 1e-14, "rdp") == pytest.approx(7.0265, abs=5e-5)


@pytest.mark.parametrize("delta", [1e-5, 1e-10, 1e-13, 1e-30])
@pytest.mark.parametrize(
    ("history", "slack"),
    [
        ([(1.1, 0.01, 5000)], 0.002),
        ([(0.8, 0.2, 16_000)], 0.002),  # e^ε overflows
        ([(2, 0.02, 3000), (5, 0.3, 200), (20, 1, 50)], 0.002),
        ([(1.1, 0.01, 10**7)], 0.003),
        ([(1, 1e-4, 10**7)], 0.02),
        ([(2, 1e-5, 10**9)], 0.01),
        ([(1000, 0.01, 10**11)], 0.01),
        ([(1, 1e-8, 10**16)], 0.1),  # by the Rényi bound
    ],
)
def test_epsilon_lies_just_above_the_exact_value(history, slack, delta):
    exact = inverted_epsilon(history, delta)
    assert exact <= history_epsilon(history, delta) <= (1 + slack) * exact
    assert exact <= history_epsilon(history, delta, "rdp")


@pytest.mark.parametrize("delta", [1e-6, 1e-16, 1e-300])
@pytest.mark.parametrize(("noise", "rate"), [(0.001, 0.5), (0.05, 1e-3), (1, 0.01), (30, 0.9), (2, 1)])
def test_one_step_matches_its_closed_form_from_above(noise, rate, delta):
    epsilon = history_epsilon([(noise, rate, 1)], delta)
    assert one_step_log_delta(noise, rate, epsilon) <= math.log(delta) < one_step_log_delta(noise, rate, 0.99 * epsilon)


@pytest.mark.parametrize("accountant", ["pld", "rdp"])
def test_a_tiny_rate_is_not_rounded_to_no_loss(accountant):
    history = [(50, 1e-9, 10**20)]
    assert history_epsilon(history, 1e-10, accountant) >= inverted_epsilon(history, 1e-10) > 1


@pytest.mark.parametrize(("delta", "steps"), [(1e-14, 5000), (1e-11, 10**7)])
def test_calibrated_noise_keeps_the_exact_epsilon_within_the_budget(delta, steps):
    noise = dropin.get_noise_multiplier(target_epsilon=3, target_delta=delta, sample_rate=0.01, steps=steps)
    assert 2.98 < inverted_epsilon([(noise, 0.01, steps)], delta) <= 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "history",
    [
        [(1e-4, 0.01, 10**9)],
        [(1e-300, 0.01, 10)],
        [(1e300, 0.5, 10**30)],
        [(0.5, 1e-300, 10**7)],
        [(1, 0.1, 10**400)],
        [(0.3, 1, 10**12), (1e5, 1e-7, 3)],
        [(10 * 0.998**step, 10 ** -(1 + step * 0.618 % 3), 1000) for step in range(2000)],
    ],
)
def test_extreme_settings_take_little_memory(history):
    tracemalloc.start()
    epsilon = history_epsilon(history, 1e-9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert epsilon >= 0 and peak < 2**27


def test_merging_a_schedule_only_lowers_noise_and_raises_rates():
    rng = np.random.default_rng(0)
    history = [(noise, rate, 1) for noise, rate in rng.uniform((0.5, 0.001), (20, 1), (5000, 2))]
    merged = tally(history)
    assert len(merged) <= 400
    (noises, rates), (own_noises, own_rates, _) = np.sort([*merged.elements()], 0).T, np.sort(history, 0).T
    assert (noises <= own_noises).all() and (rates >= own_rates).all() and rates.max() <= 1


def test_a_budget_stops_a_schedule_at_the_last_step_that_fits():
    accountant, budget = dropin.PLDAccountant(), dropin.Budget(1.5, 1e-14)
    with pytest.raises(PrivacyError):
        for noise in np.linspace(6, 5, 1000):
            budget.check(accountant, noise, 0.05)
            accountant.step(noise_multiplier=noise, sample_rate=0.05)
    assert accountant.get_epsilon(1e-14) <= 1.5 < history_epsilon([*accountant.history, (noise, 0.05, 1)], 1e-14)


def test_printed_figures_round_up():
    assert [round_up(value) for value in (0.1, 1.0000001, 123456701.0, math.inf)] == [0.1, 1.00001, 123457000, math.inf]


@pytest.mark.parametrize("module", [accounting, dropin, randomized_response])
def test_the_examples_in_docstrings(module):
    assert doctest.testmod(module).failed == 0
