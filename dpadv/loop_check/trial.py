"""One run of a program on a made-up batch, and what each row's gradient would then be made from."""

from __future__ import annotations

import functools
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpadv.loop_check import op_kinds
from dpadv.loop_check.axes import Axis
from dpadv.loop_check.draws import SharedDraws
from dpadv.loop_check.graph import Op, Rows, Value
from dpadv.loop_check.made_up import Lineup, Style, stand_in, widest
from dpadv.loop_check.program import Guess, Program, is_readable
from dpadv.loop_check.replay import Replay
from dpadv.loop_check.trees import substituted

_CPU = torch.device("cpu")
_PLACEMENT_OPTIONS = ("device", "generator", "pin_memory")
_FLOOR = 1e-6  # below this share of a row, a value is compared by its difference and not by its ratio


class Trial(Replay):
    """It runs on the CPU in float64, with a cheap stand-in for each model.

    Afterwards `inputs` and `gradients` hold a few numbers for each row, which change if anything in the row does.
    """

    def __init__(self, program: Program, guess: Guess, lineup: Lineup, draws: SharedDraws) -> None:
        super().__init__(program, guess, lineup.rows)
        self.lineup, self._draws = lineup, draws
        self._places = {op: place for place, op in enumerate(program.ops)}
        self._inputs: list[Tensor] = []
        self._gradients: dict[tuple[int, int], Any] = {}
        self._running: Op | None = None
        self._outsiders = 0

    def run(self) -> None:
        self._draws.begin(self.rows, self.lineup.kept)
        super().run()
        gradients = [_fingerprint(rows) for _, rows in sorted(self._gradients.items())]
        self.inputs, self.everything = torch.cat(self._inputs, 1), torch.cat([*self._inputs, *gradients], 1)

    def batch_part(self, op: Op) -> list[Any]:
        key = self._places[op]
        if type(op.func) is not Rows:  # a cut
            return [self.lineup.values(torch.zeros(1, dtype=dtype), shape[1:], key) for shape, dtype in op.results]
        sample, shape, dim = op.func.sample, op.func.shape, op.func.dim
        if dim is None:
            return [Lineup(self.lineup.style, 1, (0,)).values(sample, shape, key)[0]]
        # Where the loop cuts its batch, the whole batch's size must not pass for the part's.
        lineup = self.lineup if op.func.size == self.program.size else Lineup(self.lineup.style, self.rows + 5, ())
        made = lineup.values(sample, shape[:dim] + shape[dim + 1 :], key)
        return [made.movedim(0, dim).contiguous() if dim else made]

    def outside(self, tensor: Tensor, axis: Axis | None) -> Tensor:
        self._outsiders += 1
        made = tensor.detach().to(_CPU, widest(tensor.dtype), copy=True)
        if axis:
            rows = axis.split(made, self.program.size)
            if (rows == rows[0]).all():
                rows = rows[:1].expand(self.rows, *rows.shape[1:])
            else:
                rows = self.lineup.values(made, rows.shape[1:], -self._outsiders)
            made = axis.joined(rows)
        elif not is_readable(tensor) and made.numel() and (made == made.flatten()[0]).all():
            varied = Lineup(Style("unit"), 1, (0,)).values(made, made.shape, -self._outsiders)[0]
            made = varied if made.numel() > 1 or not made.any() else made
        return made.requires_grad_(tensor.requires_grad and not isinstance(tensor, nn.Parameter))

    def operand(self, op: Op, value: Value) -> Any:
        # A length that the batch sets is a matter of padding, which is tried on real records.
        return op.pinned[value] if value in op.pinned else super().operand(op, value)

    def call(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        self._running = self._draws.caller = op
        if op.name in op_kinds.CONVERSIONS:
            return args[0].to(widest(op.results[0][1]))
        if op.name == "one_hot":  # left to itself, it takes its width from the largest label
            args, kwargs = (args[0], op.results[0][0][-1]), {}
        kwargs = {name: value for name, value in kwargs.items() if name not in _PLACEMENT_OPTIONS}
        args, kwargs = substituted((args, kwargs), _for_cpu)
        with self._draws:
            result = op.func(*args, **kwargs)
        if op.in_custom_function and op.name in op_kinds.STEPS:
            return result + args[0] - args[0].detach()  # the Function is there to give this op a gradient
        return result

    def each_alone(self, op: Op, rows: int, leaves: list[Any]) -> list[Any]:
        func, place = op.func, self._places[op]
        pairs = zip(leaves, func.axes, strict=True)
        inputs = [found for leaf, axis in pairs if (found := _by_row(leaf, axis, rows)) is not None]
        if is_goal := op in self.program.goals:
            self._inputs += map(_fingerprint, inputs)
        outputs: list[Any] = []
        for index, output in enumerate(func.outputs):
            if (op, index) not in self.program.used:
                outputs.append(None)
                continue
            made = stand_in(inputs, output.shape, index, self.lineup.style)
            if not output.requires_grad:
                made = made.detach() if output.dtype.is_floating_point else (made > 0.5).to(output.dtype)
            else:
                made = made + torch.zeros((), requires_grad=True)
                if is_goal:
                    self._gradients[place, index] = torch.zeros_like(made).reshape(rows, -1)
                    made.register_hook(functools.partial(self._keep, (place, index), rows if func.takes_mean else 1))
            outputs.append(output.placement.join(made.clone()))
        return outputs

    def _keep(self, key: tuple[int, int], scale: int, grad: Tensor | None) -> None:
        if grad is not None and self._running in self.program.backwards:
            self._gradients[key] += scale * grad.detach().reshape(self.rows, -1)


def _for_cpu(leaf: Any) -> Any:
    return widest(leaf) if isinstance(leaf, torch.dtype) else _CPU if isinstance(leaf, torch.device) else leaf


def _by_row(leaf: Any, axis: Axis | None, rows: int) -> Tensor | None:
    """An argument as floats, [rows, n]. One that the examples share is repeated for each."""
    if isinstance(leaf, list | tuple) and axis:
        leaf = [zlib.crc32(repr(item).encode()) / 2**32 for item in leaf]
    elif isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biuf":
        return _by_row(leaf.tolist(), axis, rows)
    elif not isinstance(leaf, Tensor | np.ndarray | int | float):
        return None
    values = torch.as_tensor(leaf).double()
    return (
        (axis.split(values, rows) if axis else values.expand(rows, *values.shape))
        .flatten(1 if values.dim() else 0)
        .reshape(rows, -1)
    )


def _fingerprint(rows: Tensor) -> Tensor:
    """[rows, 3]. Positive and negative entries are added up apart, so that nothing cancels."""
    rows = rows.detach()
    weights = 1 + torch.rand(rows.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.float32).double()
    finite = rows.isfinite()
    values = torch.where(finite, rows, 0)
    parts = torch.stack([values.relu() @ weights, (-values).relu() @ weights], 1)
    parts = (parts + _FLOOR * (1 + parts.sum(1, keepdim=True))).log().nan_to_num()
    return torch.cat([parts, ((1 + ~finite) * weights).sum(1, keepdim=True).log1p()], 1)


def count_alike(first: Tensor, second: Tensor, tolerance: float) -> int:
    """How many rows two batches have in common, in whatever order."""
    close = torch.cdist(first, second, p=float("inf")) <= tolerance
    return int(min(close.any(1).sum(), close.any(0).sum()))
