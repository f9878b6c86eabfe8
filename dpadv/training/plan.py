"""A recipe applied to the number of records: batch size, steps and the schedule. All of it is public."""

from dataclasses import dataclass
from functools import cached_property

from dpadv.attacks import PGD
from dpadv.training.defaults import usual_batch_size, usual_delta, usual_learning_rate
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
    if recipe.origin.num_records not in (None, num_records):  # scaled to another run's data
        recipe = recipe.replace(**dict.fromkeys(recipe.origin.derived))
    settings = recipe.model_dump()
    batch_size = recipe.batch_size or usual_batch_size(settings, num_records)
    if batch_size > num_records:
        raise ValueError(
            f"batch_size is {batch_size}, but there are only {num_records} training records: "
            "lower it, or leave it out of the recipe to have it scaled to the data"
        )
    learning_rate = recipe.learning_rate or usual_learning_rate(settings, batch_size)
    delta = recipe.delta or usual_delta(num_records)
    filled = recipe.filled(num_records, batch_size=batch_size, learning_rate=learning_rate, delta=delta)
    return Plan(filled, num_records, batch_size, learning_rate, delta)
