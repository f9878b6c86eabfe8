"""A recipe applied to the number of records: batch size, steps and the schedule. All of it is public."""

import math
from dataclasses import dataclass
from functools import cached_property

from dpadv.attacks import PGD
from dpadv.training.recipe import Recipe


@dataclass(frozen=True)
class Plan:
    recipe: Recipe  # with the three settings below filled in
    num_records: int
    batch_size: int
    learning_rate: float
    delta: float

    @property
    def sample_rate(self) -> float:
        return self.batch_size / self.num_records

    @property
    def steps_per_epoch(self) -> int:
        return round(self.num_records / self.batch_size)

    @property
    def steps(self) -> int:
        return self.recipe.epochs * self.steps_per_epoch

    @cached_property
    def training_attack(self) -> PGD:
        return self.recipe.attack_in_training().build()

    def learning_rate_at(self, step: int) -> float:
        """Constant, then falling in a straight line over the last `decay_share` of the run."""
        return self.learning_rate * min(1.0, (self.steps - step) / max(1.0, self.recipe.decay_share * self.steps))

    def radius_share_at(self, step: int) -> float:
        ramp = self.recipe.training_attack.ramp if self.recipe.adversarial else 0.0
        return min(1.0, (step + 1) / max(1.0, ramp * self.steps))


def make_plan(recipe: Recipe, num_records: int) -> Plan:
    # Private runs want large batches, which drown the noise: 8 √N is about 2,000 at MNIST's size.
    batch_size = recipe.batch_size or min(num_records, round(8 * math.sqrt(num_records)) if recipe.private else 64)
    if batch_size > num_records:
        raise ValueError(
            f"batch_size is {batch_size}, but there are only {num_records} training records: "
            "lower it, or leave it out of the recipe to have it scaled to the data"
        )
    learning_rate = recipe.learning_rate or _usual_learning_rate(recipe, batch_size)
    delta = recipe.delta or min(1e-5, 0.5 / num_records)
    filled = recipe.replace(batch_size=batch_size, learning_rate=learning_rate, delta=delta)
    return Plan(filled, num_records, batch_size, learning_rate, delta)


def _usual_learning_rate(recipe: Recipe, batch_size: int) -> float:
    if recipe.optimizer != "sgd":
        return 1e-3
    if not recipe.private:
        return 0.02
    # A step's length is rate x max_grad_norm, and its noise is in proportion to that over the batch size.
    return 0.2 * min(1.0, batch_size / 256) / recipe.max_grad_norm
