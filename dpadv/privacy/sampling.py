"""Which records go into a batch."""

from __future__ import annotations

import itertools
import math

import numpy as np
import torch

from dpadv.privacy.randomness import secret_uniforms, subkey


def poisson_sample(key: bytes, num_records: int, sample_rate: float) -> torch.Tensor:
    """Ascending indices of a sample that holds each record independently with probability `sample_rate`.

    It draws the geometric gaps between chosen records, so the cost follows the batch, not the data set.
    """
    if not 0 < sample_rate <= 1:
        raise ValueError(f"sample_rate is {sample_rate}, but a probability of inclusion must lie in (0, 1].")
    if sample_rate == 1:
        return torch.arange(num_records)
    draws = math.ceil(1.1 * num_records * sample_rate) + 16
    chosen, last = [], -1.0
    for part in itertools.count():
        uniforms = secret_uniforms(subkey(key, "gaps", part), draws)
        positions = last + np.cumsum(np.floor(np.log1p(-uniforms) / math.log1p(-sample_rate)) + 1)
        chosen.append(positions[positions < num_records])
        last = positions[-1]
        if last >= num_records:
            break
    return torch.from_numpy(np.concatenate(chosen).astype(np.int64))


def secret_permutation(key: bytes, n: int) -> torch.Tensor:
    return torch.from_numpy(np.argsort(secret_uniforms(key, n)))
