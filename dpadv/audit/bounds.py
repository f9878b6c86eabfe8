"""Lower bounds on ε from one run (Steinke, Nasr and Jagielski 2023)."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np
from scipy import optimize, special, stats

from dpadv.audit.intervals import CONFIDENCE

# Few guesses suit a small ε, where only the extreme scores tell; guessing everything suits a large one.
GUESSED_SHARES = (1 / 32, 1 / 8, 1 / 2, 1)
# e^ε / (1 + e^ε) is 1 in float64 from here on, so no count of right guesses is surprising.
CERTAIN_EPSILON = 40.0
# Not a small number: a caller who drew the coins from the same seed would have them decide the ties.
TIE_SEED = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Bound:
    """With the stated confidence, the mechanism is not (ε, delta)-private for any ε below `epsilon`.

    `ceiling` is what every guess being right would have shown: the audit is blind beyond it.
    """

    epsilon: float
    ceiling: float
    delta: float
    confidence: float
    canaries: int
    guesses: int
    correct: int


def epsilon_lower_bound(
    canaries: int, guesses: int, correct: int, delta: float = 0.0, confidence: float = CONFIDENCE
) -> float:
    """The largest ε that `correct` right guesses out of `guesses` refute, or 0 if they refute none.

    Each canary must have been included by its own fair coin, and the number of guesses fixed before
    anyone saw which were right. `bound_from_scores` chooses that number and pays for the choice.

    >>> round(epsilon_lower_bound(canaries=100, guesses=100, correct=75), 4)
    0.7022
    """
    if not all(isinstance(count, Integral) for count in (canaries, guesses, correct)) or not (
        0 <= correct <= guesses <= canaries
    ):
        raise ValueError(
            f"Got canaries={canaries}, guesses={guesses} and correct={correct}; "
            "they must be whole numbers with 0 <= correct <= guesses <= canaries."
        )
    if not 0 <= delta < 1:
        raise ValueError(f"delta is {delta!r}; it must be at least 0 and below 1.")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence is {confidence!r}; it must lie between 0 and 1, such as 0.95.")
    shortfalls = np.arange(1, correct + 1)

    def excess_p_value(epsilon: float) -> float:
        accuracy = special.expit(epsilon)
        p_value = stats.binom.sf(correct - 1, guesses, accuracy)
        if delta:
            near_misses = stats.binom.pmf(correct - shortfalls, guesses, accuracy).cumsum()
            p_value += 2 * canaries * delta * np.max(near_misses / shortfalls, initial=0.0)
        return p_value - (1 - confidence)

    if excess_p_value(0.0) >= 0:
        return 0.0
    return float(optimize.brentq(excess_p_value, 0.0, CERTAIN_EPSILON, xtol=1e-7))


def bound_from_scores(
    scores: np.ndarray, included: np.ndarray, delta: float = 0.0, confidence: float = CONFIDENCE
) -> Bound:
    """Guess "in" for the highest scores and "out" for the lowest, and bound ε by how many are right.

    A few numbers of guesses are tried. They share the error rate, so the best of them is still a valid bound.
    """
    scores, included = np.asarray(scores, dtype=np.float64), np.asarray(included, dtype=bool)
    if scores.ndim != 1 or scores.shape != included.shape or len(scores) < 2:
        raise ValueError(
            f"Got scores of shape {scores.shape} and coins of shape {included.shape}; "
            "give one score and one coin for each of at least two canaries."
        )
    if np.isnan(scores).any():
        raise ValueError("Some canary scores are NaN and cannot be ranked. Check whether the training diverged.")
    count = len(scores)
    # Ties fall in an order that owes nothing to the coins, even if the caller lists the included canaries first.
    ranked = included[np.lexsort((np.random.default_rng(TIE_SEED).random(count), scores))]
    sides = sorted({max(1, int(count * share / 2)) for share in GUESSED_SHARES})
    each = 1 - (1 - confidence) / len(sides)
    tries = [(2 * side, int(ranked[-side:].sum() + (~ranked[:side]).sum())) for side in sides]
    epsilon, guesses, correct = max((epsilon_lower_bound(count, *counts, delta, each), *counts) for counts in tries)
    ceiling = epsilon_lower_bound(count, 2 * sides[-1], 2 * sides[-1], delta, each)
    return Bound(epsilon, ceiling, delta, confidence, count, guesses, correct)
