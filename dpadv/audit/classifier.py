"""Membership inference on any PyTorch model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from dpadv.attacks.evaluation import Attack
from dpadv.attacks.functions import Model
from dpadv.attacks.objective import Loss, task_asked_by
from dpadv.audit.cache import NO_CACHE, Cache
from dpadv.audit.membership import Membership, attack_scores, grade_attacks, loss_scores
from dpadv.audit.records import as_records, predict, reading_of
from dpadv.audit.scores import fit_log_odds, true_label_log_odds
from dpadv.audit.thresholds import pair_up

TrainReference = Callable[[np.ndarray, np.ndarray], Model]


def audit_membership(
    model: Model,
    members: Any,
    non_members: Any,
    *,
    attack: Attack | None = None,
    reference_models: Sequence[Model] = (),
    train_reference: TrainReference | None = None,
    references: int = 2,
    max_records: int | None = None,
    paper_protocol: bool = False,
    loss: Loss | None = None,
    cache: Cache = NO_CACHE,
) -> Membership:
    """Measure how well attacks tell a model's training records from others of the same kind.

    Args:
        model: a module or a function, with outputs and labels in any form that an attack takes. It is left as it is.
        members, non_members: (inputs, labels), a map-style Dataset of such pairs, or a Split.
            uint8 inputs are divided by 255; all others reach the model as they are.
        attack: adds the attacks on adversarial inputs; a `PGD`, for example.
        reference_models: models trained like this one on other records altogether, for LiRA and RMIA.
        train_reference: also enables LiRA and RMIA. It gets rows of `members` and rows of `non_members`,
            and returns a model trained on just those. It is called `references` times, an even number.
        max_records: audit at most this many members, and as many non-members.
        paper_protocol: also choose the threshold on the scored data, as the paper does.
        loss: names the task where the labels leave it open: `cross_entropy`, `binary_cross_entropy` or
            `squared_error` from `dpadv.attacks`. By default it is the attack's.
        cache: for `audit_run`, which ties it to one model, recipe and data set.

    With no leak, `leak_detected` is true at most 3.5% of the time.

    >>> records = torch.linspace(-1, 1, 100)[:, None], torch.arange(100) >= 50
    >>> audit_membership(lambda x: 3 * x, records, records).leak_detected
    False
    """
    if train_reference and (references < 0 or references % 2):
        raise ValueError(f"references is {references}, but they are trained in pairs. Give an even number.")
    if max_records is not None and max_records < 1:
        raise ValueError(f"max_records is {max_records}. Give at least 1, or None for all.")
    if loss is not None and not task_asked_by(loss):
        raise ValueError("loss names the task: give cross_entropy, binary_cross_entropy or squared_error.")
    inside, outside = as_records(members, "members"), as_records(non_members, "non-members")
    reading = reading_of(model, inside, outside, asked=task_asked_by(loss or getattr(attack, "loss", None)))
    targets = [reading.labels(torch.from_numpy(side.labels)) for side in (inside, outside)]
    # With several labels for a record, or a number to predict, all records count as one class.
    one_class_each = all(each.ndim == 1 for each in targets)
    classes = [each.numpy() if one_class_each else np.zeros(len(each), np.int64) for each in targets]
    pairs = pair_up(classes[0], classes[1], max_records)
    if len(pairs) == 0:
        raise ValueError(
            "No class has both members and non-members, so an attack would only be telling classes apart. "
            "Draw the non-members from the same classes."
        )
    sides = inside.subset(pairs[:, 0]), outside.subset(pairs[:, 1])
    labels, cache = classes[0][pairs[:, 0]].repeat(2), cache.within("membership", pairs.tobytes())

    def logits_of(audited: Model, attack: Attack | None = None, cache: Cache = NO_CACHE) -> np.ndarray:
        own = reading if audited is model else reading_of(audited, *sides, asked=reading.task)
        halves = [predict(audited, side, attack, cache.within(number), own) for number, side in enumerate(sides)]
        return np.stack(halves, axis=1).reshape(pairs.size, *halves[0].shape[1:])

    def log_odds_of(logits: np.ndarray) -> np.ndarray:
        if one_class_each:
            return true_label_log_odds(logits, labels)
        halves = [fit_log_odds(logits[side::2], targets[side][pairs[:, side]], reading) for side in range(len(targets))]
        return np.stack(halves, axis=1).ravel()

    def reference_log_odds(train: TrainReference, chosen: np.ndarray) -> np.ndarray:
        member_rows = np.setdiff1d(np.arange(len(inside)), pairs[~chosen[:, 0], 0])
        return log_odds_of(logits_of(train(member_rows, pairs[chosen[:, 1], 1])))

    logits = logits_of(model)
    adversarial = logits_of(model, attack, cache.within(attack)) if attack else None
    log_odds = [log_odds_of(logits_of(reference)) for reference in reference_models]
    trained_on = [np.zeros(pairs.size, dtype=bool) for _ in reference_models]
    if train_reference:
        for number in range(references):
            chosen = _reference_half(len(pairs), number)
            log_odds.append(cache.array(f"reference {number}", partial(reference_log_odds, train_reference, chosen)))
            trained_on.append(chosen.ravel())
    calibration = (np.stack(log_odds), np.stack(trained_on)) if log_odds else None
    if one_class_each:
        scores = attack_scores(logits, labels, adversarial, calibration)
    else:
        scores = loss_scores(
            log_odds_of(logits), None if adversarial is None else log_odds_of(adversarial), calibration
        )
    return grade_attacks(scores, labels, logits.shape[1] if one_class_each else 1, paper_protocol=paper_protocol)


def _reference_half(pairs: int, number: int) -> np.ndarray:
    """Which audited records [pairs, 2] a reference model trains on, beside all the members not under audit.

    A fair coin picks one of each pair, so the model sees as many records of each class as the target did, and
    nothing about who is really a member. The next model gets the others.
    """
    heads = np.random.default_rng([1, number // 2]).random(pairs) < 0.5
    return np.column_stack([heads, ~heads]) ^ bool(number % 2)
