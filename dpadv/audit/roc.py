"""Figures that need no chosen threshold, from pairs of scores [n, 2]: member, non-member."""

import math

import numpy as np
from scipy import stats
from sklearn.metrics import roc_curve

from dpadv.audit.intervals import TAIL, Estimate, proportion, share_true

CURVE_POINTS = 100


def auc(scores: np.ndarray, tail: float = TAIL) -> Estimate:
    """The area under the ROC curve. DeLong's variance sets the sample size of a Wilson interval."""
    count = len(scores)
    # For each record, the share of the other side that it outscores, ties counting half.
    beaten = (stats.rankdata(scores).reshape(count, 2) - stats.rankdata(scores, axis=0)) / count
    area, variance = beaten[:, 0].mean(), beaten.var(axis=0, ddof=1).sum() / count
    trials = area * (1 - area) / variance if variance > 0 else count
    return proportion(area * trials, trials, stats.norm.isf(tail))


def non_members_needed(false_positive_rate: float) -> int:
    """With fewer, even the highest non-member score may well lie below the threshold that gives this rate."""
    return math.ceil(math.log(TAIL) / math.log1p(-false_positive_rate))


def true_positive_rate(scores: np.ndarray, false_positive_rate: float) -> Estimate | None:
    """The share of members found while accusing at most this share of non-members.

    The interval allows for the sampling of the members, and for that of the non-members who set the threshold.
    """
    count = len(scores)
    if count < non_members_needed(false_positive_rate):
        return None
    members, descending = scores[:, 0], np.sort(scores[:, 1])[::-1]
    fewest, most = stats.binom.ppf([TAIL, 1 - TAIL], count, false_positive_rate).astype(int)
    strict, found, lax = (
        share_true(members > descending[accused])
        for accused in (fewest - 1, int(count * false_positive_rate), min(most, count - 1))
    )
    below = math.hypot(found.value - strict.value, strict.value - strict.low)
    above = math.hypot(lax.value - found.value, lax.high - lax.value)
    return Estimate(found.value, max(found.value - below, 0.0), min(found.value + above, 1.0))


def log_spaced_roc(scores: np.ndarray) -> list[tuple[float, float]]:
    """(false, true) positive rates, thinned to suit logarithmic axes."""
    count = len(scores)
    false_rate, true_rate, _ = roc_curve(np.tile([1, 0], count), scores.ravel(), drop_intermediate=False)
    grid = np.unique(np.geomspace(1, count, CURVE_POINTS).round()) / count
    return list(
        zip(grid.tolist(), true_rate[np.searchsorted(false_rate, grid, side="right") - 1].tolist(), strict=True)
    )
