"""What the backward pass leaves behind, and how it becomes per-example gradients.

A `Tape` collects the `Call`s, or forward passes, that a backward pass has reached. A call is one
`Pass`, or several when its examples took different branches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dpadv.gradients.batch import ExampleGradients
from dpadv.gradients.forms import Blocks, Dense, Form, Outer, Standardised, combine, settled, spread
from dpadv.gradients.guards import PrivacyError
from dpadv.gradients.standardisation import Formula, Tracer
from dpadv.internals import version, view_base, will_execute
from dpadv.scope import plain_calls
from dpadv_kernels import Jacobian
from dpadv_kernels.precision import without_autocast

# From the output gradient and the saved tensors to (weight, its per-example gradient).
Recorder = Callable[..., Iterator[tuple[Tensor, Form]]]
_WORTH_A_CALL = 2**15  # entries of a weight, from which a backward call for each example beats one vmap


class Tape:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.reached = 0  # how many calls there have ever been

    def clear(self) -> None:
        for call in self.calls:
            call.forget()
        self.calls = []


class Call:
    """One forward pass over `size` examples. `tag` is the caller's, to tell batches apart."""

    def __init__(self, tape: Tape, params: Sequence[Tensor], size: int, tag: Any = None) -> None:
        self.tape, self.params, self.size, self.tag = tape, params, size, tag
        self.passes: list[Pass] = []
        self.one_by_one = False
        self.recorded = 0  # how many gradients it has kept since it was last cleared
        # The anchor stands in for the parameters: a backward pass that would have filled their
        # .grad reaches it, and one that wants only the input's gradient does not.
        self.root = torch.zeros((), requires_grad=True)
        with torch.enable_grad():
            self.anchor = self.root.clone()

    def is_wanted(self) -> bool:
        """In a backward pass: whether it is after the parameters' gradients."""
        if torch.is_grad_enabled():
            raise PrivacyError(
                "create_graph=True cannot go through a private model: the second-order gradient would be lost or "
                "unclipped. Take the input gradient inside the model's forward, or drop create_graph."
            )
        return will_execute(self.anchor.grad_fn)

    def forget(self) -> None:
        for part in self.passes:
            part.uses, part.held = [], []
        self.passes, self.recorded = [], 0


class Pass:
    """The rows of a call that ran together; all of them if `rows` is None."""

    def __init__(self, call: Call, rows: Tensor | None = None) -> None:
        self.call, self.rows = call, rows
        self.uses: list[tuple[Tensor, Form]] = []
        self.held: list[tuple[Tensor, int]] = []
        # The parameters, and the tensors computed from parameters alone, by id.
        self.shared: dict[int, Tensor] = {id(param): param for param in call.params}
        self.tracer = Tracer(call.params)

    def tap(self, out: Tensor, recorder: Recorder, *saved: Tensor) -> Tensor:
        """`out`, marked so that `recorder` sees its gradient."""
        return _Tap.apply(out, self.call.anchor, self, recorder, *(tensor.detach() for tensor in saved))

    def keep(self, weight: Tensor, form: Form) -> None:
        if not self.call.passes:
            self.call.tape.calls.append(self.call)
            self.call.tape.reached += 1
        if not self.uses:
            self.call.passes.append(self)
        # Now, while the pair is still in the cache, and so that it can be freed.
        form = settled(form, gram_allowed=self.tracer.standardised(weight) is None)
        self.uses.append((weight, form))
        self.call.recorded += 1
        self.held += [(value, version(value)) for value in vars(form).values() if isinstance(value, Tensor)]

    def by_parameter(self, jacobians: dict[tuple[int, Formula], Jacobian]) -> Iterator[tuple[Tensor, Form]]:
        """Passes that are given the same `jacobians` share them, so that their uses of a weight can be joined."""
        if any(version(tensor) != count for tensor, count in self.held):
            raise PrivacyError(
                "A layer's input was changed in place between backward() and the step, which needs it for the "
                "per-example gradients. Change a copy, or change it after the step."
            )
        derived = defaultdict(list)
        for weight, form in self.uses:
            if weight.is_leaf:
                yield weight, form
            elif direct := _through_view(weight, form):
                yield direct
            else:
                derived[weight].append(form)
        for weight, forms in derived.items():
            if traced := self.tracer.standardised(weight):
                if (key := (id(traced.param), traced.formula)) not in jacobians:
                    jacobians[key] = traced.jacobian()
                yield traced.param, Standardised.of(forms, jacobians[key])
            else:
                yield from _pull_back(weight, combine(forms).dense(), self.call.params)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, anchor: Tensor, part: Pass, recorder: Recorder, *saved: Tensor) -> Tensor:
        ctx.part, ctx.recorder = part, recorder
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return out.detach()  # returning `out` itself would make a view that in-place ops refuse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is not None and ctx.part.call.is_wanted():
            with without_autocast(grad.device.type):
                for weight, form in ctx.recorder(grad, *ctx.saved_tensors):
                    ctx.part.keep(weight, form)
        return grad if ctx.needs_input_grad[0] else None, *[None] * (len(ctx.needs_input_grad) - 1)


