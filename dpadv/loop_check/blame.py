"""Finds the line at fault in a program that has failed its probe, and says what to do."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dpadv.loop_check import op_kinds
from dpadv.loop_check.draws import SharedDraws
from dpadv.loop_check.graph import Fault, Op
from dpadv.loop_check.made_up import Lineup
from dpadv.loop_check.program import Guess, Program
from dpadv.loop_check.replay import ReplayError
from dpadv.loop_check.trial import Trial

REMEDY = (
    "Put the computation in a function and call per_example(function), which runs it on each example alone; for a "
    "loss, take the mean of that, or pass a loss module to make_private as `criterion`"
)
_MIXES = (
    "computes a value from several records of the batch, on which their gradients then depend. One record would "
    "change all the others' gradients, by more than clipping can bound. "
)
_POSITION = (
    "treats a record by its position in the batch, which shifts when another record is added. Treat every row "
    "alike, or choose rows by a random draw for each"
)
_HINTS = {
    "cross_entropy": "Its mean divides by the batch's class weights. ",
    "nll_loss": "Its mean divides by the batch's class weights. ",
    "batch_norm": "Put the layer in eval mode, or use GroupNorm. ",
}


def for_size(program: Program, inputs_agree: bool) -> Fault:
    goal = program.goals[0]
    if not inputs_agree or not program.backwards:
        reason = (
            "gives the model inputs that depend on the batch's size, which is private. If an attack follows the "
            "gradient of a mean, take the sum instead, or normalise the gradient for each row"
        )
        return Fault(goal.site, reason)
    loss = max(program.backwards, key=lambda op: op.order).operands[0].op or goal
    used, other = ("mean", "sum") if goal.func.takes_mean else ("sum", "mean")
    reason = (
        f"gives a loss that is not the {used} over the batch, though loss_reduction is {used!r}. Each gradient would "
        f"be scaled by the batch's size, which is private. End every term in the {used} over the examples, or, if it "
        f"is their {other}, pass loss_reduction={other!r}"
    )
    return Fault(loss.site, reason)


def for_companions(program: Program, guess: Guess, lineup: Lineup, draws: SharedDraws) -> Fault:
    """With the kept records left in place, look for the op at which their entries stop being the same."""

    def run(lineup: Lineup, nudged: Op | None = None) -> _Kept:
        trial = _Kept(program, guess, lineup, draws, nudged)
        trial.run()
        return trial

    def differ(first: Trial, second: Trial) -> bool:
        kept = list(lineup.kept)
        alike = first.everything.shape == second.everything.shape
        return not (alike and torch.allclose(first.everything[kept], second.everything[kept], rtol=0, atol=1e-8))

    def matters(op: Op) -> bool:
        try:
            return differ(first, run(lineup, op))
        except ReplayError:
            return True

    try:
        first = run(lineup)
        second = next(
            filter(lambda trial: differ(first, trial), (run(replace(lineup, others=n)) for n in range(1, 6))), None
        )
    except ReplayError as error:
        return Fault(error.op.site, _MIXES + REMEDY)
    if second is None:
        by_position = (op for op in program.ops if op.name in op_kinds.INDEXING | op_kinds.POSITIONAL)
        return Fault(next(by_position, program.goals[0]).site, _POSITION)
    least = len(lineup.kept) / lineup.rows - 1e-9
    mixed = {op for op in program.ops if op.operands and _share_equal(first.values[op], second.values[op]) < least}
    mixers = [op for op in program.ops if op in mixed and op.site and not any(each.op in mixed for each in op.operands)]
    hooks = [op for op in program.ops if op.name == "register_hook"]
    culprit = next(filter(matters, mixers), [program.ops[-1], *mixers, *hooks][-1])
    return Fault(culprit.site, _MIXES + _HINTS.get(culprit.name, "") + REMEDY)


class _Kept(Trial):
    """Keeps each op's first result. It can change one op's value, leaving its gradient, to see if that matters."""

    def __init__(self, program: Program, guess: Guess, lineup: Lineup, draws: SharedDraws, nudged: Op | None) -> None:
        super().__init__(program, guess, lineup, draws)
        self.values: dict[Op, Tensor | None] = {}
        self._nudged = nudged

    def done(self, op: Op, results: list[Any]) -> list[Any]:
        first = next((each for each in results if isinstance(each, Tensor)), None)
        self.values[op] = None if first is None else first.detach().clone()
        if op is not self._nudged or first is None:
            return results
        # Through .data, so that its views change too and autograd does not notice.
        first.data.copy_(1.5 * first + 0.1 if first.is_floating_point() else first == 0)
        return results


def _share_equal(first: Tensor | None, second: Tensor | None) -> float:
    if first is None or second is None or not first.numel():
        return 1.0
    if first.shape != second.shape:
        return 0.0
    return torch.isclose(first.double(), second.double(), rtol=1e-9, atol=0, equal_nan=True).double().mean().item()
