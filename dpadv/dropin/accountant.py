"""The record of steps taken, and the budget that they may not pass."""

from __future__ import annotations

import bisect
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dpadv.gradients import PrivacyError
from dpadv.privacy.accounting import calibrate_noise, check_accountant, history_epsilon, tally
from dpadv.privacy.spending import NOTHING, Entry, Spending


class Accountant:
    method = "pld"

    def __init__(self) -> None:
        self.history: list[Entry] = []
        self._run = uuid.uuid4().hex  # tells a checkpoint of this run from one of another
        self._earlier = NOTHING  # the part of `history` that came with the weights or from a checkpoint
        self._split: tuple[list[Entry], Spending, Spending] = [], NOTHING, NOTHING

    @classmethod
    def mechanism(cls) -> str:
        return cls.method

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        kind = float(noise_multiplier), float(sample_rate)
        earlier = self.history.pop()[2] if self.history and self.history[-1][:2] == kind else 0
        self.history.append((*kind, earlier + 1))

    def get_epsilon(self, delta: float) -> float:
        """An upper bound on the ε of the steps so far, at any δ between 0 and 1."""
        return history_epsilon(self.history, delta, self.method)

    def get_optimizer_hook_fn(self, sample_rate: float) -> Callable[[Any], None]:
        """For `DPOptimizer.attach_step_hook`, when there is no PrivacyEngine."""
        return lambda optimizer: self.step(noise_multiplier=optimizer.noise_multiplier, sample_rate=sample_rate)

    def __len__(self) -> int:
        return sum(steps for _, _, steps in self.history)

    @property
    def spent(self) -> Spending:
        """`history`, with each step under the training that took it."""
        if self._split[:2] != (self.history, self._earlier):  # every layer asks, and a schedule's history is long
            self._split = list(self.history), self._earlier, self._earlier.after(self._run, self.history)
        return self._split[2]

    def inherit(self, spent: Spending) -> None:
        """Add the steps of `spent` that `history` does not hold yet."""
        before = self.spent
        total = before.plus(spent)
        if total.runs != before.runs:
            self.history = total.history
        self._earlier = Spending({run: steps for run, steps in total.runs.items() if run != self._run}, total.on_others)

    def state_dict(self) -> dict[str, Any]:
        earlier = self._earlier.to_json()
        return {"history": list(self.history), "mechanism": self.method, "run": self._run, "earlier": earlier}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a saved history. Steps already taken stay spent, even on going back to an earlier checkpoint."""
        if "history" not in state_dict:
            raise ValueError("This is not an accountant's state: it has no 'history'.")
        history = state_dict["history"]
        earlier = Spending.from_json(state_dict["earlier"]) if "earlier" in state_dict else NOTHING
        self.inherit(earlier.after(state_dict.get("run", repr(history)), history))


class PLDAccountant(Accountant):
    """Composes privacy loss distributions."""


class PRVAccountant(Accountant):
    """The same method, under the name that Opacus gives it."""

    method = "prv"


class RDPAccountant(Accountant):
    """Rényi DP, which gives a looser ε."""

    method = "rdp"


def create_accountant(mechanism: str) -> Accountant:
    check_accountant(mechanism)
    return {kind.method: kind for kind in (PLDAccountant, PRVAccountant, RDPAccountant)}[mechanism]()


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    epochs: float | None = None,
    steps: int | None = None,
    accountant: str = "pld",
    epsilon_tolerance: float = 0.01,
) -> float:
    """The noise that keeps a run of `epochs` or `steps` within (`target_epsilon`, `target_delta`).

    It is within 0.1% of the least that the accountant allows, whatever `epsilon_tolerance` is.

    >>> round(get_noise_multiplier(target_epsilon=3, target_delta=1e-5, sample_rate=0.01, epochs=50), 1)
    1.2
    """
    if (epochs is None) == (steps is None):
        raise ValueError("Give either epochs or steps.")
    if not 0 < sample_rate <= 1:
        raise ValueError(f"sample_rate is {sample_rate}, but a probability of inclusion must lie in (0, 1].")
    steps = steps if epochs is None else round(epochs / sample_rate)
    return calibrate_noise(
        epsilon=target_epsilon, delta=target_delta, sample_rate=sample_rate, steps=steps or 0, accountant=accountant
    )


@dataclass
class Budget:
    epsilon: float
    delta: float
    # What is known to fit, so that most steps need no accounting: any history that this one contains.
    fits: Counter[tuple[float, float]] = field(default_factory=Counter)

    def allow(self, history: Iterable[Entry]) -> None:
        self.fits = tally(history)

    def check(self, accountant: Accountant, noise_multiplier: float, sample_rate: float) -> None:
        """Refuse the next step if it would take ε past the budget."""

        def after(steps: int) -> list[Entry]:
            return [*accountant.history, (noise_multiplier, sample_rate, steps)]

        def overspends(steps: int) -> bool:
            return history_epsilon(after(steps), self.delta, accountant.method) > self.epsilon

        counts = tally(after(1))
        if counts <= self.fits:
            return
        # Look further ahead the longer this noise level has lasted. A schedule's close levels count as one.
        (level,) = tally(after(2)) - counts
        ahead = 4 * (counts[level] - 1) + 1
        left = bisect.bisect_left(range(1, ahead + 1), True, key=overspends) if overspends(ahead) else ahead
        if not left:
            raise PrivacyError(
                f"The next step would take epsilon past the {self.epsilon} that make_private_with_epsilon was given, "
                "so it was not taken. Pass it the number of epochs that you train for, and do not lower the noise."
            )
        self.allow(after(left))
