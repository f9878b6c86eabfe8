"""Schedules for a DPOptimizer's noise multiplier and clipping bound. Call `step()` as with an LR scheduler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dpadv.dropin.optimizer import DPOptimizer


class Scheduler:
    """Sets one attribute of the optimizer from the count of `step` calls and its present value."""

    def __init__(
        self, optimizer: DPOptimizer, attribute: str, rule: Callable[[int, float], float], last_epoch: int
    ) -> None:
        if not hasattr(optimizer, attribute):
            raise ValueError(f"The optimizer has no {attribute}: schedule the one that make_private returned.")
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self._attribute, self._rule = attribute, rule
        self.base = float(getattr(optimizer, attribute))
        self.step()

    def step(self) -> None:
        self.last_epoch += 1
        setattr(self.optimizer, self._attribute, self._rule(self.last_epoch, getattr(self.optimizer, self._attribute)))

    def state_dict(self) -> dict[str, Any]:
        value = float(getattr(self.optimizer, self._attribute))
        return {"last_epoch": self.last_epoch, "base": self.base, "value": value}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "value" not in state_dict:
            raise ValueError(f"The scheduler's state lacks the {self._attribute} it had reached: set that by hand.")
        self.last_epoch, self.base = state_dict["last_epoch"], state_dict["base"]
        setattr(self.optimizer, self._attribute, state_dict["value"])


def _every(step_size: int, gamma: float) -> Callable[[int, float], float]:
    return lambda epoch, value: value * gamma if epoch and epoch % step_size == 0 else value


class ExponentialNoise(Scheduler):
    def __init__(self, optimizer: DPOptimizer, *, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, "noise_multiplier", _every(1, gamma), last_epoch)


class StepNoise(Scheduler):
    def __init__(self, optimizer: DPOptimizer, *, step_size: int, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, "noise_multiplier", _every(step_size, gamma), last_epoch)


class LambdaNoise(Scheduler):
    def __init__(self, optimizer: DPOptimizer, *, noise_lambda: Callable[[int], float], last_epoch: int = -1) -> None:
        super().__init__(optimizer, "noise_multiplier", lambda epoch, _: self.base * noise_lambda(epoch), last_epoch)


class ExponentialGradClip(Scheduler):
    def __init__(self, optimizer: DPOptimizer, *, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, "max_grad_norm", _every(1, gamma), last_epoch)


class StepGradClip(Scheduler):
    def __init__(self, optimizer: DPOptimizer, *, step_size: int, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, "max_grad_norm", _every(step_size, gamma), last_epoch)


class LambdaGradClip(Scheduler):
    def __init__(
        self, optimizer: DPOptimizer, *, scheduler_function: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, "max_grad_norm", lambda epoch, _: self.base * scheduler_function(epoch), last_epoch)