def _through_view(view: Tensor, form: Form) -> tuple[Tensor, Form] | None:
    """The parameter's gradient without B dense copies, where `view` reshapes, transposes or slices it."""
    param = view_base(view)
    if param is None or not param.is_leaf or not param.requires_grad or not param.is_contiguous():
        return None
    offset = int(view.storage_offset() - param.storage_offset())
    if isinstance(form, Dense) and view.is_contiguous() and view.numel() == param.numel():
        return param, Dense(form.grads.reshape(-1, *param.shape))
    if param.dim() != 2 or view.dim() != 2:
        return None
    if view.shape == param.shape[::-1] and view.stride() == param.stride()[::-1]:
        return param, replace(form, a=form.g, g=form.a) if isinstance(form, Outer) else Dense(form.dense().mT)
    first, within_row = divmod(offset, param.shape[1])
    if view.stride() == param.stride() and view.shape[1] == param.shape[1] and not within_row:
        return param, form if len(view) == len(param) else Blocks(
            ((range(first, first + len(view)), form),), len(param)
        )
    return None


def _pull_back(weight: Tensor, grads: Tensor, params: Sequence[Tensor]) -> Iterator[tuple[Tensor, Form]]:
    """From the gradients of a function of the parameters, computed once for the batch, to theirs."""
    reached = leaves_behind([weight])
    params = [param for param in params if id(param) in reached]
    if not params:
        return iter(())

    def one(grad: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(weight, params, grad, retain_graph=True, materialize_grads=True)

    pulled: Sequence[Tensor] = ()
    with plain_calls(), torch.autograd.set_multithreading_enabled(False):
        if weight.device.type != "cpu" or weight.numel() < _WORTH_A_CALL:
            pulled = torch.func.vmap(one)(grads.to(weight.dtype))
        else:  # one example's intermediate values stay in the cache
            for example, grad in enumerate(grads):
                own = one(grad.to(weight.dtype))
                pulled = pulled or [_rows_like(row, len(grads)) for row in own]
                for rows, row in zip(pulled, own, strict=True):
                    rows[example] = row
    return ((param, Dense(rows.detach())) for param, rows in zip(params, pulled, strict=True))


def _rows_like(row: Tensor, count: int) -> Tensor:
    strides = torch.empty_like(row, device="meta").stride()
    return row.new_empty_strided((count, *row.shape), (row.numel(), *strides))


def leaves_behind(outputs: Iterable[Tensor], stop_at: Iterable[Tensor] = ()) -> set[int]:
    """The ids of the leaf tensors that the outputs' graph reaches."""
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in stop_at)}
    pending: list[Any] = [tensor.grad_fn for tensor in outputs]
    leaves = set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(id(node.variable))
    return leaves


def gradients_of(calls: Sequence[Call], size: int) -> ExampleGradients:
    """Add up the calls, in each of which row b is the same record."""
    uses: dict[Tensor, list[Form]] = defaultdict(list)
    jacobians: dict[tuple[int, Formula], Jacobian] = {}
    with torch.no_grad(), without_autocast("cpu"), without_autocast("cuda"):
        for call in calls:
            pieces = defaultdict(list)
            for part in call.passes:
                for param, form in part.by_parameter(jacobians):
                    if part.rows is None:
                        uses[param].append(form)
                    else:
                        pieces[param].append((part.rows, form))
            for param, partial in pieces.items():
                uses[param] += spread(partial, size)
        return ExampleGradients({param: combine(forms) for param, forms in uses.items()}, size)
