"""The privacy loss distribution of one Poisson-sampled Gaussian step, on a grid.

A step's output is N(0, σ²) without the record, and a mixture that is N(1, σ²) with probability q with it.
The mass between two grid points is shared between them so that both distributions keep their totals
(Doroshenko et al., "Connect the Dots", 2022), which can only raise δ. Masses are held as logarithms, so
that a tail of 1e-300 is as exact as the bulk.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

ROUNDING = 2.0**-50  # eight times the relative error of one float64 operation


@dataclass(frozen=True)
class StepLoss:
    """The loss is `(first + i) * spacing` with probability at most `exp(log_mass[i])`."""

    first: int
    spacing: float
    log_mass: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return (self.first + np.arange(len(self.log_mass))) * self.spacing


def loss_range(noise: float, rate: float, log_tail: float) -> tuple[float, float]:
    """The lowest and the highest loss, but for a probability of `exp(log_tail)` on either side."""
    unsampled = -ndtri_exp(log_tail - math.log(2))
    sampled = -ndtri_exp(min(log_tail - math.log(rate), 0) - math.log(2))
    outputs = np.array([-noise * unsampled, max(noise * unsampled, 1 + noise * sampled)])
    low, high = _loss((outputs - 0.5) / noise**2, rate)
    return float(low), float(high)


def step_losses(noise: float, rate: float, spacing: float, log_tail: float) -> tuple[StepLoss, StepLoss]:
    """The loss when the record is removed, and when it is added. Each leaves out at most `exp(log_tail)`."""
    low, high = loss_range(noise, rate, log_tail)
    first, last = math.floor(low / spacing), math.floor(high / spacing) + 1
    grid = np.arange(first, last + 1) * spacing
    edges = np.concatenate([[-np.inf], _log_ratio(grid, rate) * noise + 0.5 / noise, [np.inf]])  # in units of σ
    (absent, absent_error), (present, present_error) = _log_masses(edges), _log_masses(edges - 1 / noise)
    mixture = np.logaddexp(np.log1p(-rate) + absent + absent_error, math.log(rate) + present + present_error)

    ratio, error = (present - absent)[1:-1], (present_error + absent_error)[1:-1]
    removed = _share_out(mixture[:-1], _loss(ratio + error, rate) - grid[:-1], spacing)
    added = _share_out((absent + absent_error)[:0:-1], (grid[1:] - _loss(ratio - error, rate))[::-1], spacing)
    return StepLoss(first, spacing, removed), StepLoss(-last, spacing, added)


def _share_out(log_mass: np.ndarray, offset: np.ndarray, spacing: float) -> np.ndarray:
    """Grid masses from the mass below each grid point. A cell's mean loss lies `offset` above its lower end."""
    upward = np.clip(np.nan_to_num(np.expm1(-offset) / math.expm1(-spacing), nan=1.0), 0, 1)
    from_below = log_mass + np.log(np.append(1.0, upward))
    from_above = np.append(log_mass[1:] + np.log1p(-upward), -np.inf)
    return np.logaddexp(from_below, from_above)


def _log_masses(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of the standard normal's mass between neighbouring edges, and a bound on its rounding error."""
    upper_half = edges[:-1] > 0  # mirrored, because a CDF near 1 has lost the digits of the tail
    outer = log_ndtr(np.where(upper_half, -edges[:-1], edges[1:]))
    inner = log_ndtr(np.where(upper_half, -edges[1:], edges[:-1]))
    share = np.maximum(np.nan_to_num(-np.expm1(inner - outer)), ROUNDING)
    # Capped at a probability of 1, which is a bound however little of the difference survives.
    error = np.minimum(ROUNDING * (1 - outer) / share, -outer - np.log(share))
    return outer + np.log(share), np.where(np.isfinite(outer), error, 0.0)


def _loss(log_ratio: np.ndarray, rate: float) -> np.ndarray:
    """log(1 − q + q r), where r is how much likelier the output is with the record in the batch."""
    change = rate * np.expm1(log_ratio)
    far = np.logaddexp(np.log1p(-rate), math.log(rate) + log_ratio)
    return np.where(np.abs(change) < 0.5, np.log1p(change), far)


def _log_ratio(loss: np.ndarray, rate: float) -> np.ndarray:
    """The inverse of `_loss`, and −∞ for a loss too low to occur."""
    change = np.expm1(loss) / rate
    far = loss + np.log(-np.expm1(np.log1p(-rate) - loss)) - math.log(rate)
    found = np.where(np.abs(change) < 0.5, np.log1p(change), far)
    return np.where(np.isnan(found), -np.inf, found)
