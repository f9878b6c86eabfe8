"""Run every membership-inference attack on logits, and grade them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dpadv.audit.intervals import Estimate
from dpadv.audit.roc import auc, log_spaced_roc, true_positive_rate
from dpadv.audit.scores import (
    confidence_scores,
    lira_scores,
    modified_entropy_scores,
    rmia_scores,
    true_label_log_odds,
)
from dpadv.audit.thresholds import (
    MIN_PAIRS,
    Guesses,
    PaperProtocol,
    best_threshold,
    choosing_half,
    held_out_attack,
    paper_attack,
)

FALSE_POSITIVE_RATES = (0.01, 0.001)
# A leak is also declared on a high AUC, which uses every record. All attacks share this chance of a false alarm.
AUC_FALSE_ALARMS = 0.01
PAPER_ATTACKS = ("confidence", "adversarial_confidence")


@dataclass(frozen=True)
class AttackResult:
    held_out: Guesses | None
    per_class: list[Guesses | None]
    auc: Estimate | None
    tpr_at_fpr: dict[str, Estimate | None]
    roc: list[tuple[float, float]]


@dataclass(frozen=True)
class PaperResult:
    overall: PaperProtocol | None
    per_class: list[PaperProtocol | None]


@dataclass(frozen=True)
class Membership:
    """Attacks on `pairs` members and as many non-members.

    `strongest` is picked on the half that also sets the thresholds, so its held-out figures are not flattered.
    `above_chance` lists the attacks whose AUC beats one half even after allowing for how many were tried.
    """

    pairs: int
    pairs_per_class: list[int]
    strongest: str | None
    above_chance: list[str]
    attacks: dict[str, AttackResult]
    paper_protocol: dict[str, PaperResult]

    @property
    def accuracy(self) -> Estimate | None:
        """The held-out accuracy of the strongest attack."""
        graded = self.attacks[self.strongest].held_out if self.strongest else None
        return graded.accuracy if graded else None

    @property
    def leak_detected(self) -> bool | None:
        """None without enough data. With no leak, this is true at most 3.5% of the time."""
        return (self.accuracy.low > 0.5 or bool(self.above_chance)) if self.accuracy else None


def attack_scores(
    logits: np.ndarray,
    labels: np.ndarray,
    adversarial_logits: np.ndarray | None = None,
    references: tuple[np.ndarray, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """Each attack's score [N]. references is the reference models' log-odds [R, N] and what they trained on."""
    log_odds = true_label_log_odds(logits, labels)
    scores = {
        "confidence": confidence_scores(logits),
        "loss": log_odds,
        "modified_entropy": modified_entropy_scores(logits, labels),
    }
    if adversarial_logits is not None:
        scores["adversarial_confidence"] = confidence_scores(adversarial_logits)
        scores["adversarial_loss"] = true_label_log_odds(adversarial_logits, labels)
    return scores | loss_scores(log_odds, None, references)


def loss_scores(
    log_odds: np.ndarray, adversarial: np.ndarray | None, references: tuple[np.ndarray, np.ndarray] | None
) -> dict[str, np.ndarray]:
    """The attacks that need only how well each record is fitted, and so suit any task."""
    scores = {"loss": log_odds}
    if adversarial is not None:
        scores["adversarial_loss"] = adversarial
    if references is not None:
        scores["lira"] = lira_scores(log_odds, *references)
        scores["rmia"] = rmia_scores(log_odds, *references)
    return scores


def grade_attacks(
    scores: Mapping[str, np.ndarray], labels: np.ndarray, num_classes: int, *, paper_protocol: bool = False
) -> Membership:
    """Grade scores [N] of records laid out as the flattened rows of `pair_up`: member, non-member, member, ..."""
    classes = labels[0::2]
    paired = {name: values.reshape(-1, 2) for name, values in scores.items()}
    in_class = [np.flatnonzero(classes == label) for label in range(num_classes)]
    enough = len(classes) >= MIN_PAIRS
    return Membership(
        pairs=len(classes),
        pairs_per_class=[len(rows) for rows in in_class],
        strongest=max(paired, key=lambda name: best_threshold(choosing_half(paired[name]))[1]) if enough else None,
        above_chance=[
            name for name in paired if enough and auc(paired[name], AUC_FALSE_ALARMS / len(paired)).low > 0.5
        ],
        attacks={
            name: AttackResult(
                held_out=held_out_attack(values, classes if name == "modified_entropy" else None),
                per_class=[held_out_attack(values[rows]) for rows in in_class],
                auc=auc(values) if enough else None,
                tpr_at_fpr={str(rate): true_positive_rate(values, rate) for rate in FALSE_POSITIVE_RATES},
                roc=log_spaced_roc(values) if enough else [],
            )
            for name, values in paired.items()
        },
        paper_protocol={
            name: PaperResult(paper_attack(values), [paper_attack(values[rows]) for rows in in_class])
            for name, values in paired.items()
            if paper_protocol and name in PAPER_ATTACKS
        },
    )
