"""ε of many steps, by convolving their privacy loss distributions.

An FFT's rounding is about 1e-16 of the largest probability, and composing multiplies it by the number of
steps, so it would swamp a small δ. Each probability is therefore first multiplied by e^(tilt × loss), which
commutes with convolution and makes the losses near ε the largest entries. What rounding and trimming can
still have lost is added up, and charged to δ.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import fft
from scipy.optimize import brentq, minimize_scalar

from dpadv.privacy.losses import ROUNDING, StepLoss, loss_range, step_losses

_TAIL_SHARE = 1e-7  # of δ, for the losses beyond the ends of the grid
_MAX_POINTS = 2**17  # in one distribution
_MAX_TOTAL_POINTS = 2**19  # in all the distinct steps of a schedule
_MAX_CONVOLVED_STEPS = 10**13  # past this, the allowance for rounding outweighs the distribution

Steps = list[tuple[StepLoss, int]]  # each distinct step, and how often it is taken


def composed_epsilon(counts: Mapping[tuple[float, float], int], delta: float) -> float:
    """An upper bound on ε, from the number of steps at each (noise_multiplier, sample_rate)."""
    sampled = {kind: steps for kind, steps in counts.items() if kind[1] < 1}
    if precision := sum(steps / noise**2 for (noise, rate), steps in counts.items() if rate == 1):
        sampled[precision**-0.5, 1.0] = 1  # full batches add up to one Gaussian step
    log_tail = math.log(delta) + math.log(_TAIL_SHARE) - math.log(sum(sampled.values()))
    log_delta = math.log(delta) + math.log1p(-_TAIL_SHARE)
    with np.errstate(all="ignore"):  # the log of a zero mass is meant
        spans = [high - low for low, high in (loss_range(*kind, log_tail) for kind in sampled)]
        spacing = max(_wanted_spacing(list(counts)), max(spans) / _MAX_POINTS, sum(spans) / _MAX_TOTAL_POINTS)
        directions = zip(*(step_losses(*kind, spacing, log_tail) for kind in sampled), strict=True)
        epsilon = 0.0
        for losses in directions:
            epsilon = _one_direction(list(zip(losses, sampled.values(), strict=True)), log_delta, epsilon)
    return epsilon * (1 + 1e-10)  # covers the rounding of the losses themselves, and the root finder's tolerance


def _wanted_spacing(kinds: list[tuple[float, float]]) -> float:
    """The grid of the privacy loss. Any grid gives an upper bound; this one is tight and still quick."""
    # A tenth of one step's standard deviation inflates the composed variance by about 0.2%.
    spread = min(rate * math.sqrt(math.expm1(min(noise**-2, 1.0))) for noise, rate in kinds)
    # The loss that 10σ of noise can reach, which sets how many points the grid has.
    reach = max(math.log1p(rate * math.expm1(min((0.5 + 10 * noise) / noise**2, 700))) for noise, rate in kinds)
    quick = max(reach, *(noise**-2 for noise, _ in kinds)) / 5e4
    return max(min(spread / 10, 1e-2), min(quick, spread / 4))


def _one_direction(steps: Steps, log_delta: float, at_least: float) -> float:
    """ε for an added or for a removed record, or `at_least` if that is more."""
    points = [(loss.values, loss.log_mass, count) for loss, count in steps]

    def log_moment(tilt: float) -> float:
        """δ(ε) is at most exp(this − tilt × ε): Chernoff's bound."""
        total = sum(count * _normalised(log_mass + tilt * values)[1] for values, log_mass, count in points)
        return total + _log_peak(tilt)

    def best_tilt(cost: Callable[[float], float]) -> float:
        widest = sum(count * np.abs(values).max() for values, _, count in points)
        bounds = math.log(1e-3 / widest), math.log(10 / steps[0][0].spacing)
        found = minimize_scalar(lambda x: cost(math.exp(x)), bounds=bounds, method="bounded", options={"xatol": 0.05})
        return math.exp(found.x)

    tilt = best_tilt(lambda tilt: (log_moment(tilt) - log_delta) / tilt)
    epsilon = (log_moment(tilt) - log_delta) / tilt
    for _ in range(3 if sum(count for _, count in steps) <= _MAX_CONVOLVED_STEPS else 0):
        if epsilon <= at_least:
            break
        total, before = _compose(steps, tilt), epsilon
        epsilon = total.epsilon(log_delta, at_least, before)
        if total.log_allowance(epsilon) < log_delta - 7 or epsilon > 0.999 * before:
            break
        # With heavy tails Chernoff's bound lies far above ε, and so did the tilt's aim. Aim again.
        tilt = best_tilt(functools.partial(lambda aim, tilt: log_moment(tilt) - tilt * aim, epsilon))
    return math.inf if math.isnan(epsilon) else max(at_least, epsilon)


