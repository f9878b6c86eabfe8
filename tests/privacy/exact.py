"""δ(ε) of Poisson-sampled Gaussian steps without a grid of losses or an FFT, to check the accountant against."""

import math

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import log_ndtr


def inverted_epsilon(history, delta):
    """By inverting the Laplace transform along a line through its saddle point. Needs many sampled steps."""
    z = np.arange(-12, 100, 0.02)
    log_density = -(z**2) / 2 + math.log(0.02 / math.sqrt(2 * math.pi))

    def log_moment(s):
        total = 0
        for noise, rate, steps in history:
            change = rate * np.expm1(z / noise - 0.5 / noise**2)  # the likelihood ratio less 1; its mean is 0
            power = np.multiply.outer(s + 1, np.log1p(change))
            linear = np.multiply.outer(s + 1, change)
            near = (np.expm1(power) - linear) * np.exp(log_density)
            far = np.exp(power + log_density) - (1 + linear) * np.exp(log_density)
            above_one = np.where(power.real < 1, near, far).sum(-1) + 0j
            modulus = np.log1p(2 * above_one.real + np.abs(above_one) ** 2) / 2
            total = total + steps * (modulus + 1j * np.angle(1 + above_one))
        return total - np.log(s * (s + 1))

    def rough_epsilon(log_s):
        s = math.exp(log_s)
        return np.nan_to_num((log_moment(np.array(s)).real + log_s - math.log(delta)) / s, nan=1e300)

    with np.errstate(all="ignore"):
        coarse = min(np.arange(-8, 7, 0.25), key=rough_epsilon)
        saddle = minimize_scalar(rough_epsilon, bounds=(coarse - 0.25, coarse + 0.25), method="bounded")
        real = 0.9 * math.exp(saddle.x)
        s, values = np.zeros(0), np.zeros(0)
        while not len(s) or values[-50:].real.max() > values[0].real - 25:
            assert len(s) < 20_000, "too few steps for the integral to converge"
            block = real * (1 + 1j * (len(s) + 0.5 + np.arange(200)) / 200)
            s, values = np.append(s, block), np.append(values, log_moment(block))

    def excess(epsilon):
        terms = values - s * epsilon
        integral = np.exp(terms - terms[0].real).real.sum() * real / 200 / math.pi
        return terms[0].real + math.log(integral) - math.log(delta)

    high = saddle.fun
    while excess(low := high - 1 / real) < 0:
        high = low
    return brentq(excess, low, high, rtol=1e-13)


def one_step_log_delta(noise, rate, epsilon):
    """In closed form, for a removed record."""
    log_weight = epsilon + math.log(-math.expm1(-epsilon) + rate * math.exp(-epsilon))  # log(e^ε − 1 + q)
    threshold = noise * (log_weight - math.log(rate)) + 0.5 / noise
    present, absent = math.log(rate) + log_ndtr(1 / noise - threshold), log_weight + log_ndtr(-threshold)
    return present + math.log(-math.expm1(absent - present))
