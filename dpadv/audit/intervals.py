"""Figures with their 95% intervals. Throughout the auditor, None stands for "not enough data"."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
TAIL = (1 - CONFIDENCE) / 2
Z = float(stats.norm.isf(TAIL))


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def proportion(hits: float, trials: float, z: float = Z) -> Estimate:
    """Wilson's score interval. The counts may be fractions, to allow for an effective sample size."""
    share = float(hits / trials)
    centre = (hits + z**2 / 2) / (trials + z**2)
    reach = z * math.sqrt(trials * share * (1 - share) + z**2 / 4) / (trials + z**2)
    return Estimate(share, float(np.clip(centre - reach, 0, share)), float(np.clip(centre + reach, share, 1)))


def share_true(flags: np.ndarray) -> Estimate:
    return proportion(int(np.count_nonzero(flags)), len(flags))


def difference(first: Estimate, second: Estimate) -> Estimate:
    """first − second, with Newcombe's interval. It errs on the wide side if the two rise and fall together."""
    value = first.value - second.value
    below = math.hypot(first.value - first.low, second.high - second.value)
    above = math.hypot(first.high - first.value, second.value - second.low)
    return Estimate(value, value - below, value + above)


def mean_difference(first: np.ndarray, second: np.ndarray) -> Estimate | None:
    """mean(first) − mean(second), with the normal interval for unequal variances."""
    if min(len(first), len(second)) < 2:
        return None
    value = float(first.mean() - second.mean())
    reach = Z * math.sqrt(first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second))
    return Estimate(value, value - reach, value + reach)
