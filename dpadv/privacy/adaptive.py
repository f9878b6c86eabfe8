"""A clipping bound that tracks a quantile of the norms (Andrew, Thakkar, McMahan and Ramaswamy, 2021)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import dpadv_kernels as kernels


@dataclass(frozen=True)
class AdaptiveBound:
    """Each record votes +½ if it was not clipped and −½ if it was, and the votes are released with noise.

    The gradient gets more noise to pay for that, so the two together cost what `noise_multiplier` does.
    """

    target_unclipped_quantile: float
    clipbound_learning_rate: float
    max_clipbound: float
    min_clipbound: float
    unclipped_num_std: float

    def __post_init__(self) -> None:
        if not 0 < self.min_clipbound < self.max_clipbound:
            raise ValueError("Adaptive clipping needs 0 < min_clipbound < max_clipbound.")

    def gradient_noise(self, noise_multiplier: float) -> float:
        if not noise_multiplier:
            return 0.0
        if noise_multiplier >= 2 * self.unclipped_num_std:
            raise ValueError(
                f"unclipped_num_std is {self.unclipped_num_std}, so the count alone would cost more privacy than "
                f"noise_multiplier {noise_multiplier} allows. Make it more than half of noise_multiplier."
            )
        return (noise_multiplier**-2 - (2 * self.unclipped_num_std) ** -2) ** -0.5

    @staticmethod
    def votes(sq_norms: Tensor, bound: float) -> Tensor:
        return ((sq_norms <= bound**2).double() - 0.5).sum()

    def next_bound(self, bound: float, votes: Tensor, expected_batch_size: float, key: bytes) -> float:
        noise = kernels.normal((1,), kernels.stream_state(key, torch.device("cpu"))).item()
        unclipped = 0.5 + (votes.item() + self.unclipped_num_std * noise) / expected_batch_size
        exponent = min(-self.clipbound_learning_rate * (unclipped - self.target_unclipped_quantile), 700)
        return min(max(bound * math.exp(exponent), self.min_clipbound), self.max_clipbound)
