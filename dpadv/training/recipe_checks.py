"""Refusing settings that are valid alone, but that the run would ignore or that defeat one another."""

from collections.abc import Mapping
from typing import Any

from dpadv.training.defaults import ADVERSARIAL, PRIVATE
from dpadv.training.recipe_changes import ATTACK_TABLES, dotted_keys, radius_and_steps

PRIVACY_KEYS = ("epsilon", "delta", "max_grad_norm", "clipping")
_ADAM_RATE_LIMIT = 0.5  # Adam moves each weight by about its rate at every step, and weights are smaller than this


def refuse_unused(written: Mapping[str, Any], strategy: str, remedy: str = "remove it") -> None:
    for key, value in written.items():
        if key in PRIVACY_KEYS and value is not None and strategy not in PRIVATE:
            raise ValueError(
                f"strategy {strategy} gives no privacy, so {key} would have no effect: {remedy}, or use dp or dp-adv"
            )
        if key == "training_attack" and value and strategy not in ADVERSARIAL:
            raise ValueError(
                f"strategy {strategy} trains without an attack, so {key} would have no effect: "
                f"{remedy}, or use adv or dp-adv"
            )


def refuse_conflicts(settings: Mapping[str, Any], written: Mapping[str, Any]) -> None:
    """Check the whole recipe `settings`, as far as `written` had a part in it."""
    keys = dotted_keys(written)
    for table in ATTACK_TABLES:
        (radius, steps), step_size = radius_and_steps(settings, table), settings[table]["step_size"]
        if keys & {table, f"{table}.step_size"} and step_size and not reaches(radius, step_size, steps):
            raise ValueError(
                f"{table}: {steps} steps of {step_size:g} cannot reach the radius of {radius:g}, so the model would "
                "look more robust than it is: leave step_size out to have it follow the radius, or raise it"
            )
    rate = settings["learning_rate"]
    if keys & {"optimizer", "learning_rate"} and settings["optimizer"] != "sgd" and (rate or 0) >= _ADAM_RATE_LIMIT:
        raise ValueError(
            f"learning_rate {rate:g} is a rate for SGD, and {settings['optimizer']} would learn nothing at it: "
            "leave it out to get 0.001, or lower it"
        )


def reaches(radius: float, step_size: float, steps: int) -> bool:
    return step_size * steps >= radius * (1 - 1e-9)
