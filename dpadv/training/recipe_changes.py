"""Changing a recipe's settings, along with those that were chosen to suit the old values."""

from collections.abc import Callable, Collection, Mapping
from fractions import Fraction
from typing import Any

from dpadv.training.defaults import PRIVATE

Settings = dict[str, Any]
ATTACK_TABLES = ("attack", "training_attack")


def changed(
    old: Settings, changes: Mapping[str, Any], validated: Callable[[Settings], Settings], pinned: Collection[str] = ()
) -> Settings:
    """The whole recipe `old` with `changes` laid over it, table by table.

    `pinned` names the settings that the user chose for themselves, which do not follow the others.
    """
    new, reaches = dict(old), {}
    for key, value in changes.items():
        if key in ATTACK_TABLES and isinstance(value, dict):
            reaches[key] = _reach_in(key, value)
            value = old[key] | {name: each for name, each in value.items() if name != "reach"}
        new[key] = value
    new, given = validated(new), dotted_keys(changes)

    def follows(key: str) -> bool:
        return key not in given and not (key.partition(".")[0] in given and "." in key)

    if new["model"] != old["model"] and follows("pixel_threshold"):
        new["pixel_threshold"] = None  # it is the first layer of the model that is being replaced
    if old["weights"] not in (None, new["weights"]) and follows("pretrained_on_others"):
        new["pretrained_on_others"] = False  # it was said of the old weights
    if new["learning_rate"] is not None and follows("learning_rate"):
        new["learning_rate"] = _rate_after(old, new, pinned)

    radius = "training_attack.radius"
    if new["training_attack"]["radius"] is not None and follows(radius) and not {radius, "training_attack"} & {*pinned}:
        ratio = _exact(new["attack"]["radius"]) / _exact(old["attack"]["radius"])
        if ratio != 1:
            new["training_attack"]["radius"] = float(_exact(old["training_attack"]["radius"]) * ratio)
    for table in ATTACK_TABLES:
        reach = reaches.get(table)
        moved = _one_radius(new, table) != _one_radius(old, table)
        if reach is None and moved and new[table]["step_size"] is not None and follows(f"{table}.step_size"):
            reach = _exact(old[table]["step_size"]) / _one_radius(old, table)
        if reach is not None:
            new[table]["step_size"] = float(reach * _one_radius(new, table))
    return validated(new)


def dotted_keys(changes: Mapping[str, Any]) -> set[str]:
    """Such as "epochs" and "attack.radius". An attack that is given as an object is just "attack"."""
    tables = {key: value for key, value in changes.items() if isinstance(value, dict)}
    return {*(changes.keys() - tables.keys()), *(f"{key}.{name}" for key, table in tables.items() for name in table)}


def radius_and_steps(settings: Mapping[str, Any], table: str) -> tuple[float, int]:
    own, evaluation = settings[table], settings["attack"]
    return own["radius"] or evaluation["radius"], own["steps"] or evaluation["steps"]


def _rate_after(old: Settings, new: Settings, pinned: Collection[str]) -> float | None:
    rate, chosen = new["learning_rate"], "learning_rate" in pinned
    if (old["optimizer"] == "sgd") != (new["optimizer"] == "sgd"):
        return rate if chosen and "optimizer" not in pinned else None
    if new["optimizer"] == "sgd" and new["strategy"] in PRIVATE and not chosen:
        return rate * (old["max_grad_norm"] / new["max_grad_norm"])  # a clipped step keeps its length
    return rate


def _reach_in(name: str, table: Mapping[str, Any]) -> Fraction | None:
    """How many radii the attack's steps add up to, if the table says."""
    if (reach := table.get("reach")) is None:
        return None
    if type(reach) not in (int, float) or not 1 <= reach < 1e6:
        raise ValueError(f"{name}.reach is {reach!r}, but should be a number of radii, at least 1")
    if table.get("step_size") is not None:
        raise ValueError(f"{name} has both reach and step_size, which set the same thing: remove one")
    return _exact(reach)


def _one_radius(settings: Settings, table: str) -> Fraction:
    """The step size at which the attack's steps add up to its radius."""
    radius, steps = radius_and_steps(settings, table)
    return _exact(radius) / steps


def _exact(value: float) -> Fraction:
    """The fraction that was typed, so that a quarter of 8/255 is the very number 2/255."""
    simple = Fraction(value).limit_denominator(10**6)
    return simple if float(simple) == value else Fraction(value)