@dataclass(frozen=True)
class _Tilted:
    """The loss `(first + i) * spacing` has probability `weights[i] * exp(log_scale - tilt * loss)`.

    The weights add up to about 1. The exact ones exceed them by at most `lost` in all, at unknown losses.
    """

    first: int
    spacing: float
    tilt: float
    weights: np.ndarray
    log_scale: float
    lost: float

    def __mul__(self, other: "_Tilted") -> "_Tilted":
        """The distribution of the sum of two losses."""
        if self.spacing != other.spacing:
            return self.coarser() * other if self.spacing < other.spacing else self * other.coarser()
        length = len(self.weights) + len(other.weights) - 1
        size = fft.next_fast_len(length, real=True)
        spectrum = fft.rfft(self.weights, size)
        spectrum *= spectrum if other is self else fft.rfft(other.weights, size)
        weights = np.maximum(fft.irfft(spectrum, size)[:length], 0)
        # Higham, "Accuracy and Stability of Numerical Algorithms", section 24.1, bounds the error's L2 norm.
        norms = float(np.linalg.norm(self.weights) + np.linalg.norm(other.weights))
        rounding = ROUNDING * math.log2(size + 1) * math.sqrt(size) * norms
        lost = self.lost + other.lost + self.lost * other.lost + rounding
        first, log_scale = self.first + other.first, self.log_scale + other.log_scale
        return _Tilted(first, self.spacing, self.tilt, weights, log_scale, lost).trimmed(rounding / 16)

    def trimmed(self, weight: float) -> "_Tilted":
        """Without the tails that weigh less than `weight` each."""
        start = int(np.searchsorted(np.cumsum(self.weights), weight))
        stop = len(self.weights) - int(np.searchsorted(np.cumsum(self.weights[::-1]), weight))
        kept = self.weights[start : max(stop, start + 1)]
        return _Tilted(self.first + start, self.spacing, self.tilt, kept, self.log_scale, self.lost + 2 * weight)

    def coarser(self) -> "_Tilted":
        """On every second grid point. The others are shared out as in `losses.py`, which can only raise δ."""
        before = self.first % 2
        padded = np.pad(self.weights, (before, (before + len(self.weights) + 1) % 2))
        upward, gain = 1 / (1 + math.exp(-self.spacing)), np.exp(self.tilt * self.spacing)
        up, down = upward * gain, (1 - upward) / gain
        weights = padded[::2].copy()
        weights[1:] += up * padded[1::2]
        weights[:-1] += down * padded[1::2]
        total = weights.sum()
        lost = float(self.lost * max(1, up + down) / total + ROUNDING)
        return _Tilted(
            self.first // 2, 2 * self.spacing, self.tilt, weights / total, self.log_scale + math.log(total), lost
        )

    def within(self, points: int) -> "_Tilted":
        return self if len(self.weights) <= points else self.coarser().within(points)

    def log_allowance(self, epsilon: float) -> float:
        """The most that the lost weight can add to δ."""
        return self.log_scale - self.tilt * epsilon + math.log(self.lost) + _log_peak(self.tilt)

    def epsilon(self, log_delta: float, low: float, high: float) -> float:
        """The smallest ε between `low` and `high` that reaches δ, or else `high`."""
        losses = (float(self.first) + np.arange(len(self.weights))) * self.spacing

        def excess(epsilon: float) -> float:
            start = np.searchsorted(losses, epsilon)
            beyond = losses[start:] - epsilon
            weight = self.weights[start:] @ (np.exp(-self.tilt * beyond) * -np.expm1(-beyond))
            counted = self.log_scale - self.tilt * epsilon + np.log(weight)
            return float(np.logaddexp(counted, self.log_allowance(epsilon))) - log_delta

        if not excess(high) < 0:
            return high
        return low if excess(low) <= 0 else brentq(excess, low, high, xtol=1e-14 * high, rtol=1e-12) + 1e-14 * high


def _compose(steps: Steps, tilt: float) -> _Tilted:
    """All the steps, by repeated squaring. The grid widens with the sum, so memory does not grow with the count."""
    parts = []
    for loss, count in steps:
        points = max(2 * len(loss.log_mass), min(_MAX_POINTS, _MAX_TOTAL_POINTS // len(steps)))
        weights, log_scale = _normalised(loss.log_mass + tilt * loss.values)
        power = one = _Tilted(loss.first, loss.spacing, tilt, weights, log_scale, 0.0).trimmed(ROUNDING)
        for bit in f"{count:b}"[1:]:
            power = (power * power).within(points)
            if bit == "1":
                while one.spacing < power.spacing:
                    one = one.coarser()
                power = (power * one).within(points)
        parts.append(power)
    parts.sort(key=lambda part: part.spacing)
    while len(parts) > 1:  # in pairs, so that most convolutions are short
        parts = [*parts[2:], (parts[0] * parts[1]).within(_MAX_POINTS)]
    return parts[0]


def _normalised(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights that add up to 1, and the log of their former sum, rounded up."""
    top = float(log_weights.max())
    weights = np.exp(log_weights - top)
    total = float(weights.sum())
    return weights / total, top + math.log(total) + ROUNDING * (4 + abs(top))


def _log_peak(tilt: float) -> float:
    """The log of the maximum over t of e^(−tilt × t) (1 − e^−t): the most that a unit of weight adds to δ."""
    return -tilt * math.log1p(1 / tilt) - math.log1p(tilt)
