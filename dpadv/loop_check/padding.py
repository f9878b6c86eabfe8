"""Takes each record's gradient as if it had been collated alone, for loops in which padding changes it.

A batch is padded to its longest record. If the model or the loss reads that padding, as a mean over time does, one
long record changes every other's gradient. The step's program is then run again on records of one length at a time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from dpadv.gradients import ExampleGradients, PrivacyError
from dpadv.gradients.forms import widened
from dpadv.gradients.tape import Tape, gradients_of
from dpadv.loop_check.axes import Axis
from dpadv.loop_check.collation import Records, collate_copies, parts_of, record_size, shape_of
from dpadv.loop_check.draws import SharedDraws
from dpadv.loop_check.graph import Fault, Op
from dpadv.loop_check.program import Guess, Program
from dpadv.loop_check.replay import Replay, ReplayError

_TRIED_RECORDS = 4
_TOLERANCE = 1000  # in units of the dtype's rounding: 1e-4 in float32. A wrong "it matters" only costs time.
_COARSEST = 0.03

GroupGradients = tuple[ExampleGradients, Tensor | None]  # and which rows are records, if not all are


def gradients_alone(program: Program, guess: Guess, source: Records) -> Iterator[GroupGradients]:
    """The gradients of the batch's records, with no padding."""
    return _in_groups(program, guess, source, source.read(), None)


def padding_matters(program: Program, guess: Guess, source: Records, params: list[Tensor]) -> bool:
    """Whether a few of the batch's records give another gradient together than apart. Dropout is off for this."""
    records = sorted(source.read(), key=record_size)
    count = min(len(records), _TRIED_RECORDS)
    tried = [records[place * (len(records) - 1) // (count - 1)] for place in range(count)]
    draws = SharedDraws(0.9, {})

    def total(groups: Iterator[GroupGradients]) -> list[Tensor]:
        sums = [widened(torch.zeros_like(param)) for param in params]
        for grads, is_record in groups:
            counted = torch.ones(grads.size) if is_record is None else is_record
            grads.add_weighted(params, counted.to(sums[0]).expand(len(params), -1), sums)
        return sums

    together = total(iter([(_Rerun(program, guess, source, tried, 0, draws).gradients(), None)]))
    apart = total(_in_groups(program, guess, source, tried, draws))
    gap, norm = (
        math.hypot(*(each.norm().item() for each in tensors)) for tensors in (map(torch.sub, together, apart), apart)
    )
    return not gap <= norm * min(_COARSEST, _TOLERANCE * torch.finfo(params[0].dtype).eps)


def _in_groups(
    program: Program, guess: Guess, source: Records, records: list[Any], draws: SharedDraws | None
) -> Iterator[GroupGradients]:
    groups: dict[Any, list[Any]] = defaultdict(list)
    for place, record in enumerate(records):
        shapes = tuple(map(shape_of, parts_of(collate_copies(source.collate, [record]))))
        groups[place if program.takes_extents_from_data else shapes].append(record)
    start = 0
    for group in groups.values():
        # Twice if it is alone, because many loops cannot take a batch of one: they call squeeze().
        grads = _Rerun(program, guess, source, group * 2 if len(group) == 1 else group, start, draws).gradients()
        yield grads, torch.tensor([True, False]) if len(group) == 1 else None
        start += len(group)


class _Rerun(Replay):
    """The program with the real model, on real records. With `draws` it is repeatable."""

    def __init__(
        self, program: Program, guess: Guess, source: Records, records: list[Any], start: int, draws: SharedDraws | None
    ) -> None:
        super().__init__(program, guess, len(records))
        self._parts = parts_of(collate_copies(source.collate, records))
        self._start, self._draws, self._tape = start, draws, Tape()

    def gradients(self) -> ExampleGradients:
        if self._draws:
            self._draws.begin(self.rows, ())
        try:
            self.run()
            return gradients_of(self._tape.calls, self.rows)
        except ReplayError as error:
            reason = (
                f"fails on a record that is collated alone ({error}), so the padding that other records cause cannot "
                "be kept out of its gradient. Pad every record to one fixed length"
            )
            raise PrivacyError(str(Fault(error.op.site, reason))) from error
        finally:
            self._tape.clear()

    def batch_part(self, op: Op) -> list[Any]:
        if op in self.program.cuts:
            raise ValueError("the batch is cut by hand; use BatchMemoryManager")
        return [self._parts[op.func.place]]

    def outside(self, tensor: Tensor, axis: Axis | None) -> Tensor:
        if isinstance(tensor, torch.nn.Parameter):
            return tensor.detach()
        made = tensor.detach().clone()
        if axis:  # random draws, of which any rows will do
            rows = torch.arange(self._start, self._start + self.rows) % self.program.size
            made = axis.joined(axis.split(made, self.program.size)[rows])
        return made.requires_grad_(tensor.requires_grad)

    def call(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.in_custom_function:
            raise ValueError("the backward of a torch.autograd.Function cannot be run again outside the model")
        if self._draws:
            self._draws.caller = op
        with self._autocast(op), self._draws or nullcontext():
            result = op.func(*args, **kwargs)
        if op.name == "backward" and op not in self.program.backwards:
            self._tape.clear()  # as the loop's zero_grad() did
        return result

    def each_alone(self, op: Op, rows: int, leaves: list[Any]) -> list[Any]:
        with self._autocast(op):
            return op.func.rerun(rows, leaves, self._tape if op in self.program.goals else Tape(), bool(self._draws))

    def _autocast(self, op: Op) -> Any:
        return torch.autocast(*op.autocast) if op.autocast and not self._draws else nullcontext()
