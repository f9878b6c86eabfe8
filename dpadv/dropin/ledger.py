"""Matches each step with a batch that the private loader handed out, and says what the step costs."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from dpadv.gradients import PrivacyError
from dpadv.loop_check.graph import Batch

# Batches of a fixed size, in multiples of C. Shuffled, an added record takes another's place (2) and
# pushes it to the end of the epoch (1). In order, it pushes a record out of every later batch.
SHUFFLED_EPOCH_SENSITIVITY = math.hypot(2, 1)
ORDERED_STEP_SENSITIVITY = 2.0


@dataclass
class _Pending:
    """A physical batch that awaits its step."""

    batch: Batch
    number: int  # of those handed out
    rows_left: int
    last: bool  # of its logical batch


class Redeemed(NamedTuple):
    batch: Batch
    used_up: bool
    ends_logical_batch: bool


class Ledger:
    """`sampling` is "poisson", "shuffled" or "ordered"."""

    def __init__(self, sampling: str, sample_rate: float) -> None:
        self.sampling, self.sample_rate = sampling, sample_rate
        self.epoch = self.handed_out = 0
        self._pending: deque[_Pending] = deque()
        self._midway = self._failed = False  # both are of the logical batch
        self._paid_precision = 0.0

    def begin_epoch(self) -> int:
        self.epoch += 1
        self._drop_pending()
        self._midway, self._failed, self._paid_precision = False, False, 0.0
        return self.epoch

    def hand_out(self, epoch: int, batch: Batch, last: bool) -> None:
        if epoch != self.epoch:
            raise PrivacyError(
                "Two iterators over the private loader are in use at once, so steps cannot be matched with batches. "
                "Evaluate on an ordinary DataLoader."
            )
        self.handed_out += 1
        self._pending.append(_Pending(batch, self.handed_out, batch.size or 0, last))

    def next_batch(self) -> Batch | None:
        """The one that the next step must be on: the oldest, because a framework may read one batch ahead."""
        return self._pending[0].batch if self._pending else None

    def next_is_empty(self) -> bool:
        return bool(self._pending) and not self._pending[0].rows_left

    def redeem(self, rows: int, handed_out: int, seen: Collection[Batch], partial: bool) -> Redeemed:
        """Use up `rows` of the next batch, for forward passes whose inputs are known to be from the batches `seen`.

        `handed_out` is how many batches there had been at the first of them, or 0 if that is not known.
        """
        if not self._pending or 0 < handed_out < self._pending[0].number or not all(batch.open for batch in seen):
            raise PrivacyError(
                "This step is on a batch that the private loader did not hand out, or one that was already stepped on, "
                "so the accounting would not hold. Take one step for each batch of the loader that make_private "
                "returned, and call zero_grad() before backward()."
            )
        due = self._pending[0]
        if len(seen) > 1:
            raise accumulation_error()
        if self._failed:
            self._finish_next().close()
            raise PrivacyError("A step on an earlier part of this batch failed, so the rest of it cannot be used.")
        if set(seen) <= {due.batch}:
            if partial and rows < due.rows_left:
                due.rows_left, self._midway = due.rows_left - rows, True
                return Redeemed(due.batch, used_up=False, ends_logical_batch=False)
            if rows == due.rows_left:
                if due.last and partial and self.sampling == "poisson":
                    raise accumulation_error()
                return Redeemed(self._finish_next(), used_up=True, ends_logical_batch=due.last)
        skipped = len(self._pending) > 1 and due.batch not in seen
        self._drop_pending()
        if skipped:
            raise PrivacyError(
                "A batch of the private loader was skipped, and which batches are skipped can reveal their records. "
                "Step on every batch: empty ones and non-finite losses are safe."
            )
        raise PrivacyError(
            f"The model saw {rows} rows, but the private loader handed out {due.rows_left} records, so a record could "
            "count twice or shift the others. Use the loader that make_private returned, keep every row, and give "
            "each view its own forward pass: model(x) and model(x_adv), not model(cat([x, x_adv]))."
        )

    def note_failure(self) -> None:
        """The sum so far is lost. What is left of its batch must not be released: position decides who is in it."""
        self._failed = self._midway

    def _finish_next(self) -> Batch:
        done = self._pending.popleft()
        self._midway = not done.last
        self._failed &= self._midway
        return done.batch

    def _drop_pending(self) -> None:
        while self._pending:
            self._finish_next().close()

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


def accumulation_error() -> PrivacyError:
    return PrivacyError(
        "Gradients of several Poisson batches are being added into one step, where a record could count twice. "
        "Step after every batch; for a large batch, raise batch_size and use BatchMemoryManager."
    )
