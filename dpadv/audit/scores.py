"""Membership scores from logits [N, K] and labels [N]. A higher score says "member".

All work in float64 on log-odds: a softmax rounds to 1 for just the records that leak most, and ties them.
"""

import numpy as np
import torch
from scipy import special, stats

from dpadv.attacks import losses
from dpadv.attacks.targets import Reading, as_tensor

# Carlini et al. (2022) find one pooled variance better than each record's own below 64 reference models.
MODELS_FOR_OWN_VARIANCE = 32
# The value that Zarifzadeh et al. (2024) use for CIFAR-10.
RMIA_SLOPE = 0.3


def true_label_log_odds(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """log p_y − log(1 − p_y), which orders records as the negative cross-entropy loss does."""
    rows, others = np.arange(len(labels)), logits.astype(np.float64)
    others[rows, labels] = -np.inf
    return logits[rows, labels] - special.logsumexp(others, axis=1)


def fit_log_odds(outputs: np.ndarray, targets: torch.Tensor, reading: Reading) -> np.ndarray:
    """−log(loss), for records with several labels or with values to predict. For one label, it nears the log-odds."""
    loss = {"classes": losses.cross_entropy, "binary": losses.binary_cross_entropy, "regression": losses.squared_error}
    scores = torch.from_numpy(outputs).double()
    values = loss[reading.task](scores[:, 1] if reading.has_one_logit else scores, targets).numpy()
    if reading.task == "binary":  # even a perfect fit loses a soft label's entropy
        soft = targets.double().reshape(len(targets), -1).numpy()
        values = values - (special.entr(soft) + special.entr(1 - soft)).sum(axis=1)
    return -np.log(np.maximum(values, np.finfo(values.dtype).tiny))


def confidence_scores(logits: np.ndarray) -> np.ndarray:
    """The log-odds of the largest softmax value."""
    return true_label_log_odds(logits, logits.argmax(axis=1))


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -special.log_expit(true_label_log_odds(logits, labels))


def modified_entropy_scores(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The negative of Song and Mittal's (2021) modified entropy."""
    rows, top = np.arange(len(labels)), logits.argmax(axis=1)
    probabilities = special.softmax(logits.astype(np.float64), axis=1)
    # Only the top class can be above one half, so only its log(1 − p) needs the log-odds.
    log_rest = np.log1p(-np.minimum(probabilities, 0.5))
    log_rest[rows, top] = special.log_expit(-confidence_scores(logits))
    terms = probabilities * log_rest
    log_odds = true_label_log_odds(logits, labels)
    terms[rows, labels] = special.expit(-log_odds) * special.log_expit(log_odds)
    return terms.sum(axis=1)


def lira_scores(target: np.ndarray, references: np.ndarray, trained_on: np.ndarray) -> np.ndarray:
    """LiRA (Carlini et al. 2022): the log likelihood ratio of "trained on it" to "not trained on it".

    target [N] and references [R, N] are true-label log-odds, and trained_on [R, N] says which reference
    model saw which record. If none saw any, this is the offline test: the distance above the "out" mean.

    >>> lira_scores([3.0, 0.0], [[1.0, 0.0]], [[False, False]])
    array([2., 0.])
    """
    target, references, trained_on = _as_arrays(target, references, trained_on)
    out_mean, out_spread = _fit_gaussians(references, _unseen(trained_on))
    if not trained_on.any():
        return (target - out_mean) / out_spread
    if not trained_on.any(axis=0).all():
        raise ValueError(
            "Only some records are in a reference model's training set, so their LiRA scores cannot be compared. "
            "Train the reference models in pairs on complementary halves, or on other data altogether."
        )
    in_mean, in_spread = _fit_gaussians(references, trained_on)
    return stats.norm.logpdf(target, in_mean, in_spread) - stats.norm.logpdf(target, out_mean, out_spread)


def rmia_scores(
    target: np.ndarray, references: np.ndarray, trained_on: np.ndarray, slope: float = RMIA_SLOPE
) -> np.ndarray:
    """Offline RMIA (Zarifzadeh et al. 2024), from the arguments of `lira_scores`. One unseen model suffices.

    The population is the scored records themselves, which takes no knowledge of who is a member.

    >>> rmia_scores([3.0, 0.0], [[1.0, 0.0]], [[False, False]])
    array([0.5, 0. ])
    """
    target, references, trained_on = _as_arrays(target, references, trained_on)
    out_probability = special.expit(references).mean(axis=0, where=_unseen(trained_on))
    log_ratio = special.log_expit(target) - np.log((1 + slope) / 2 * out_probability + (1 - slope) / 2)
    return (stats.rankdata(log_ratio, method="min") - 1) / len(target)


def _as_arrays(*given: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    target, references, trained_on = (as_tensor(each, "scores").double().numpy(force=True) for each in given)
    if references.shape != trained_on.shape or references.shape[1:] != target.shape or target.ndim != 1:
        raise ValueError(
            f"Got shapes {target.shape}, {references.shape} and {trained_on.shape}. "
            "Give target [N], and references and trained_on [R, N], for N records and R reference models."
        )
    return target, references, trained_on != 0


def _unseen(trained_on: np.ndarray) -> np.ndarray:
    if trained_on.all(axis=0).any():
        raise ValueError(
            "A record is in the training set of every reference model, so there is nothing to compare it with. "
            "Leave each record out of at least one."
        )
    return ~trained_on


def _fit_gaussians(values: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
    mean = values.mean(axis=0, where=chosen)
    squares, freedom = np.square(values - mean).sum(axis=0, where=chosen), chosen.sum(axis=0) - 1
    if not squares.any():
        return mean, 1.0  # One model a side shows no spread, and any common value ranks the records alike.
    if freedom.min() + 1 >= MODELS_FOR_OWN_VARIANCE and squares.all():
        return mean, np.sqrt(squares / freedom)
    return mean, float(np.sqrt(squares.sum() / freedom.sum()))
