"""Per-example clipping. A `Clipping` carries its own sensitivity, so the noise cannot drift from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dpadv.gradients import ExampleGradients
from dpadv_kernels import clip_factors

AUTOMATIC_STABILITY = 0.01


@dataclass(frozen=True)
class Clipping:
    """Scales each example's gradient to norm at most `max_grad_norm`.

    A tuple gives one bound for each parameter. `automatic` scales by C / (norm + 0.01) in place of
    min(1, C / norm). An example with a non-finite gradient anywhere contributes nothing.
    """

    max_grad_norm: float | tuple[float, ...]
    automatic: bool = False

    def __post_init__(self) -> None:
        if not self._bounds or not all(0 < bound < math.inf for bound in self._bounds):
            raise ValueError(f"max_grad_norm is {self.max_grad_norm}, but a bound must be positive and finite.")

    @property
    def _bounds(self) -> tuple[float, ...]:
        return self.max_grad_norm if isinstance(self.max_grad_norm, tuple) else (self.max_grad_norm,)

    @property
    def sensitivity(self) -> float:
        """The most that one example can move the sum, in L2 norm over all parameters."""
        return math.hypot(*self._bounds)

    def add(
        self, grads: ExampleGradients, params: Sequence[Tensor], sums: Sequence[Tensor], is_record: Tensor | None = None
    ) -> Tensor:
        """Add the clipped gradients of `params` to `sums`. Returns the squared norms, [B], which are private.

        Rows where `is_record` is False are padding. Their norm counts as infinite, so they add exactly nothing.
        """
        sq_norms = grads.sq_norms(params)  # [P, B]
        total = sq_norms.sum(0) if is_record is None else torch.where(is_record, sq_norms.sum(0), math.inf)
        stability = AUTOMATIC_STABILITY if self.automatic else None
        if not isinstance(self.max_grad_norm, tuple):
            factors = clip_factors(total, self.max_grad_norm, stability).expand_as(sq_norms)
        elif len(self.max_grad_norm) == len(params):
            bounds = torch.tensor(self.max_grad_norm, dtype=total.dtype).to(total.device, non_blocking=True)[:, None]
            factors = clip_factors(torch.where(total.isfinite(), sq_norms, math.inf), bounds, stability)
        else:
            raise ValueError(
                f"max_grad_norm has {len(self.max_grad_norm)} bounds, but {len(params)} parameters are being "
                "trained. Per-layer clipping needs one bound for each, in the optimizer's order."
            )
        grads.add_weighted(params, factors, sums)
        return total


def zero_sum(param: Tensor) -> Tensor:
    """An accumulator for `param`, in float32 or wider: rounding a sum to 16 bits would break the bound."""
    return torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))
