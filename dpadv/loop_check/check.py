"""The check that a run makes at each step. It probes a program once, and then only recognises it."""

from __future__ import annotations

import inspect
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from dpadv.gradients import PrivacyError, SlowPathWarning
from dpadv.internals import own_buffers, own_parameters
from dpadv.loop_check.graph import EARLIER_BATCH, Batch, Fault, Outside, is_private
from dpadv.loop_check.opaque import Traced
from dpadv.loop_check.operands import CAME_BACK, UNSEEN
from dpadv.loop_check.padding import GroupGradients, gradients_alone, padding_matters
from dpadv.loop_check.probe import probe
from dpadv.loop_check.program import Guess, Program
from dpadv.loop_check.watcher import Watcher

_MAX_PROGRAMS = 256
_NOT_FROM_BATCH = (
    "gives the model rows that were not computed from the private loader's batch by ordinary torch ops, so they "
    "cannot be checked. Use the loader that make_private returned, and put any other step in a function that you "
    "call as per_example(function)"
)
_LENGTH_FROM_BATCH = (
    "takes a length from the batch's values, and with no private loader there is no way to try the records without "
    "it. Use the tensor's own size"
)
_NOT_A_PART = (
    "takes a part of the batch, but its gradient also depends on records outside that part, or on ones that were "
    "already stepped on. Cut every tensor by the same slices, or use BatchMemoryManager"
)


@dataclass
class _Verdict:
    """What is known of a program that has passed."""

    options: list[int] | None  # its guess, by position
    padded_steps: int = 0
    padding_matters: bool = False


class LoopCheck:
    def __init__(self) -> None:
        self._passed: OrderedDict[Hashable, _Verdict] = OrderedDict()

    def verify(
        self, calls: Sequence[Traced], size: int, batch: Batch, params: list[Tensor]
    ) -> Iterator[GroupGradients] | None:
        """Raises PrivacyError unless the gradients of these model calls treat each record alone.

        If only padding keeps them from that, it returns the gradients to use in their place.
        """
        for call in calls:
            if fault := _fault_of(call):
                raise PrivacyError(str(fault))
        if size < 2 and size == (batch.size or size):
            return None
        program = Program([call.op for call in calls if call.op], size, batch.size or size)
        _refuse_changed_copies(program, batch)
        if size < (batch.size or size):
            _refuse_overlap(program, batch)
        if program.cuts:
            self._verdict(program.before_cuts())
        verdict = self._verdict(program)
        guess = dict(zip(program.choices, verdict.options, strict=True)) if verdict.options else {}
        if batch.size and not any(call.taint and call.taint.private for call in calls):
            _refuse_foreign_rows(program, guess)
        if batch.padded or program.takes_extents_from_data:
            return self._without_padding(program, guess, verdict, batch, params)
        return None

    def _verdict(self, program: Program) -> _Verdict:
        if program.size < 2:
            return _Verdict(None)
        if verdict := self._passed.get(program.signature):
            self._passed.move_to_end(program.signature)
            return verdict
        guess = probe(program)
        verdict = _Verdict([guess.get(choice, 0) for choice in program.choices] if guess else None)
        if guess is not None:
            self._passed[program.signature] = verdict
            while len(self._passed) > _MAX_PROGRAMS:
                self._passed.popitem(last=False)
        return verdict

    def _without_padding(
        self, program: Program, guess: Guess, verdict: _Verdict, batch: Batch, params: list[Tensor]
    ) -> Iterator[GroupGradients] | None:
        if batch.records is None:
            raise PrivacyError(str(Fault(next(op.site for op in program.ops if op.pinned), _LENGTH_FROM_BATCH)))
        verdict.padded_steps += 1
        # Again at steps 2, 4, 8 and so on, because whether padding matters can depend on the weights.
        due = verdict.padded_steps.bit_count() == 1
        if due and not verdict.padding_matters and padding_matters(program, guess, batch.records, params):
            verdict.padding_matters = True
            warnings.warn(
                "Padding changes the gradients, so each record is run again without it, which is exact but slow. "
                "Mask the padding in the model and the loss, or pad every record to one fixed length.",
                SlowPathWarning,
                stacklevel=2,
            )
        return gradients_alone(program, guess, batch.records) if verdict.padding_matters else None


def refuse_private_state(model: nn.Module, watcher: Watcher) -> None:
    """Refuse a model in which the loop has stored something from a batch, where every example's pass can read it."""
    fields = watcher.reads.fields()
    for layer in model.modules():
        tensors = (*own_parameters(layer).items(), *own_buffers(layer).items())
        found = [name for name, tensor in tensors if tensor is not None and is_private(tensor)]
        if fields:
            code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
            found += fields.intersection([*vars(layer), *own_buffers(layer)], code.co_names if code else ())
        if found:
            raise PrivacyError(
                f"The loop has written values from a private batch to {type(layer).__name__}.{found[0]}, with no "
                "noise. Set it from public data, or leave it to be trained."
            )


def _fault_of(call: Traced) -> Fault | None:
    if call.taint and call.taint.fault:
        return call.taint.fault
    if call.op is None or call.op.func is None:
        return Fault(call.site, EARLIER_BATCH)
    func = call.op.func
    found = next((taint.fault for _, taint in func.backwards if taint.fault), None)
    return found or (Fault(call.site, f"gets a gradient that {UNSEEN}") if func.seen != func.recorded() else None)


def _refuse_changed_copies(program: Program, batch: Batch) -> None:
    """An array from .numpy() shares the tensor's memory, so writing to it changes the tensor unseen."""
    for lent, copy, source, site in batch.lent:
        used = any(value.memory is source.memory for op in program.ops for value in op.operands)
        if used and not source.memory.writers and not np.array_equal(lent, copy, equal_nan=True):
            raise PrivacyError(str(Fault(site, CAME_BACK)))


def _refuse_overlap(program: Program, batch: Batch) -> None:
    """A step on a part of the batch may use only that part's rows, and no other step may use them."""
    taken, goal = program.rows_taken(), program.goals[0]
    if taken is None or len(set(taken)) > 1 or any(not batch.rows_used.isdisjoint(rows) for rows in taken):
        raise PrivacyError(str(Fault(goal.site, _NOT_A_PART)))
    batch.rows_used.update(*taken)


def _refuse_foreign_rows(program: Program, guess: Guess) -> None:
    for op in program.ops:
        if type(op.func) is Outside and guess.get(op.func.key) and not op.func.sized:
            raise PrivacyError(str(Fault(op.site, _NOT_FROM_BATCH)))
