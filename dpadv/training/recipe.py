"""`Recipe`: every setting of a run, checked when it is made."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from dpadv.training.defaults import ADVERSARIAL, PRIVATE
from dpadv.training.recipe_changes import Settings, changed, dotted_keys
from dpadv.training.recipe_checks import reaches, refuse_conflicts, refuse_unused
from dpadv.training.recipe_files import read_table, run_folder_at
from dpadv.training.recipe_origin import Origin, from_record, from_table, revised

if TYPE_CHECKING:
    from dpadv.attacks import PGD
    from dpadv.data import Data

Strategy = Literal["none", "adv", "dp", "dp-adv"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
CUSTOM_MODEL = "custom"  # what a run records as its model when the caller passed in a module
# Settings with all of these keys were dumped or saved. They describe every strategy, and nobody typed them.
_DUMPED = {"strategy", "weights", "train_only", "batch_norm", "label_epsilon", "multiplicity", "training_attack"}


def _fraction(value: Any) -> Any:
    """TOML cannot divide, and radii are quoted as "8/255"."""
    return float(Fraction(value)) if isinstance(value, str) and re.fullmatch(r"\d+/[1-9]\d*", value) else value


Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Distance = Annotated[float, BeforeValidator(_fraction), Field(gt=0)]


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)


class Attack(_Settings):
    """The PGD attack behind `robust_accuracy`, on images in [0, 1]."""

    radius: Distance = 4 / 255
    steps: Count = 10
    step_size: Distance | None = None
    norm: Literal["linf", "l2"] = "linf"
    restarts: Count = 1

    @model_validator(mode="before")
    @classmethod
    def _from_pgd(cls, value: Any) -> Any:
        if not dataclasses.is_dataclass(value):
            return value
        given = vars(value)
        if given.get("loss") or not given.get("random_start") or given.get("bounds") != (0, 1):
            raise ValueError("a recipe takes PGD with a random start, cross-entropy and bounds (0, 1)")
        return {key: given[key] for key in cls.model_fields}

    @model_validator(mode="after")
    def _leaves_a_picture(self) -> Attack:
        if self.norm == "linf" and self.radius >= 1:
            raise ValueError(f'pixels run from 0 to 1, so a radius of {self.radius:g} erases the image: write "8/255"')
        return self

    def build(self) -> PGD:
        from dpadv.attacks import PGD

        step_size = self.step_size
        if step_size is None or not reaches(self.radius, step_size, self.steps):  # a saved run may hold such a step
            step_size = self.radius * min(1.25, 2.5 / self.steps)
        return PGD(self.radius, step_size, self.steps, norm=self.norm, restarts=self.restarts)


class TrainingAttack(_Settings):
    """How the attack in training differs from the one in evaluation."""

    radius: Distance | None = None
    steps: Count | None = None
    step_size: Distance | None = None
    ramp: Share = 0.0  # the share of the run over which the radius grows from 0


class Recipe(_Settings):
    """Every setting of a run. docs/recipes.md describes each; those left as None are scaled to the data.

    A setting that is unknown, of the wrong type or of no use to the strategy raises a ValueError that names it.

    >>> Recipe(strategy="dp", epsilon=1.0, attack={"radius": "8/255"}).private
    True
    """

    strategy: Strategy = "dp-adv"

    model: str = "tanh-cnn"
    width: Count = 1
    pixel_threshold: Annotated[float, BeforeValidator(_fraction), Field(gt=0, lt=1)] | None = None
    weights: str | None = None
    pretrained_on_others: bool = False
    train_only: Annotated[tuple[str, ...], Field(strict=False)] = ()
    batch_norm: Literal["frozen", "group"] | None = None

    epochs: Count = 20
    batch_size: Count | None = None
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    learning_rate: Positive | None = None
    momentum: Decay = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    decay_share: Share = 0.4
    ema_decay: Decay = 0.0
    precision: Literal["bf16", "fp32"] | None = None

    epsilon: Positive = 3.0
    delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    max_grad_norm: Positive = 0.1
    clipping: Literal["flat", "automatic"] = "flat"
    label_epsilon: Positive | None = None

    crop_padding: Annotated[int, Field(ge=0)] = 0
    flip: bool = False
    multiplicity: Count = 1

    attack: Attack = Attack()
    training_attack: TrainingAttack = TrainingAttack()

    _origin: Origin = PrivateAttr(Origin())

    def __init__(self, /, **settings: Any) -> None:
        written = {} if settings.keys() >= _DUMPED else settings
        if written:
            settings = changed(_defaults(), written, _validated)
            refuse_unused(written, settings["strategy"])
            refuse_conflicts(settings, written)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ValueError(_one_line(error)) from None
        self._origin = Origin(pinned=tuple(sorted(dotted_keys(written))))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and vars(self) == vars(other)  # wherever the settings came from

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    @model_validator(mode="after")
    def _training_attack_is_valid(self) -> Recipe:
        if self.attack.norm == "linf" and (self.training_attack.radius or 0) >= 1:
            raise ValueError('training_attack.radius is 1 or more, which erases the image: write "8/255"')
        return self

    @classmethod
    def load(cls, source: str | Path = "fast", data: Data | str | Path | None = None, **overrides: Any) -> Recipe:
        """A shipped recipe for `data`, a TOML file, or the one that a run's or a study's folder was made with.

        `overrides` are applied as by `replace`, so they beat everything in the file.

        >>> Recipe.load("fast", "digits", strategy="none").learning_rate
        0.05
        """
        if folder := run_folder_at(source, str(overrides.get("strategy", cls().strategy))):
            from dpadv.training.records import read_record  # it imports torch

            return cls.of_record(**read_record(folder).recipe_facts()).replace(**overrides)
        label, table = read_table(source, getattr(data, "source", data))
        try:
            settings, origin = from_table(table, overrides, _defaults(), _validated)
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None
        return cls._made(settings, origin).replace(**overrides)

    @classmethod
    def of_record(cls, settings: Settings, **facts: Any) -> Recipe:
        """The recipe that a run saved. Settings that it predates take their defaults."""
        whole = _validated(_defaults() | settings)
        return cls._made(whole, from_record(whole, _defaults(), _validated, **facts))

    def replace(self, **changes: Any) -> Recipe:
        """A checked copy with some settings changed. A dict for an attack changes only the keys that it has.

        Settings that were chosen to suit the old values follow: step sizes follow the radius and the number of
        steps, the rate follows the optimizer and the clipping bound, and another strategy brings its own settings.

        >>> recipe = Recipe.load("fast", "digits").replace(strategy="adv", attack={"radius": 0.3})
        >>> recipe.learning_rate, recipe.attack.step_size
        (0.05, 0.06)
        """
        return self._made(*revised(self.model_dump(), self._origin, changes, _validated))

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Recipe:
        """As `replace`. Pydantic's own would check nothing, and leave the dependent settings behind."""
        return self.replace(**update or {})

    def filled(self, num_records: int, **values: Any) -> Recipe:
        """A copy with `values` for the settings that were left to be scaled to the data."""
        derived = {key for key in values if getattr(self, key) is None} | set(self._origin.derived)
        origin = dataclasses.replace(self._origin, derived=tuple(sorted(derived)), num_records=num_records)
        return self._made(self.model_dump() | values, origin)

    @classmethod
    def _made(cls, settings: Settings, origin: Origin) -> Recipe:
        recipe = cls(**settings)
        recipe._origin = origin
        return recipe

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def private(self) -> bool:
        return self.strategy in PRIVATE

    @property
    def adversarial(self) -> bool:
        return self.strategy in ADVERSARIAL

    def attack_in_training(self) -> Attack:
        own = self.training_attack.model_dump(exclude={"ramp"}, exclude_none=True)
        step_size = None if own else self.attack.step_size  # it suits only the radius and steps that it came with
        return self.attack.model_copy(update={"step_size": step_size, "restarts": 1, **own})


def _defaults() -> Settings:
    return Recipe().model_dump()


def _validated(whole: Mapping[str, Any]) -> Settings:
    return Recipe(**whole).model_dump()


def _one_line(error: ValidationError) -> str:
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        tables: dict[object, type[BaseModel]] = {("attack",): Attack, ("training_attack",): TrainingAttack}
        known = list(tables.get(first["loc"][:-1], Recipe).model_fields)
        close = difflib.get_close_matches(str(first["loc"][-1]), known, n=1)
        return f"unknown key {key!r}: " + (f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}")
    if first["type"] == "value_error":
        return f"{key}: {first['ctx']['error']}".removeprefix(": ")
    expected = {"model_type": "should be a table", "tuple_type": "should be a list"}.get(first["type"], first["msg"])
    return f"{key} is {first['input']!r}, but {expected.removeprefix('Input ')}"
