"""The settings that follow from the number of records and from one another, where a recipe leaves them out."""

import math
from collections.abc import Mapping
from typing import Any

PRIVATE, ADVERSARIAL = ("dp", "dp-adv"), ("adv", "dp-adv")


def usual_batch_size(settings: Mapping[str, Any], num_records: int) -> int:
    # Private runs want large batches, which drown the noise: 8 √N is about 2,000 at MNIST's size.
    return min(num_records, round(8 * math.sqrt(num_records)) if settings["strategy"] in PRIVATE else 64)


def usual_delta(num_records: int) -> float:
    return min(1e-5, 0.5 / num_records)


def usual_learning_rate(settings: Mapping[str, Any], batch_size: int) -> float:
    if settings["optimizer"] != "sgd":
        return 1e-3
    if settings["strategy"] not in PRIVATE:
        return 0.02
    # A step's length is rate x max_grad_norm, and its noise is in proportion to that over the batch size.
    return 0.2 * min(1.0, batch_size / 256) / settings["max_grad_norm"]


def rate_carries_over(settings: Mapping[str, Any]) -> bool:
    """Whether a rate that was chosen with clipping can train without it, or the other way round.

    SGD's usual rates for the two are a hundred times apart. Adam rescales its gradients, so one rate does for both.
    """
    if settings["learning_rate"] is None or settings["optimizer"] != "sgd":
        return True
    effective = settings["learning_rate"] / (1 - settings["momentum"])
    if settings["strategy"] in PRIVATE:
        return effective * settings["max_grad_norm"] >= 0.2  # a tenth of the usual
    return effective <= 5.001  # 25 times the usual
