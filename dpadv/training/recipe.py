"""`Recipe`: every setting of a run, checked when it is made."""

from __future__ import annotations

import dataclasses
import difflib
import re
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from dpadv.training.recipe_files import merged, read_recipe

if TYPE_CHECKING:
    from dpadv.attacks import PGD
    from dpadv.data import Data

Strategy = Literal["none", "adv", "dp", "dp-adv"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
CUSTOM_MODEL = "custom"  # what a run records as its model when the caller passed in a module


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

        step_size = self.step_size or self.radius * min(1.25, 2.5 / self.steps)
        return PGD(self.radius, step_size, self.steps, norm=self.norm, restarts=self.restarts)


class TrainingAttack(_Settings):
    """How the attack in training differs from the one in evaluation."""

    radius: Distance | None = None
    steps: Count | None = None
    step_size: Distance | None = None
    ramp: Share = 0.0  # the share of the run over which the radius grows from 0


class Recipe(_Settings):
    """Every setting of a run. docs/recipes.md describes each; those left as None are scaled to the data."""

    strategy: Strategy = "dp-adv"

    model: str = "tanh-cnn"
    width: Count = 1
    pixel_threshold: Annotated[float, BeforeValidator(_fraction), Field(gt=0, lt=1)] | None = None
    weights: str | None = None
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

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ValueError(_one_line(error)) from None

    @model_validator(mode="after")
    def _training_attack_is_valid(self) -> Recipe:
        if self.attack.norm == "linf" and (self.training_attack.radius or 0) >= 1:
            raise ValueError('training_attack.radius is 1 or more, which erases the image: write "8/255"')
        return self

    @classmethod
    def load(cls, source: str | Path = "fast", data: Data | str | Path | None = None, **overrides: Any) -> Recipe:
        """A shipped recipe for `data`, a TOML file, or the one that a run's or a study's folder was made with.

        Overrides beat a file's strategy tables, which beat the rest of it.
        """
        label, table = read_recipe(
            source, getattr(data, "source", data), str(overrides.get("strategy", cls().strategy))
        )
        table.setdefault("model", cls().model)
        by_strategy = {strategy: table.pop(strategy, {}) for strategy in STRATEGIES}
        try:
            usual = cls(**table).strategy
            for strategy, changes in by_strategy.items():
                if not isinstance(changes, dict) or "strategy" in changes:
                    raise ValueError(f"{strategy} must be a table of settings other than strategy")
                cls(**merged(table, changes))
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None
        return cls(**merged(merged(table, by_strategy.get(overrides.get("strategy", usual), {})), overrides))

    def replace(self, **changes: Any) -> Recipe:
        """A checked copy with some settings changed. A dict for an attack changes only the keys that it has."""
        return Recipe(**merged(self.model_dump(), changes))

    @property
    def private(self) -> bool:
        return self.strategy in ("dp", "dp-adv")

    @property
    def adversarial(self) -> bool:
        return self.strategy in ("adv", "dp-adv")

    def attack_in_training(self) -> Attack:
        own = self.training_attack.model_dump(exclude={"ramp"}, exclude_none=True)
        step_size = None if own else self.attack.step_size  # it suits only the radius and steps that it came with
        return self.attack.model_copy(update={"step_size": step_size, "restarts": 1, **own})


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
