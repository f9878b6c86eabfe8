"""The route for what vmap cannot run: the plain model, once for each example."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpadv.gradients.channels_last import safe_pooling
from dpadv.gradients.class_losses import as_one_example, cancels_class_weights, mean_over_examples
from dpadv.gradients.forms import Dense
from dpadv.gradients.guards import Snapshot, refuse_statistics
from dpadv.gradients.outputs import Outputs, join_outputs, split_output
from dpadv.gradients.tape import Call, Pass
from dpadv.scope import plain_calls


class _NoStatistics(TorchFunctionMode):
    def __init__(self, keep_class_weights: bool) -> None:
        super().__init__()
        self._keep_class_weights = keep_class_weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        refuse_statistics(func, args, kwargs or {})
        if self._keep_class_weights and cancels_class_weights(func, args, kwargs or {}):
            return mean_over_examples(func, args[0], args[1], as_one_example, **kwargs)
        return func(*args, **(kwargs or {}))


def one_by_one(
    model: nn.Module, function: Callable[..., Any], columns: Sequence[Any], call: Call | None, keep_class_weights: bool
) -> Outputs:
    moving = [i for i, column in enumerate(columns) if call and isinstance(column, Tensor) and column.requires_grad]
    examples, results = [], []
    snapshot = Snapshot(model)
    try:
        for row in range(len(columns[0])):
            example = [column[row] for column in columns]
            leaves = [example[i].detach().requires_grad_() for i in moving]
            for i, leaf in zip(moving, leaves, strict=True):
                example[i] = leaf.clone()  # the model may write to its input
            with _NoStatistics(keep_class_weights), safe_pooling(columns[0].device):
                results.append(split_output(function(*example)))
            examples.append((leaves, results[-1][0]))
            snapshot.forget_attributes()
    finally:
        snapshot.require_unchanged()
    stacked = join_outputs([([tensor[None] for tensor in tensors], rebuild) for tensors, rebuild in results])
    if call is None:
        return stacked
    call.one_by_one = True
    tensors = _Replay.apply(Pass(call), examples, stacked[0], call.anchor, *(columns[i] for i in moving))
    return list(tensors), stacked[1]


class _Replay(torch.autograd.Function):
    """Stands for the examples' separate graphs, and runs their backward passes in turn."""

    @staticmethod
    def forward(ctx: Any, part: Pass, examples: list[Any], stacked: list[Tensor], *inputs: Tensor) -> Any:
        ctx.part, ctx.examples, ctx.device = part, examples, stacked[0].device
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in stacked)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.part.call
        wanted = call.is_wanted()
        dense: dict[Tensor, Tensor] = {}
        input_grads = []
        before = [param.grad for param in call.params]
        try:
            for row, (leaves, outputs) in enumerate(ctx.examples):
                for tensor in (*call.params, *leaves):
                    tensor.grad = None
                pairs = zip(outputs, grads, strict=True)
                roots = [(out, grad[row]) for out, grad in pairs if grad is not None and out.requires_grad]
                # Through .grad, because reentrant checkpointing allows nothing else.
                with plain_calls(), torch.autograd.set_multithreading_enabled(False), safe_pooling(ctx.device):
                    torch.autograd.backward([out for out, _ in roots], [grad for _, grad in roots], retain_graph=True)
                input_grads.append([torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves])
                for param in call.params:
                    if wanted and param.grad is not None:
                        if param not in dense:
                            dense[param] = param.new_zeros(call.size, *param.shape)
                        dense[param][row] = param.grad.to_dense()
        finally:
            for param, grad in zip(call.params, before, strict=True):
                param.grad = grad
        for param, rows in dense.items():
            ctx.part.keep(param, Dense(rows))
        return None, None, None, None, *(torch.stack(rows) for rows in zip(*input_grads, strict=True))
