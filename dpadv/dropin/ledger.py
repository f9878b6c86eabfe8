"""Matches each step with a batch that the private loader handed out, and says what the step costs."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, replace

from dpadv.dropin.recorder import clock
from dpadv.gradients import PrivacyError

# Batches of a fixed size, in multiples of C. Shuffled, an added record takes another's place (2) and
# pushes it to the end of the epoch (1). In order, it pushes a record out of every later batch.
SHUFFLED_EPOCH_SENSITIVITY = math.hypot(2, 1)
ORDERED_STEP_SENSITIVITY = 2.0


@dataclass(frozen=True)
class Ticket:
    """One physical batch: its rows not yet stepped on, and whether it ends its logical batch."""

    rows: int
    last: bool
    time: int


class Ledger:
    """`sampling` is "poisson", "shuffled" or "ordered"."""

    def __init__(self, sampling: str, sample_rate: float) -> None:
        self.sampling, self.sample_rate = sampling, sample_rate
        self.epoch = 0
        self._open: deque[Ticket] = deque()
        self._began = -1
        self._paid_precision = 0.0

    def begin_epoch(self) -> int:
        self.epoch += 1
        self._open.clear()
        self._began, self._paid_precision = next(clock), 0.0
        return self.epoch

    def hand_out(self, epoch: int, rows: int, last: bool) -> None:
        if epoch != self.epoch:
            raise PrivacyError(
                "Two iterators over the private loader are in use at once, so steps cannot be matched with batches. "
                "Evaluate on an ordinary DataLoader."
            )
        self._open.append(Ticket(rows, last, next(clock)))

    def batches_before(self, time: int) -> int:
        """How many of the open batches had been handed out at `time`; -1 if that was before this epoch."""
        return sum(ticket.time < time for ticket in self._open) if time > self._began else -1

    def next_is_empty(self) -> bool:
        return bool(self._open) and not self._open[0].rows

    def redeem(self, rows: int, time: int | None, partial: bool) -> bool:
        """Use up `rows` of the oldest open batch. Returns whether that completes a logical batch.

        The oldest, because a framework may read one batch ahead.
        """
        if not self._open or (time is not None and time < self._open[0].time):
            raise PrivacyError(
                "This step is on a batch that the private loader did not hand out, or one that was already stepped on, "
                "so the accounting would not hold. Take one step for each batch of the loader that make_private "
                "returned, and call zero_grad() before backward()."
            )
        ticket = self._open.popleft()
        if partial and rows < ticket.rows:
            self._open.appendleft(replace(ticket, rows=ticket.rows - rows))
            return False
        if rows == ticket.rows:
            return ticket.last
        skipped = bool(self._open)
        self._open.clear()
        if skipped:
            raise PrivacyError(
                "A batch of the private loader was skipped, and which batches are skipped can reveal their records. "
                "Step on every batch: empty ones and non-finite losses are safe."
            )
        raise PrivacyError(
            f"The model saw {rows} rows, but the private loader handed out {ticket.rows} records, so a record could "
            "count twice or shift the others. Use the loader that make_private returned, keep every row, and give "
            "each view its own forward pass: model(x) and model(x_adv), not model(cat([x, x_adv]))."
        )

    def plan(self, epochs: float, steps_per_epoch: int) -> tuple[float, int, float]:
        """`epochs` as Gaussian mechanisms: their sample rate, their number, and their sensitivity in units of C."""
        if not 0 < epochs < math.inf:
            raise ValueError(f"epochs is {epochs}, but it must be positive.")
        if self.sampling == "shuffled":
            return 1.0, math.ceil(epochs), SHUFFLED_EPOCH_SENSITIVITY
        steps = math.ceil(epochs * steps_per_epoch)
        return (self.sample_rate, steps, 1.0) if self.sampling == "poisson" else (1.0, steps, ORDERED_STEP_SENSITIVITY)

    def cost(self, noise_multiplier: float) -> tuple[float, float] | None:
        """The (noise multiplier, sample rate) to account for the next step, or None if it is already paid for."""
        if self.sampling == "poisson":
            return noise_multiplier, self.sample_rate
        if self.sampling == "ordered" or not noise_multiplier:
            return noise_multiplier / ORDERED_STEP_SENSITIVITY, 1.0
        # A shuffled epoch is one Gaussian mechanism at its least noise, and precisions add under composition.
        owed = (SHUFFLED_EPOCH_SENSITIVITY / noise_multiplier) ** 2 - self._paid_precision
        if owed <= 0:
            return None
        return (owed**-0.5 if self._paid_precision else noise_multiplier / SHUFFLED_EPOCH_SENSITIVITY), 1.0

    def paid(self, noise_multiplier: float) -> None:
        if noise_multiplier:
            self._paid_precision = max(self._paid_precision, (SHUFFLED_EPOCH_SENSITIVITY / noise_multiplier) ** 2)
