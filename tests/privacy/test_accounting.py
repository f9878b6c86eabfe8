import math

import pytest
from opacus.accountants import PRVAccountant
from scipy.stats import norm

from dpadv.privacy.accounting import calibrate_noise, compute_epsilon, history_epsilon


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
