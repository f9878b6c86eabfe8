"""The Gaussian mechanism round a torch optimizer: clip, sum, add noise, divide, step."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from dpadv.gradients import ExampleGradients, PrivacyError
from dpadv.internals import zero_each
from dpadv.privacy.accounting import check_noise_multiplier
from dpadv.privacy.clipping import Clipping, zero_sum
from dpadv.privacy.update import noisy_update


class Mechanism:
    """One DP-SGD step is any number of `add` calls, on disjoint records, and then `step`.

    Every trainable parameter gets noise at every step, whether or not a gradient reached it:
    which parameters a batch used is private too. With `reuse_sums` the running sums stay at one
    address, as a recording needs, and `.grad` does not keep the noisy gradient.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        noise_multiplier: float,
        clipping: Clipping,
        expected_batch_size: float,
        reuse_sums: bool = False,
    ) -> None:
        check_noise_multiplier(noise_multiplier)
        if not expected_batch_size > 0:
            raise ValueError(f"expected_batch_size is {expected_batch_size}, but it must be positive.")
        self.optimizer = optimizer
        self.noise_multiplier = noise_multiplier
        self.clipping = clipping
        self.expected_batch_size = expected_batch_size
        self._reuse_sums = reuse_sums
        self._sums: dict[Tensor, Tensor] = {}
        self._sensitivity = 0.0

    @property
    def params(self) -> list[Tensor]:
        params = [param for group in self.optimizer.param_groups for param in group["params"] if param.requires_grad]
        if len(set(map(id, params))) < len(params):
            raise PrivacyError(
                "The optimizer lists a parameter twice, as happens with tied weights, so each record would count "
                "twice in it. Build the optimizer from one model's parameters()."
            )
        return params

    def running_sums(self) -> list[Tensor]:
        """The clipped sums so far, one for each of `params`. They are private."""
        return self._sums_of(self.params)

    def add(self, grads: ExampleGradients, is_record: Tensor | None = None) -> Tensor:
        """Clip one physical batch, less any padding, into the running sum. Returns its private squared norms."""
        params = self.params
        self._sensitivity = max(self._sensitivity, self.clipping.sensitivity)
        return self.clipping.add(grads, params, self._sums_of(params), is_record)

    def discard(self) -> None:
        """Forget the running sum."""
        if self._reuse_sums and self._sums:
            zero_each(list(self._sums.values()))
        else:
            self._sums = {}
        self._sensitivity = 0.0

    def step(self, key: bytes) -> None:
        """Release the sum with noise drawn from `key`, which must be fresh, secret, and the same on every rank."""
        check_noise_multiplier(self.noise_multiplier)
        params = self.params
        sums = self._sums_of(params)
        # If the bound moved during the step, the noise follows the largest that was in force.
        std = self.noise_multiplier * max(self._sensitivity, self.clipping.sensitivity)
        try:
            sum_over_ranks(sums)
            # Each rank adds the same noise to the same total, so it counts once and the weights stay equal.
            noisy_update(self.optimizer, dict(zip(params, sums, strict=True)), key, std, 1 / self.expected_batch_size)
        finally:
            self.discard()

    def _sums_of(self, params: list[Tensor]) -> list[Tensor]:
        for param in params:
            if param not in self._sums:
                self._sums[param] = zero_sum(param)
        return [self._sums[param] for param in params]


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def sum_over_ranks(tensors: list[Tensor]) -> None:
    """Replace each tensor by its sum over all ranks, in one message."""
    if world()[1] > 1 and tensors:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))
