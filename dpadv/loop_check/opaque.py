"""Adds a whole call to the graph as one op, for code that keeps examples apart by construction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dpadv.gradients.outputs import Placement
from dpadv.internals import no_torch_functions
from dpadv.loop_check.axes import Axis
from dpadv.loop_check.each_alone import EachAlone, Output
from dpadv.loop_check.graph import Op, Taint
from dpadv.loop_check.op_kinds import FUNCTION_OF_EACH, MODEL
from dpadv.loop_check.sites import Site
from dpadv.loop_check.tracer import TracedCall, plain
from dpadv.scope import plain_calls, scope


class Traced(NamedTuple):
    """What the graph has of a call: nothing, if it had nothing to do with a batch."""

    op: Op | None
    taint: Taint | None
    site: Site | None


def trace_each_alone(
    leaves: Sequence[Any],
    compute: Callable[[list[Any]], tuple[list[Tensor], EachAlone]],
    *,
    base: Taint | None = None,
    is_model: bool = False,
    rows: int | None = None,
) -> tuple[list[Tensor], Traced]:
    """Run `compute` on the plain `leaves`, as one op. `base` is its taint if no leaf has one.

    `rows` is the number of examples, as an `Extent`, where that is not the extent of the first argument's axis.
    """
    with no_torch_functions():
        call = TracedCall(None, MODEL if is_model else FUNCTION_OF_EACH, (rows, *leaves), {})
        related = not scope.plain and call.begin(base and base.batch, base)
        given = [plain(leaf) for leaf in leaves]
    with plain_calls(sealed=related):
        outputs, func = compute(given)
    if not related:
        return outputs, Traced(None, None, None)
    call.taint = call.taint._replace(modelled=call.taint.modelled or is_model)
    if call.op:
        call.op.func = func
    with no_torch_functions():
        # An output may be one of the arguments, whose own value must stay.
        outputs = [out.view_as(out) if any(out is leaf for leaf in leaves) else out for out in outputs]
        call.mark_results(outputs)
    return outputs, Traced(call.op, call.taint, call.site)


def call_rowwise(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function(*tensors)`, for a function that gives row b of its result from row b of each tensor, with no graph."""

    def again(rows: int, leaves: list[Any], *_: Any) -> list[Tensor]:
        return [function(*leaves)]

    def compute(given: list[Tensor]) -> tuple[list[Tensor], EachAlone]:
        result = function(*given)
        output = Output(Placement("cat"), result[:1].shape, result.dtype, requires_grad=False)
        return [result], EachAlone([Axis(0)] * len(given), len(result), [output], again)

    return trace_each_alone(tensors, compute)[0][0]
