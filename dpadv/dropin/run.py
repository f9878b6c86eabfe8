"""The one owner of a private run's state. The model, the optimizer and the loader are views of it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpadv.dropin.accountant import Accountant, Budget
from dpadv.dropin.fetch import Fetch, Fetched
from dpadv.dropin.keys import RunKeys
from dpadv.dropin.ledger import Ledger, Redeemed, accumulation_error
from dpadv.gradients import PrivacyError
from dpadv.gradients.tape import Call, Tape, gradients_of
from dpadv.loop_check.check import LoopCheck
from dpadv.loop_check.graph import Batch, Taint
from dpadv.loop_check.opaque import Traced
from dpadv.loop_check.padding import GroupGradients
from dpadv.loop_check.watcher import Watcher
from dpadv.privacy.key_context import step_context
from dpadv.privacy.provenance import Custody
from dpadv.privacy.randomness import key_global_generators, secret_rng
from dpadv.scope import plain_calls


class Moment(NamedTuple):
    """When a forward pass ran."""

    batches_handed_out: int
    backward_passes: int


class _Tag(NamedTuple):
    model: object
    moment: Moment
    traced: Traced


class PrivateRun:
    """A batch goes out through `hand_out`, the model's gradients gather on `tape`, and `take_gradients` lets them
    through only if they are of that batch and treat each of its records alone. Two runs share nothing."""

    def __init__(self, keys: RunKeys | None = None, ledger: Ledger | None = None, check_loop: bool = True) -> None:
        self.keys = self.sampling_keys = keys or RunKeys()
        self.ledger, self.tape, self.watcher = ledger, Tape(), Watcher()
        self.check = LoopCheck() if check_loop else None
        self.accountant: Accountant | None = None
        self.budget: Budget | None = None
        self.custody: Custody | None = None
        self.precision: torch.dtype | None = None  # autocast's, in the last forward pass
        self.physical_batch: int | None = None
        self._note_draws: Callable[[], None] = lambda: None
        self._calls: weakref.WeakSet[Call] = weakref.WeakSet()  # with those that backward() has yet to reach
        self._loose = Batch(self.watcher, None, check_loop)  # stands for the batch when there is no private loader

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new run, which can repeat neither this one's keys nor its batches."""
        return PrivateRun, (None, self.ledger and Ledger(self.ledger.sampling, self.ledger.sample_rate))

    def take_in_model(self, model: Any) -> None:
        former, model.run = model.run, self
        for call in [call for call in former._calls if call.tag.model is model] if former is not self else ():
            if call in former.tape.calls:
                former.tape.calls.remove(call)
                self.tape.calls.append(call)
            call.tape = self.tape if call.tape is former.tape else call.tape
            self._calls.add(call)

    def take_in_loader(self, loader: Any) -> None:
        self.ledger, self.watcher = loader.run.ledger, loader.run.watcher
        self.sampling_keys = loader.own_keys if loader.own_keys.seeded and not self.keys.seeded else self.keys
        loader.run = self

    # The batch

    def hand_out(self, batches: Iterable[Fetched], fetch: Fetch) -> Iterator[Any]:
        """One epoch. While it lasts the global generators are secret, so the loop's own draws are too."""
        assert self.ledger
        epoch = self.ledger.begin_epoch()
        # Every GPU, since nothing says which one the loop draws on. Keying a generator takes no memory there.
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)]
        with secret_rng(self.sampling_keys.key("loader"), *devices):
            for job, collated in batches:
                batch = self.watcher.latest = Batch(self.watcher, len(job.indices), self.check is not None)
                self.ledger.hand_out(epoch, batch, job.last)
                key_global_generators(self.sampling_keys.key("loop"), *devices)
                self.keys.has_drawn |= job.draws
                self._note_draws = self.keys.watch_draws(*devices)
                if self.check and batch.size:
                    batch.records, batch.padded = fetch.records_of(job), collated.padded
                    self.watcher.follow(batch, collated)
                with self.watcher.watching() if self.check else nullcontext():
                    yield collated.batch

    def base_taint(self) -> Taint | None:
        """For a forward pass on tensors that the loader did not hand out. With no loader, they are the batch."""
        if self.ledger is None:
            return Taint(self._loose, private=self.check is not None)
        batch = self.ledger.next_batch()
        return Taint(batch) if batch else None

    # The tape

    def moment(self) -> Moment:
        return Moment(self.ledger.handed_out if self.ledger else 0, self.tape.reached)

    def note_call(self, call: Call, model: object, moment: Moment, traced: Traced) -> None:
        call.tag = _Tag(model, moment, traced)
        self._calls.add(call)
        if traced.taint:
            traced.taint.batch.anchors.add(id(call.root))

    def calls_of(self, model: object) -> list[Call]:
        return [call for call in self.tape.calls if call.tag.model is model]

    def discard_gradients(self, model: object | None = None) -> None:
        dropped = self.tape.calls if model is None else self.calls_of(model)
        self.tape.calls = [call for call in self.tape.calls if call not in dropped]
        for call in dropped:
            call.forget()

    # The step

    def take_gradients(self, params: list[Tensor], add: Callable[..., None], more_to_come: bool) -> int:
        """Check what backward() recorded, and `add` it. Returns the number of logical batches that this completes."""
        groups, whole = self._by_batch(), True
        for calls in groups:
            size = _common_size(calls)
            batch, used_up, whole = self._redeem(calls, size, more_to_come)
            try:
                if calls:
                    with plain_calls(sealed=True):
                        for group in self._checked(calls, size, batch, params):
                            add(*group)
            finally:
                if used_up:
                    batch.close()
        return len(groups) if whole and not more_to_come else 0

    def _by_batch(self) -> list[list[Call]]:
        calls, ledger = sorted(self.tape.calls, key=lambda call: call.tag.moment), self.ledger
        if ledger is None:
            if len({call.tag.moment.backward_passes for call in calls}) > 1:
                raise PrivacyError(
                    "There were several backward passes in one step, and nothing says whether they were on the same "
                    "records. Add the losses up, or use signal_skip_step, or give DPOptimizer its data_loader."
                )
            return [calls]
        if not calls and not ledger.next_is_empty():
            raise PrivacyError("No gradient has been recorded for this step. Call backward() on a loss before step().")
        groups = [list(group) for _, group in itertools.groupby(calls, lambda call: call.tag.moment.batches_handed_out)]
        if len(groups) > 1 and ledger.sampling == "poisson":
            raise accumulation_error()
        return groups or [[]]

    def _redeem(self, calls: list[Call], size: int, more_to_come: bool) -> Redeemed:
        taints = [call.tag.traced.taint for call in calls]
        seen = {taint.batch for taint in taints if taint and taint.private}
        if self.ledger:
            return self.ledger.redeem(size, calls[0].tag.moment.batches_handed_out if calls else 0, seen, more_to_come)
        if len(seen) > 1:
            raise accumulation_error()
        if seen and (batch := seen.pop()).size is not None:  # from a private loader that the optimizer was not given
            return Redeemed(batch, used_up=size == batch.size or not more_to_come, ends_logical_batch=True)
        loose, self._loose = self._loose, Batch(self.watcher, None, self._loose.checked)
        return Redeemed(loose, used_up=True, ends_logical_batch=True)

    def _checked(self, calls: list[Call], size: int, batch: Batch, params: list[Tensor]) -> Iterator[GroupGradients]:
        traced = [call.tag.traced for call in calls]
        if self.check and (unpadded := self.check.verify(traced, size, batch, params)):
            for call in calls:
                call.forget()
            with secret_rng(self.keys.key("unpadded"), params[0].device):
                yield from unpadded
        else:
            yield gradients_of(calls, size), None

    def noise_key(self, device: torch.device, *settings: object) -> bytes:
        """The next step's. It depends on `settings`, because seeded runs with different sums must not share it."""
        self._note_draws()
        # Draws are keyed by physical batch. Without any, its size changes nothing but the order of a sum.
        physical_batch = self.physical_batch if self.keys.has_drawn else None
        key = self.keys.noise_key(lambda: step_context(device, self.precision, False, physical_batch, *settings))
        self.keys.move_to(self.keys.steps + 1)
        return key

    def pay(self, noise_multiplier: float) -> None:
        """Account for the next step, before it is taken, so that an interruption can only overstate ε."""
        cost = self.ledger.cost(noise_multiplier) if self.ledger else None
        if self.ledger and cost and self.accountant is not None:
            if self.custody:
                self.custody.before_step()
            if self.budget:
                self.budget.check(self.accountant, *cost)
            self.accountant.step(noise_multiplier=cost[0], sample_rate=cost[1])
            self.ledger.paid(noise_multiplier)


def _common_size(calls: list[Call]) -> int:
    sizes = sorted({call.size for call in calls}) or [0]
    if len(sizes) > 1:
        raise PrivacyError(
            f"The forward passes of one step had {sizes} rows, so their rows cannot be matched by record. "
            "Give every pass the whole batch, and call zero_grad() after an attack that uses backward()."
        )
    return sizes[0]
