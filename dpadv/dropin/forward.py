"""A private model's forward pass: each example runs alone, and the outputs are laid out as the batch's would be."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dpadv.attacks.victim import in_eval_mode
from dpadv.devices import autocast_dtype, backward_without_tf32, without_tf32
from dpadv.dropin.arguments import Arguments, by_example, map_arguments, one_made_up_example, without_rows
from dpadv.dropin.input_layout import InputLayout
from dpadv.dropin.output_layout import OutputLayout
from dpadv.dropin.patch import Patch
from dpadv.dropin.run import PrivateRun
from dpadv.dropin.trials import Dims, PlainModel
from dpadv.gradients.forms import widened
from dpadv.gradients.outputs import Placement, Rebuild
from dpadv.gradients.tape import Call, Tape
from dpadv.loop_check.axes import Axis
from dpadv.loop_check.each_alone import EachAlone, Output
from dpadv.loop_check.layouts import dtype_before_widening
from dpadv.loop_check.opaque import trace_each_alone
from dpadv.privacy.randomness import devices_of, secret_rng
from dpadv.scope import scope


class Owner(Protocol):
    """The private model that a forward pass belongs to."""

    run: PrivateRun
    loss_reduction: str
    recording: bool

    def guard(self, params: list[Tensor]) -> None: ...


class PrivateForward(Patch):
    def __init__(self, module: nn.Module, owner: Owner, batch_dim: int, shared: Collection[str | int]) -> None:
        super().__init__(module)
        self.owner = owner
        plain = PlainModel(module, self.original)
        self._inputs, self._outputs = (
            InputLayout(plain, batch_dim, shared),
            OutputLayout(plain, batch_dim, owner.loss_reduction),
        )
        self._takes_mean = owner.loss_reduction == "mean"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if scope.plain or not (self.module.training or torch.is_grad_enabled()):
            return self.original(*args, **kwargs)
        return self._private(args, kwargs)

    @torch.compiler.disable
    def _private(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Hugging Face would divide each example's loss by this count over the whole batch.
        kwargs.pop("num_items_in_batch", None)
        arguments, run = Arguments(args, kwargs), self.owner.run
        # Disabled, the gradients go to a tape that nobody reads.
        tape = run.tape if self.owner.recording else Tape()
        made: list[Any] = []

        def compute(leaves: list[Any]) -> tuple[list[Tensor], EachAlone]:
            outputs, func, rebuild = self._compute(arguments.with_leaves(leaves), dtypes, tape, run.keys.key("dropout"))
            made.extend((func.call(), rebuild))
            return outputs, func

        moment = run.moment()
        dtypes = [dtype_before_widening(leaf) for leaf in arguments.leaves]
        outputs, traced = trace_each_alone(arguments.leaves, compute, base=run.base_taint(), is_model=True)
        call, rebuild = made
        if call:
            run.note_call(call, self.owner, moment, traced)
        return rebuild(outputs)

    def _rerun(
        self,
        arguments: Arguments,
        dtypes: list[Any],
        training: bool,
        rows: int,
        leaves: list[Any],
        tape: Tape,
        repeatable: bool,
    ) -> list[Tensor]:
        key = bytes(32) if repeatable else self.owner.run.keys.key("dropout")
        with in_eval_mode(self.module) if repeatable or not training else nullcontext():
            return self._compute(arguments.with_leaves(leaves), dtypes, tape, key)[0]

    def _compute(
        self, arguments: Arguments, dtypes: list[Any], tape: Tape, key: bytes
    ) -> tuple[list[Tensor], EachAlone, Rebuild]:
        size = self._inputs.batch_size(arguments)
        # Inside the model each example's gradient is its own loss's, so a mean's 1/B is taken off and put back.
        scale = size if size and self._takes_mean else 1
        arguments = arguments.with_leaves(
            [_entering(*pair, 1 / scale) for pair in zip(arguments.leaves, dtypes, strict=True)]
        )
        params: list[Tensor] = [param for param in self.module.parameters() if param.requires_grad]
        call = Call(tape, params, size) if torch.is_grad_enabled() else None
        devices = devices_of(self.module, *(leaf for leaf in arguments.leaves if isinstance(leaf, Tensor)))
        if call:
            self.owner.guard(params)
            self.owner.run.precision = next(filter(None, map(autocast_dtype, devices)), None)
        with secret_rng(key, *devices), without_tf32(*devices):
            note_draws = self.owner.run.keys.watch_draws(*devices)
            rows, dims, placements, rebuild = self._rows(arguments, call) if size else self._no_rows(arguments, call)
            note_draws()
        described = [
            Output(where, row.shape[1:], row.dtype, row.requires_grad)
            for row, where in zip(rows, placements, strict=True)
        ]
        if self._takes_mean:
            # In float32: a 1/B that was rounded to 16 bits would let one record change all the others.
            rows = [_RescaledGradient.apply(widened(row), scale) if row.requires_grad else row for row in rows]
        outputs = [where.join(row) for row, where in zip(rows, placements, strict=True)]
        backward_without_tf32(outputs)
        rerun = functools.partial(self._rerun, arguments.with_leaves([]), dtypes, self.module.training)
        axes = [None if dim is None else Axis(dim) for dim in dims]
        func = EachAlone(axes, size, described, rerun, weakref.ref(call) if call else lambda: None, self._takes_mean)
        return outputs, func, rebuild

    def _rows(self, arguments: Arguments, call: Call | None) -> tuple[list[Tensor], Dims, list[Placement], Rebuild]:
        dims = self._inputs.dims(arguments)
        leader, _ = self._inputs.leader(arguments)
        split = {index: dim for index, dim in [(leader, dims[leader]), *enumerate(dims)] if dim is not None}
        columns = {index: by_example(arguments.leaves[index], dim) for index, dim in split.items()}
        rows, rebuild = map_arguments(self.module, self.original, arguments, columns, call)
        return rows, dims, self._outputs.placements(arguments, dims, [row.shape[1:] for row in rows]), rebuild

    def _no_rows(self, arguments: Arguments, call: Call | None) -> tuple[list[Tensor], Dims, list[Placement], Rebuild]:
        made_up = arguments.with_leaves(one_made_up_example(arguments.leaves))
        rows, dims, placements, rebuild = self._rows(made_up, None)
        return without_rows(rows, [*arguments.leaves, call and call.anchor]), dims, placements, rebuild


def _entering(leaf: Any, dtype: torch.dtype | None, scale: float) -> Any:
    """`dtype` is for another part's 16-bit output, which was widened in case it went to the loss."""
    if not isinstance(leaf, Tensor) or not leaf.requires_grad or isinstance(leaf, nn.Parameter):
        return leaf
    return _RescaledGradient.apply(leaf, scale).to(dtype or leaf.dtype)


class _RescaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: float) -> Tensor:
        ctx.scale, ctx.contiguous = scale, tensor.is_contiguous()
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        # The engine may have run channels-last, and an attack may take a view of its input's gradient.
        return (grad.contiguous() if ctx.contiguous else grad) * ctx.scale, None
