"""Run a function of a model on each example alone, by the fastest route that is exact for it."""

from __future__ import annotations

import dis
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dpadv.devices import is_capturing, is_out_of_memory
from dpadv.gradients import recurrent, rewrites, taps  # noqa: F401  (they register the rules)
from dpadv.gradients.batch import ExampleGradients
from dpadv.gradients.batching import note_activations
from dpadv.gradients.forms import widened
from dpadv.gradients.guards import SlowPathWarning, no_stored_examples
from dpadv.gradients.memo import memo_of
from dpadv.gradients.mode import Diverged, ExampleMode
from dpadv.gradients.one_by_one import one_by_one
from dpadv.gradients.outputs import Outputs, join_outputs, split_output
from dpadv.gradients.tape import Call, Pass, Tape, gradients_of, leaves_behind
from dpadv.scope import plain_calls

_MakeMode = Callable[[nn.Module, Pass | None, int], ExampleMode]
CHANNELS_LAST, AS_WRITTEN, ONE_BY_ONE = range(3)
# More branches than this in one batch cost more than running the examples singly.
_MAX_GROUPS = 4


def example_gradients(model: nn.Module, example_loss: Callable[..., Tensor], *batch: Tensor) -> ExampleGradients:
    """The gradient of `example_loss` for each row of `batch`, with respect to the model's trainable parameters.

    `example_loss` gets each tensor as a batch of one, and a result that is not a scalar is averaged.
    It draws from the global generators: see `secret_rng`.
    """
    size = len(batch[0])
    if not size:
        return ExampleGradients({}, 0)
    tape = Tape()
    call = Call(tape, [param for param in model.parameters() if param.requires_grad], size)
    try:
        with torch.enable_grad():
            (losses,), _ = map_examples(model, example_loss, [column.detach().unsqueeze(1) for column in batch], call)
            if losses.requires_grad:
                total = widened(losses).reshape(size, -1).mean(1).sum()
                # Reentrant checkpointing refuses `inputs`, which elsewhere keeps other tensors' .grad clean.
                total.backward(inputs=None if call.one_by_one else [call.root])
        return gradients_of(tape.calls, size)
    finally:
        tape.clear()


def map_examples(
    model: nn.Module,
    function: Callable[..., Any],
    columns: Sequence[Any],
    call: Call | None,
    keep_class_weights: bool = False,
) -> Outputs:
    """Stack `function(*(column[b] for column in columns))` over the examples b, which cannot see each other.

    The first column is a tensor with at least one row; the others may be lists. A backward pass
    through the result records the per-example gradients in `call`, if one is given. `keep_class_weights`
    is for code that was written for a whole batch: for one example, torch's weighted mean would cancel its weight.
    """
    routes, key = memo_of(model).routes, (model.training, call is not None)
    route, cause = routes.get(key, CHANNELS_LAST), ""
    with plain_calls():
        while route != ONE_BY_ONE:
            make_mode = partial(
                ExampleMode, channels_last=route == CHANNELS_LAST, keep_class_weights=keep_class_weights
            )
            try:
                with no_stored_examples(model):
                    outputs = _grouped(model, function, columns, call, make_mode)
                routes[key] = route
                return outputs
            except RuntimeError as error:
                if not _is_limit_of_route(error):
                    raise
                route, cause = route + 1, str(error).partition("\n")[0][:200]
        # If this fails too, the fault is the caller's, and the next call tries the fast route again.
        outputs = one_by_one(model, function, columns, call, keep_class_weights)
    routes[key] = ONE_BY_ONE
    if cause:
        message = f"{type(model).__name__} runs one example at a time, which is exact but slow. The cause: {cause}"
        warnings.warn(message, SlowPathWarning, stacklevel=2)
    return outputs


def _is_limit_of_route(error: RuntimeError) -> bool:
    """Whether torch, or a rule of ours, is saying that it cannot run an op under vmap or in this layout."""
    if is_out_of_memory(error) or is_capturing():
        return False
    if isinstance(error, NotImplementedError):
        return True
    # Anything that other code raises by itself would be raised on every route, or is a bug to be seen.
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    raised_in_python = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return not raised_in_python or last.tb_frame.f_globals.get("__name__", "").partition(".")[0] == "torch"


def _grouped(
    model: nn.Module, function: Callable[..., Any], columns: Sequence[Any], call: Call | None, make_mode: _MakeMode
) -> Outputs:
    """One vmap for the batch, or one for each group of examples that take the same branches."""
    pending: list[Tensor | None] = [None]
    done: list[tuple[Any, Outputs]] = []
    while pending:
        rows = pending.pop()
        try:
            done.append((rows, _vmapped(model, function, columns, rows, call, make_mode)))
        except Diverged as branch:
            everyone = torch.arange(len(branch.choices)) if rows is None else rows
            pending += [everyone[branch.choices == choice] for choice in branch.choices.unique()]
            if len(pending) + len(done) > _MAX_GROUPS:
                raise NotImplementedError("its examples take many different branches") from None
    if len(done) == 1:
        return done[0][1]
    tensors, rebuild = join_outputs([outputs for _, outputs in done])
    order = torch.cat([rows for rows, _ in done]).argsort()
    return [tensor[order] for tensor in tensors], rebuild


def _vmapped(
    model: nn.Module,
    function: Callable[..., Any],
    columns: Sequence[Any],
    rows: Tensor | None,
    call: Call | None,
    make_mode: _MakeMode,
) -> Outputs:
    tensors = [column if rows is None else column[rows] for column in columns if isinstance(column, Tensor)]
    part = Pass(call, rows) if call else None
    results: list[Outputs] = []

    def one(*example: Tensor) -> tuple[()]:
        mode, given = make_mode(model, part, len(tensors[0])), iter(example)
        try:
            with mode:
                output = function(*(next(given) if isinstance(column, Tensor) else _Unsplit() for column in columns))
        finally:
            if mode.snapshot:
                mode.snapshot.require_unchanged()
        mode.check_watched()
        note_activations(model, tensors[0], mode.bytes_per_example)
        leaves, rebuild = split_output(output)
        mode.refuse_stale(leaves)
        results.append(([mode.rows(leaf).contiguous() if mode.relaid else mode.rows(leaf) for leaf in leaves], rebuild))
        return ()

    torch.func.vmap(one, randomness="different")(*tensors)
    if call:
        _refuse_escapes(results[0][0], tensors, call.params)
    return results.pop()


class _Unsplit:
    """Stands in under vmap for one example's Python value. A model that only passes it along stays fast."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise NotImplementedError("it reads a Python list with one item for each example")

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __hash__ = __str__ = __format__ = _refuse


def _refuse_escapes(outputs: Sequence[Tensor], inputs: Sequence[Tensor], params: Sequence[Tensor]) -> None:
    """A parameter that reached the output unseen by the mode, as in TorchScript, would lose its gradient."""
    if not leaves_behind(outputs, stop_at=inputs).isdisjoint(map(id, params)):
        raise NotImplementedError("it uses a parameter inside TorchScript, an extension or a cached tensor")
