"""Membership inference on any PyTorch classifier."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from dpadv.audit.cache import NO_CACHE, Cache
from dpadv.audit.membership import Membership, attack_scores, grade_attacks
from dpadv.audit.records import Attack, as_records, predict
from dpadv.audit.scores import true_label_log_odds
from dpadv.audit.thresholds import pair_up

TrainReference = Callable[[np.ndarray, np.ndarray], nn.Module]


def audit_membership(
    model: nn.Module,
    members: Any,
    non_members: Any,
    *,
    attack: Attack | None = None,
    reference_models: Sequence[nn.Module] = (),
    train_reference: TrainReference | None = None,
    references: int = 2,
    max_records: int | None = None,
    paper_protocol: bool = False,
    cache: Cache = NO_CACHE,
) -> Membership:
    """Measure how well attacks tell a model's training records from others of the same kind.

    Args:
        model: returns logits [N, classes]. It is copied, and left as it is.
        members, non_members: (inputs, labels), a map-style Dataset of such pairs, or a Split.
            uint8 inputs are divided by 255; all others reach the model as they are.
        attack: adds the attacks on adversarial inputs; a `PGD`, for example.
        reference_models: models trained like this one on other records altogether, for LiRA and RMIA.
        train_reference: also enables LiRA and RMIA. It gets rows of `members` and rows of `non_members`,
            and returns a model trained on just those. It is called `references` times, an even number.
        max_records: audit at most this many members, and as many non-members.
        paper_protocol: also choose the threshold on the scored data, as the paper does.
        cache: for `audit_run`, which ties it to one model, recipe and data set.
    """
    if train_reference and (references < 0 or references % 2):
        raise ValueError(f"references is {references}, but they are trained in pairs. Give an even number.")
    if max_records is not None and max_records < 1:
        raise ValueError(f"max_records is {max_records}. Give at least 1, or None for all.")
    inside, outside = as_records(members, "members"), as_records(non_members, "non-members")
    pairs = pair_up(inside.labels, outside.labels, max_records)
    if len(pairs) == 0:
        raise ValueError(
            "No class has both members and non-members, so an attack would only be telling classes apart. "
            "Draw the non-members from the same classes."
        )
    sides = inside.subset(pairs[:, 0]), outside.subset(pairs[:, 1])
    labels, cache = sides[0].labels.repeat(2), cache.within("membership", pairs.tobytes())

    def logits_of(model: nn.Module, attack: Attack | None = None, cache: Cache = NO_CACHE) -> np.ndarray:
        halves = [predict(model, side, attack, cache.within(number)) for number, side in enumerate(sides)]
        return np.stack(halves, axis=1).reshape(pairs.size, -1)

    def reference_log_odds(train: TrainReference, chosen: np.ndarray) -> np.ndarray:
        member_rows = np.setdiff1d(np.arange(len(inside)), pairs[~chosen[:, 0], 0])
        return true_label_log_odds(logits_of(train(member_rows, pairs[chosen[:, 1], 1])), labels)

    logits = logits_of(model)
    adversarial = logits_of(model, attack, cache.within(attack)) if attack else None
    log_odds = [true_label_log_odds(logits_of(reference), labels) for reference in reference_models]
    trained_on = [np.zeros(pairs.size, dtype=bool) for _ in reference_models]
    if train_reference:
        for number in range(references):
            chosen = _reference_half(len(pairs), number)
            log_odds.append(cache.array(f"reference {number}", partial(reference_log_odds, train_reference, chosen)))
            trained_on.append(chosen.ravel())
    scores = attack_scores(
        logits, labels, adversarial, (np.stack(log_odds), np.stack(trained_on)) if log_odds else None
    )
    return grade_attacks(scores, labels, logits.shape[1], paper_protocol=paper_protocol)


def _reference_half(pairs: int, number: int) -> np.ndarray:
    """Which audited records [pairs, 2] a reference model trains on, beside all the members not under audit.

    A fair coin picks one of each pair, so the model sees as many records of each class as the target did, and
    nothing about who is really a member. The next model gets the others.
    """
    heads = np.random.default_rng([1, number // 2]).random(pairs) < 0.5
    return np.column_stack([heads, ~heads]) ^ bool(number % 2)
