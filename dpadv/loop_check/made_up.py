"""Made-up records, in styles that between them bring out each way of depending on other rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FAR = 1000.0
_DIRECTIONS = 3
_SPECIAL_SHARE = 0.3


@dataclass(frozen=True)
class Style:
    """How floats are drawn. Integers always come from the batch's own values, with 0 and 1."""

    floats: str  # "own": the batch's values; "unit": inside (0, 1), which every loss accepts; "wild": heavy tails
    far_others: bool = False  # in the second batch, the other records are larger than any that is kept
    special: tuple[float, ...] = ()  # values to sprinkle in, such as NaN or a label that is masked


@dataclass(frozen=True)
class Lineup:
    """A made-up batch of `rows`: the records that are compared, at `kept`, and others drawn from `others`."""

    style: Style
    rows: int
    kept: tuple[int, ...]
    others: int = 0
    seed: int = 0

    def values(self, sample: Any, row_shape: Sequence[int], key: int) -> Any:
        """[rows, *row_shape] for one part of the batch, of which `sample` has some real values."""
        kept, others = (torch.Generator().manual_seed(hash((key, self.seed, who)) % 2**32) for who in (-7, self.others))
        if not isinstance(sample, Tensor):
            picks = torch.randint(len(sample), (self.rows,), generator=others)
            picks[list(self.kept)] = torch.randint(len(sample), (len(self.kept),), generator=kept)
            return sample[picks.numpy()] if isinstance(sample, np.ndarray) else [sample[pick] for pick in picks]
        # The others differ as much as they can: in the first batch none has a special value, and in the second all do.
        second = self.others > 0
        made = self._draw(
            sample, (self.rows, *row_shape), others, self.style.far_others and second, slice(None if second else 0)
        )
        made[list(self.kept)] = self._draw(
            sample, (len(self.kept), *row_shape), kept, False, slice(self.seed.bit_count() % 2, None, 2)
        )
        return made

    def _draw(
        self, sample: Tensor, shape: tuple[int, ...], generator: torch.Generator, far: bool, special_rows: slice
    ) -> Tensor:
        style, dtype = self.style, widest(sample.dtype)

        def uniform() -> Tensor:
            return torch.rand(shape, generator=generator, dtype=torch.float64)

        def among(values: Tensor) -> Tensor:
            return values[torch.randint(len(values), shape, generator=generator)].to(dtype)

        if dtype.is_floating_point and style.floats == "unit":
            made = 0.05 + uniform() * (0.9 if far or not style.far_others else 0.3)
        elif dtype.is_floating_point and style.floats == "wild":
            made = torch.tan(0.99 * math.pi * (uniform() - 0.5)) * (_FAR if far else 1)
        else:
            own = sample.detach().to("cpu", torch.float64).flatten()
            pool = torch.cat([own[own.isfinite()], torch.tensor([0.0, 1.0], dtype=torch.float64)]).unique()
            made = among(pool if far or not style.far_others else pool[: max(2, len(pool) // 2)])
        special = [each for each in style.special if dtype.is_floating_point or (dtype.is_signed and each % 1 == 0)]
        if not special:
            return made.to(dtype)
        in_row = torch.zeros(shape[:1] + (1,) * (len(shape) - 1), dtype=torch.bool)
        in_row[special_rows] = True
        chosen = in_row & (uniform() < (_SPECIAL_SHARE if len(shape) > 1 else 1))
        return torch.where(chosen, among(torch.tensor(special, dtype=torch.float64)), made.to(dtype))


def widest(dtype: torch.dtype) -> torch.dtype:
    """Probes run in float64, where rounding is too small to be taken for a dependence."""
    return torch.float64 if dtype.is_floating_point else dtype


def stand_in(inputs: Sequence[Tensor], shape: Sequence[int], key: int, style: Style) -> Tensor:
    """In place of a model: [rows, *shape], a smooth function of each row of the `inputs`, which are [rows, n]."""
    generator = torch.Generator().manual_seed(key)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32).double()

    # Several, or every input gradient would lie on one line, and an attack's momentum could cancel to rounding noise.
    summary: Any = sum(rows @ normal(rows.shape[1], _DIRECTIONS) / math.sqrt(rows.shape[1] or 1) for rows in inputs)
    count = math.prod(shape)
    wave = torch.sin(summary.asinh() @ (2 * normal(_DIRECTIONS, count)) + 3 * normal(count))
    if style.floats != "wild":
        return (0.5 + 0.45 * wave).reshape(len(wave), *shape)
    growth = (1 + summary.square().mean(1, keepdim=True)) ** 0.25  # so that a far-out record has a far-out loss
    return (growth * torch.tan(0.9 * (0.9999 * wave).asin())).reshape(len(wave), *shape)
