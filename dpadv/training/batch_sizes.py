"""How a step's sample is cut into physical batches, and what those are padded to."""

import math
from dataclasses import dataclass

from torch import Tensor

from dpadv.training.plan import Plan

_DEVIATIONS = 2.5  # room above the expected batch size: under 1% of Poisson samples need one more physical batch
_ROW_MULTIPLE = 8
_MOST_SHAPES = 12


@dataclass(frozen=True)
class BatchSizes:
    """Physical batches hold at most `largest` records, and are padded to a multiple of `unit` if there is one."""

    largest: int
    unit: int | None = None

    @classmethod
    def for_run(cls, plan: Plan, limit: int, num_ranks: int, one_shape: bool) -> "BatchSizes":
        """From public values alone. Poisson samples are padded, so that a few recordings serve them all.

        With `one_shape` every physical batch has the same size. Libraries choose their kernels by size, and where those
        round coarsely, one more record would otherwise change the gradients of all the others.
        """
        if not plan.recipe.private:
            return cls(limit)
        most = (plan.batch_size + _DEVIATIONS * math.sqrt(plan.batch_size * (1 - plan.sample_rate))) / num_ranks
        even = math.ceil(most / math.ceil(most / limit))
        largest = min(limit, _rounded_up(even, _ROW_MULTIPLE), math.ceil(plan.num_records / num_ranks))
        return cls(largest, largest if one_shape else _rounded_up(math.ceil(largest / _MOST_SHAPES), _ROW_MULTIPLE))

    def split(self, indices: Tensor) -> tuple[Tensor, ...]:
        if not len(indices):
            return ()
        return (
            indices.split(self.largest) if self.unit else indices.tensor_split(math.ceil(len(indices) / self.largest))
        )

    def padded(self, records: int) -> int:
        return min(self.largest, _rounded_up(records, self.unit or 1))


def _rounded_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
