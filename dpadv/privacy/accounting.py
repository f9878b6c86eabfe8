"""ε from the noise that was added, and the noise for a given ε.

Neighbouring data sets differ by one added or removed record. Every ε here is an upper bound.
"""

from __future__ import annotations

import decimal
import functools
import math
from collections import Counter
from collections.abc import Iterable

# (noise_multiplier, sample_rate, steps)
History = Iterable[tuple[float, float, int]]

ACCOUNTANTS = ("pld", "prv", "rdp")  # "prv" is another name for the method behind "pld"
MIN_NOISE, MAX_NOISE = 0.1, 1e6  # the range that calibration searches
_MAX_EXACT_KINDS, _MAX_MERGED_KINDS = 32, 400
_MERGING_GRID = 1.01
# Settings whose squares would leave float64's range count as less private ones.
_LEAST_NOISE, _MOST_NOISE, _LEAST_RATE, _MOST_STEPS = 1e-50, 1e12, 1e-100, 10**100


def compute_epsilon(
    *, noise_multiplier: float, sample_rate: float, steps: int, delta: float, accountant: str = "pld"
) -> float:
    """The ε of `steps` Poisson-sampled Gaussian steps: an upper bound at every δ and every length of run.

    Args:
        noise_multiplier: σ, the noise's standard deviation over the clipping norm. With 0, ε is infinite.
        sample_rate: the probability that a record is in a batch.
        steps: the number of batches, empty ones too.
        delta: δ, between 0 and 1.
        accountant: "pld" (or "prv") composes privacy loss distributions; "rdp" is the looser Rényi bound.

    >>> round(compute_epsilon(noise_multiplier=1.1, sample_rate=0.01, steps=5000, delta=1e-14), 2)
    6.75
    """
    return history_epsilon([(noise_multiplier, sample_rate, steps)], delta, accountant)


def history_epsilon(history: History, delta: float, accountant: str = "pld") -> float:
    """As `compute_epsilon`, for a sequence of (noise_multiplier, sample_rate, steps).

    >>> history_epsilon([(2.0, 0.01, 100), (1.0, 0.01, 100)], 1e-5) < 1
    True
    """
    check_accountant(accountant)
    if not 0 < delta < 1:
        raise ValueError(f"delta is {delta}, but it is a probability of failure: use a value in (0, 1), such as 1e-5.")
    counts = tally(history)
    if not counts:
        return 0.0
    if min(noise for noise, _ in counts) < _LEAST_NOISE or counts.total() > _MOST_STEPS:
        return math.inf
    return _epsilon(tuple(counts.items()), float(delta), accountant)


def tally(history: History) -> Counter[tuple[float, float]]:
    """The steps at each (noise_multiplier, sample_rate), as they are accounted.

    A long schedule is merged onto a 1% grid, or a wider one if that leaves too many kinds of step. Noise is
    rounded down and rates up, which can only raise ε.
    """
    counts: Counter[tuple[float, float]] = Counter()
    for noise_multiplier, sample_rate, steps in history:
        check_noise_multiplier(noise_multiplier)
        if not 0 < sample_rate <= 1:
            raise ValueError(f"sample_rate is {sample_rate}, but batch size / number of records must lie in (0, 1].")
        if not 0 <= steps < math.inf:
            raise ValueError(f"steps is {steps}, but it must be a finite number, 0 or more.")
        counts[min(float(noise_multiplier), _MOST_NOISE), max(float(sample_rate), _LEAST_RATE)] += math.ceil(steps)
    merged = counts = +counts
    grid, limit = _MERGING_GRID, _MAX_EXACT_KINDS
    while len(merged) > limit:
        merged, grid, limit = _merged(counts, grid), grid**1.5, _MAX_MERGED_KINDS
    return merged


def calibrate_noise(
    *, epsilon: float, delta: float, sample_rate: float, steps: int, accountant: str = "pld", spent: History = ()
) -> float:
    """A noise multiplier, within 0.1% of the smallest, that keeps `spent` and `steps` more within (ε, δ).

    `spent` lists earlier steps as (noise_multiplier, sample_rate, steps); the other arguments are those of
    `compute_epsilon`, which gives at most `epsilon` for the result. The search goes no lower than about 0.1.

    >>> round(calibrate_noise(epsilon=3, delta=1e-5, sample_rate=0.01, steps=5000), 1)
    1.2
    """
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon is {epsilon}, but a privacy budget must be a positive, finite number.")
    if steps < 1:
        raise ValueError(f"steps is {steps}, but there must be at least one step to calibrate for.")
    spent = list(spent)

    def excess(log_noise: float) -> float:
        reached = history_epsilon([*spent, (math.exp(log_noise), sample_rate, steps)], delta, accountant)
        return math.log(min(max(reached / epsilon, 1e-12), 1e12))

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


def round_up(value: float, digits: int = 6) -> float:
    """The least number of `digits` significant digits that is not below `value`, for printing ε or σ.

    >>> round_up(1.2345601)
    1.23457
    """
    return float(decimal.Context(digits, rounding=decimal.ROUND_CEILING).create_decimal(str(value)))


def _merged(counts: Counter[tuple[float, float]], grid: float) -> Counter[tuple[float, float]]:
    few_rates = len({rate for _, rate in counts}) <= 4  # the usual schedule changes the noise alone
    merged: Counter[tuple[float, float]] = Counter()
    for (noise, rate), steps in counts.items():
        lower_noise = noise and grid ** math.floor(math.log(noise, grid))
        higher_rate = rate if few_rates else grid ** math.ceil(math.log(rate, grid))
        merged[lower_noise, higher_rate] += steps
    return merged


@functools.lru_cache(maxsize=256)
def _epsilon(counts: tuple[tuple[tuple[float, float], int], ...], delta: float, accountant: str) -> float:
    from dpadv.privacy.composition import composed_epsilon
    from dpadv.privacy.renyi import renyi_epsilon

    if accountant == "rdp":
        return renyi_epsilon(dict(counts), delta)
    # Both are upper bounds. Rényi's can be the lower one in a run so long that the grid's errors pile up.
    long_run = sum(steps for _, steps in counts) > 10**6 and max(rate for (_, rate), _ in counts) < 1e-4
    return min(composed_epsilon(dict(counts), delta), renyi_epsilon(dict(counts), delta, fractional=long_run))
