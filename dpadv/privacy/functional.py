"""The functional API: per-example gradients and their clipped sum, for a model and a loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpadv.devices import without_tf32
from dpadv.gradients import ExampleGradients, example_gradients
from dpadv.gradients.batching import pieces
from dpadv.privacy.clipping import Clipping, zero_sum
from dpadv.privacy.randomness import Secrets, devices_of, secret_rng

Inputs = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


def per_example_grads(
    model: nn.Module, loss_fn: Callable[..., Tensor], inputs: Inputs, *targets: Tensor, seed: int | None = None
) -> dict[str, Tensor]:
    """The gradient of `loss_fn(model(inputs), *targets)` for each example alone, as {name: [B, *shape]}.

    `inputs` is a tensor, or a tuple or dict of the model's arguments. The model and the loss see a
    batch of one, and a loss that is not a scalar is averaged. `.grad` is left alone. Dropout masks
    are secret unless `seed` is given.
    """
    params = _trainable(model)
    parts = [
        [grads.dense(param) for param in params.values()]
        for grads in _gradients(model, loss_fn, inputs, targets, seed, None)
    ]
    return {name: torch.cat(rows) if len(rows) > 1 else rows[0] for name, *rows in zip(params, *parts, strict=True)}


def clipped_grad_sum(
    model: nn.Module,
    loss_fn: Callable[..., Tensor],
    inputs: Inputs,
    *targets: Tensor,
    max_grad_norm: float | Sequence[float],
    automatic: bool = False,
    max_physical_batch_size: int | None = None,
    seed: int | None = None,
) -> dict[str, Tensor]:
    """The sum of the `per_example_grads`, each clipped to `max_grad_norm`, as {name: tensor}. No noise is added.

    Adding or removing an example moves the result by at most `max_grad_norm`, whatever it holds: a
    non-finite gradient counts as zero. A sequence gives one bound for each trainable parameter.
    A large batch is worked through in pieces that suit the device.
    """
    clipping = Clipping(tuple(max_grad_norm) if isinstance(max_grad_norm, Sequence) else max_grad_norm, automatic)
    params = _trainable(model)
    sums = {name: zero_sum(param) for name, param in params.items()}
    for grads in _gradients(model, loss_fn, inputs, targets, seed, max_physical_batch_size):
        clipping.add(grads, list(params.values()), list(sums.values()))
        del grads  # or two pieces are in memory at once
    return sums


def _trainable(model: nn.Module) -> dict[str, Tensor]:
    params: dict[str, Tensor] = {name: param for name, param in model.named_parameters() if param.requires_grad}
    if not params:
        raise ValueError("No parameter of the model requires grad, so there is no gradient to take.")
    return params


def _gradients(
    model: nn.Module,
    loss_fn: Callable[..., Tensor],
    inputs: Inputs,
    targets: Sequence[Tensor],
    seed: int | None,
    rows: int | None,
) -> Iterator[ExampleGradients]:
    columns = (
        [inputs] if isinstance(inputs, Tensor) else [*(inputs.values() if isinstance(inputs, Mapping) else inputs)]
    )
    batch = [*columns, *targets]
    if not all(isinstance(column, Tensor) and column.dim() for column in batch):
        raise ValueError("Inputs and targets must be tensors with one row an example. Pass options by keyword.")
    if len({len(column) for column in batch}) != 1:
        raise ValueError(f"Inputs and targets have {[len(column) for column in batch]} rows: they must be equal.")
    if rows is not None and rows < 1:
        raise ValueError(f"max_physical_batch_size is {rows}, but it must be at least 1.")

    def example_loss(*example: Tensor) -> Any:
        own = example[: len(columns)]
        output = model(**dict(zip(inputs, own, strict=True))) if isinstance(inputs, Mapping) else model(*own)
        return loss_fn(output, *example[len(columns) :])

    secrets, devices = Secrets(seed), devices_of(model, *batch)
    for piece in pieces(model, columns[0], rows):
        with secret_rng(secrets.key("dropout", piece.start), *devices), without_tf32(*devices):
            grads = [example_gradients(model, example_loss, *(column[piece] for column in batch))]
        yield grads.pop()
