"""Leakage over the course of training, from the logits of a fixed probe of train and test records."""

from dataclasses import dataclass

import numpy as np

from dpadv.attacks.outputs import undo_softmax
from dpadv.audit.intervals import Estimate, mean_difference, share_true
from dpadv.audit.scores import confidence_scores, cross_entropy
from dpadv.audit.thresholds import Guesses, held_out_attack, pair_up
from dpadv.training.runs import Probe


@dataclass(frozen=True)
class Epoch:
    """`attack` is the confidence threshold; `loss_gap` is the mean test loss less the mean training loss.

    An epoch whose logits overflowed has no figures.
    """

    epoch: int
    train_accuracy: Estimate | None
    test_accuracy: Estimate | None
    loss_gap: Estimate | None
    attack: Guesses | None


def audit_epoch(probe: Probe) -> Epoch:
    train_logits, test_logits = (undo_softmax(each).float().numpy() for each in (probe.train_logits, probe.test_logits))
    train_labels, test_labels = probe.train_labels.numpy(), probe.test_labels.numpy()
    if not (np.isfinite(train_logits).all() and np.isfinite(test_logits).all()):
        return Epoch(probe.epoch, None, None, None, None)
    members, non_members = pair_up(train_labels, test_labels).T
    scores = np.column_stack([confidence_scores(train_logits[members]), confidence_scores(test_logits[non_members])])
    return Epoch(
        epoch=probe.epoch,
        train_accuracy=share_true(train_logits.argmax(axis=1) == train_labels),
        test_accuracy=share_true(test_logits.argmax(axis=1) == test_labels),
        loss_gap=mean_difference(cross_entropy(test_logits, test_labels), cross_entropy(train_logits, train_labels)),
        attack=held_out_attack(scores),
    )
