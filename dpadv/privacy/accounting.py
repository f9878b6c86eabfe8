"""ε from the noise that was added, and the noise for a given ε, through dp-accounting.

Neighbouring data sets differ by one added or removed record. Every ε here is an upper bound.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable

# (noise_multiplier, sample_rate, steps)
History = Iterable[tuple[float, float, int]]

ACCOUNTANTS = ("pld", "prv", "rdp")  # "prv" is another name for the method behind "pld"
MIN_NOISE, MAX_NOISE = 0.1, 1e6
_MAX_DISTINCT_STEPS = 32
_NOISE_GRID = 1.01


def compute_epsilon(
    *, noise_multiplier: float, sample_rate: float, steps: int, delta: float, accountant: str = "pld"
) -> float:
    """The ε of `steps` Poisson-sampled Gaussian steps."""
    return history_epsilon([(noise_multiplier, sample_rate, steps)], delta, accountant)


def history_epsilon(history: History, delta: float, accountant: str = "pld") -> float:
    """The ε of a sequence of (noise_multiplier, sample_rate, steps)."""
    check_accountant(accountant)
    if not 0 < delta < 1:
        raise ValueError(f"delta is {delta}, but it is a probability of failure: use a value in (0, 1), such as 1e-5.")
    counts: Counter[tuple[float, float]] = Counter()
    for noise_multiplier, sample_rate, steps in history:
        check_noise_multiplier(noise_multiplier)
        if not 0 < sample_rate <= 1:
            raise ValueError(f"sample_rate is {sample_rate}, but batch size / number of records must lie in (0, 1].")
        if steps < 0:
            raise ValueError(f"steps is {steps}, but it cannot be negative.")
        counts[noise_multiplier, sample_rate] += steps
    counts = +counts
    if not counts:
        return 0.0
    if any(noise_multiplier == 0 for noise_multiplier, _ in counts):
        return math.inf
    if len(counts) > _MAX_DISTINCT_STEPS:
        counts = _rounded_down(counts)
    return _epsilon(tuple(counts.items()), delta, accountant)


def calibrate_noise(
    *, epsilon: float, delta: float, sample_rate: float, steps: int, accountant: str = "pld", spent: History = ()
) -> float:
    """A noise multiplier, within 0.1% of the smallest, that keeps `spent` and `steps` more within (ε, δ)."""
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon is {epsilon}, but a privacy budget must be a positive, finite number.")
    if steps < 1:
        raise ValueError(f"steps is {steps}, but there must be at least one step to calibrate for.")
    spent = list(spent)

    def excess(log_noise: float) -> float:
        reached = history_epsilon([*spent, (math.exp(log_noise), sample_rate, steps)], delta, accountant)
        return math.log(min(max(reached, 1e-12), 1e12) / epsilon)

    # Come down from above: small multipliers are the slow ones to account.
    high = math.log(4.0)
    while excess(high) > 0:
        high += math.log(4)
        if high > math.log(MAX_NOISE):
            raise ValueError(f"No noise multiplier up to {MAX_NOISE:g} reaches epsilon {epsilon}: raise the budget.")
    while excess(low := high - math.log(2)) <= 0:
        if low < math.log(MIN_NOISE):
            return math.exp(low)
        high = low

    from scipy.optimize import brentq

    log_noise = brentq(excess, low, high, xtol=2e-4)
    while excess(log_noise) > 0:
        log_noise += 2e-4
    return math.exp(log_noise)


def check_accountant(name: str) -> None:
    if name not in ACCOUNTANTS:
        raise ValueError(f"There is no accountant {name!r}: choose one of {', '.join(ACCOUNTANTS)}.")


def check_noise_multiplier(noise_multiplier: float) -> None:
    if not 0 <= noise_multiplier < math.inf:
        raise ValueError(f"noise_multiplier is {noise_multiplier}, but it must be a finite number, 0 or more.")


def _rounded_down(counts: Counter[tuple[float, float]]) -> Counter[tuple[float, float]]:
    """Merge the steps of a noise schedule onto a 1% grid. Less noise only raises ε."""
    merged: Counter[tuple[float, float]] = Counter()
    for (noise_multiplier, sample_rate), steps in counts.items():
        merged[_NOISE_GRID ** math.floor(math.log(noise_multiplier, _NOISE_GRID)), sample_rate] += steps
    return merged


@functools.lru_cache(maxsize=256)
def _epsilon(counts: tuple[tuple[tuple[float, float], int], ...], delta: float, accountant: str) -> float:
    import dp_accounting as dp

    if accountant == "rdp":
        ledger = dp.rdp.RdpAccountant()
    else:
        ledger = dp.pld.PLDAccountant(value_discretization_interval=_loss_resolution([kind for kind, _ in counts]))
    for (noise_multiplier, sample_rate), steps in counts:
        event = dp.GaussianDpEvent(noise_multiplier)
        ledger.compose(event if sample_rate == 1 else dp.PoissonSampledDpEvent(sample_rate, event), steps)
    return float(ledger.get_epsilon(delta))


def _loss_resolution(kinds: list[tuple[float, float]]) -> float:
    """The grid of the privacy loss. Any grid gives an upper bound; this one is tight and still quick."""
    # A tenth of one step's standard deviation inflates the composed variance by about 0.2%.
    spread = min(rate * math.sqrt(math.expm1(min(noise**-2, 1.0))) for noise, rate in kinds)
    # The loss that 10σ of noise can reach, which sets how many points the grid has.
    reach = max(math.log1p(rate * math.expm1(min((0.5 + 10 * noise) / noise**2, 700))) for noise, rate in kinds)
    return max(min(spread / 10, 1e-2), reach / 5e4, max(noise**-2 for noise, _ in kinds) / 5e4)
