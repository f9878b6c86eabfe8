"""Threshold attacks: the held-out protocol, and the paper's with its no-leakage baseline.

Scores come as pairs [n, 2]: a member and a non-member of the same class, so both are always balanced.
"""

from dataclasses import astuple, dataclass

import numpy as np
from sklearn.metrics import roc_curve

from dpadv.audit.intervals import TAIL, Estimate, difference, proportion, share_true

MIN_PAIRS = 20
SHUFFLES = 200


@dataclass(frozen=True)
class Guesses:
    """How an attack did on `records` records, half of them members. precision is None if it named nobody."""

    records: int
    accuracy: Estimate
    precision: Estimate | None
    recall: Estimate
    f1: Estimate


@dataclass(frozen=True)
class PaperProtocol:
    """A threshold scored on the data that chose it, beside the accuracy that gives with no leakage at all."""

    guesses: Guesses
    without_leakage: Estimate


def pair_up(member_labels: np.ndarray, non_member_labels: np.ndarray, limit: int | None = None) -> np.ndarray:
    """Indices [n, 2] of members and non-members matched by class: as many as there are, or a random `limit`.

    Rows are sorted by class, so the even and the odd rows are two random halves with the same classes.
    """
    rng = np.random.default_rng(0)
    by_class = [np.empty((0, 2), dtype=np.int64)]
    for label in np.intersect1d(member_labels, non_member_labels):
        sides = [rng.permutation(np.flatnonzero(labels == label)) for labels in (member_labels, non_member_labels)]
        by_class.append(np.column_stack([side[: min(map(len, sides))] for side in sides]))
    pairs = np.concatenate(by_class)
    return pairs[np.sort(rng.permutation(len(pairs))[:limit])]


def best_threshold(scores: np.ndarray) -> tuple[float, float]:
    """The threshold above which to guess "member" that is most accurate on these pairs, and that accuracy."""
    false_rate, true_rate, thresholds = roc_curve(np.tile([1, 0], len(scores)), scores.ravel(), drop_intermediate=False)
    best = int(np.argmax(true_rate - false_rate))
    # Halfway to the next score: the very edge of the chosen members would lose others like them.
    threshold = thresholds[best : best + 2].mean()
    return float(threshold), float(1 + true_rate[best] - false_rate[best]) / 2


def grade(guessed_member: np.ndarray) -> Guesses:
    found, accused = guessed_member.sum(axis=0)
    recall = share_true(guessed_member[:, 0])
    # One binomial over all guesses would be too wide for a threshold far from the median.
    advantage = difference(recall, share_true(guessed_member[:, 1]))
    # F1 = 2J / (1 + J), where J = TP / (TP + FN + FP) is a proportion.
    overlap = proportion(found, len(guessed_member) + accused)
    return Guesses(
        records=guessed_member.size,
        accuracy=Estimate(*((1 + share) / 2 for share in astuple(advantage))),
        precision=proportion(found, found + accused) if found + accused else None,
        recall=recall,
        f1=Estimate(*(2 * share / (1 + share) for share in astuple(overlap))),
    )


def choosing_half(pairs: np.ndarray) -> np.ndarray:
    return pairs[0::2]


def scored_half(pairs: np.ndarray) -> np.ndarray:
    return pairs[1::2]


def held_out_attack(scores: np.ndarray, classes: np.ndarray | None = None) -> Guesses | None:
    """Choose a threshold on one half of the pairs and grade it on the other.

    Given each pair's class, a class with enough records gets a threshold of its own.
    """
    if len(scores) < MIN_PAIRS:
        return None
    choosing, scored = choosing_half(scores), scored_half(scores)
    thresholds = np.full(len(scored), best_threshold(choosing)[0])
    if classes is not None:
        labels, counts = np.unique(classes, return_counts=True)
        for label in labels[counts >= MIN_PAIRS]:
            thresholds[scored_half(classes) == label] = best_threshold(choosing[choosing_half(classes) == label])[0]
    return grade(scored > thresholds[:, None])


def paper_attack(scores: np.ndarray) -> PaperProtocol | None:
    """Choose the threshold on the scored data. Shuffling who is a member shows what that alone is worth."""
    if len(scores) < MIN_PAIRS:
        return None
    ordered = np.sort(scores, axis=None)
    cuts = np.append(ordered[1:] != ordered[:-1], True)
    signs = np.random.default_rng(0).permuted(np.tile(np.array([1, -1], np.int8), (SHUFFLES, len(scores))), axis=1)
    by_chance = 0.5 + signs.cumsum(axis=1, dtype=np.int32)[:, cuts].max(axis=1) / scores.size
    return PaperProtocol(
        guesses=grade(scores > best_threshold(scores)[0]),
        without_leakage=Estimate(*map(float, np.quantile(by_chance, [0.5, TAIL, 1 - TAIL]))),
    )
