"""ε of many steps, by Rényi differential privacy (Mironov, Talwar and Zhang, 2019).

dp-accounting sums a step's moment, which is 1 plus very little, so at small sample rates the part that
matters is rounded away, and it may report ε = 0. Here the whole orders sum only the part above 1.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np
from scipy.special import gammaln, xlog1py

_WHOLE_ORDERS = np.array([*range(2, 64), 128, 256, 512, 1024])
_FRACTIONAL_ORDERS = np.array([1 + tenths / 10 for tenths in range(1, 100) if tenths % 10])
_SERIES_ERROR = 1e-11  # dp-accounting stops a fractional order's series at terms of e^-30, about 1e-13
_MAX_SERIES = 2000  # each takes up to 10 ms

Counts = Mapping[tuple[float, float], int]  # steps at each (noise_multiplier, sample_rate)


def renyi_epsilon(counts: Counts, delta: float, *, fractional: bool = True) -> float:
    """An upper bound on ε at the best order. Without `fractional` it is quicker, and a little looser."""
    with np.errstate(all="ignore"):
        divergences = sum(float(steps) * _whole_order_divergences(*kind) for kind, steps in counts.items())
        epsilons = _epsilons(_WHOLE_ORDERS, np.asarray(divergences), delta)
    distance = np.abs(_FRACTIONAL_ORDERS - _WHOLE_ORDERS[epsilons.argmin()])
    nearest = np.argsort(distance)[: min(np.count_nonzero(distance < 1), _MAX_SERIES // len(counts))]
    if fractional and len(nearest):
        orders = tuple(_FRACTIONAL_ORDERS[nearest].tolist())
        divergences = sum(float(steps) * _fractional_divergences(*kind, orders) for kind, steps in counts.items())
        epsilons = np.append(epsilons, _epsilons(np.array(orders), np.asarray(divergences), delta))
    return max(0.0, float(np.nanmin(epsilons)))


def _epsilons(orders: np.ndarray, divergences: np.ndarray, delta: float) -> np.ndarray:
    """Proposition 12 of Canonne, Kamath and Steinke (2020). The margin covers the rounding of the sums."""
    return divergences * (1 + 1e-10) + np.log1p(-1 / orders) - (math.log(delta) + np.log(orders)) / (orders - 1)


@functools.lru_cache(maxsize=1024)
def _whole_order_divergences(noise: float, rate: float) -> np.ndarray:
    order = np.repeat(_WHOLE_ORDERS, _WHOLE_ORDERS - 1)
    drawn = np.concatenate([np.arange(2, whole + 1) for whole in _WHOLE_ORDERS])
    exponent = drawn * (drawn - 1) / 2 / noise**2
    choices = gammaln(order + 1) - gammaln(drawn + 1) - gammaln(order - drawn + 1)
    terms = choices + drawn * math.log(rate) + xlog1py(order - drawn, -rate) + exponent + np.log(-np.expm1(-exponent))
    return np.logaddexp(0, np.logaddexp.reduceat(terms, np.flatnonzero(drawn == 2))) / (_WHOLE_ORDERS - 1)


@functools.lru_cache(maxsize=1024)
def _fractional_divergences(noise: float, rate: float, orders: tuple[float, ...]) -> np.ndarray:
    import dp_accounting as dp

    ledger = dp.rdp.RdpAccountant(orders)
    with np.errstate(all="ignore"):
        ledger.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)))
    return ledger.rdp + _SERIES_ERROR / (np.array(orders) - 1)
