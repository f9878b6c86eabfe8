"""How an attack calls a model: in eval mode, with no per-example gradients, and with rows kept apart."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dpadv.gradients import channels_last_ops, map_examples, plain_calls
from dpadv.gradients.channels_last import safe_pooling
from dpadv.internals import has_forward_hooks

# Stock layers that, in eval mode, work on each row alone however they are configured.
_ROWWISE_LAYERS = frozenset(
    getattr(nn, name)
    for name in """Sequential Identity Linear Conv1d Conv2d Conv3d GroupNorm Dropout Dropout2d ReLU ReLU6 LeakyReLU ELU
    SELU GELU SiLU Mish Tanh Sigmoid MaxPool2d AvgPool2d AdaptiveAvgPool2d AdaptiveMaxPool2d""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Victim:
    """A model as a function from inputs to logits."""

    model: nn.Module
    rowwise: bool

    def __call__(self, x: Tensor) -> Tensor:
        if self.rowwise:
            with channels_last_ops(x):
                return _logits(self.model(x))
        (logits,), _ = map_examples(self.model, lambda one: _logits(self.model(one)), [x.unsqueeze(1)], None)
        return logits[:, 0] if logits.dim() > 2 else logits  # a model may squeeze its batch of one

    def laid_out(self, x: Tensor) -> Tensor:
        """Images as channels_last, which is faster. Other models get that from the engine, where it is safe."""
        return x.to(memory_format=torch.channels_last) if self.rowwise and x.dim() == 4 else x


@contextmanager
def as_victim(model: nn.Module) -> Iterator[Victim]:
    model = getattr(model, "_module", model)  # from under a GradSampleModule
    modes = [(layer, layer.training) for layer in model.modules()]
    try:
        model.eval()
        rowwise = _is_rowwise(model)
        with plain_calls(), grey_filters_channels_last(model) if rowwise else _safe_if_relaid(model):
            yield Victim(model, rowwise)
    finally:
        for layer, training in modes:
            layer.training = training


def _safe_if_relaid(model: nn.Module) -> AbstractContextManager[Any]:
    """For the backward pass of a model whose weights the trainer made channels-last, if it uses checkpoints."""
    relaid = (p for p in model.parameters() if p.dim() == 4 and (p.stride(1), p.stride(3)) == (1, p.shape[1]))
    return next((safe_pooling(param.device) for param in relaid), nullcontext())


@contextmanager
def grey_filters_channels_last(model: nn.Module) -> Iterator[None]:
    """With one channel, only the filters' strides can tell a convolution to give channels_last. The values stay."""
    grey = [(p, p.data) for p in model.parameters() if p.dim() == 4 and p.shape[1] == 1 and p.is_contiguous()]
    try:
        for param, data in grey:
            param.data = data.as_strided(data.shape, (data.stride(0), 1, *data.stride()[2:]))
        yield
    finally:
        for param, data in grey:
            param.data = data


def _is_rowwise(model: nn.Module) -> bool:
    """Whether the model is known not to mix rows. Its class can promise that with `rowwise = True`."""
    if has_forward_hooks(model):
        return False
    if isinstance(model, nn.Flatten):
        return model.start_dim > 0
    if vars(type(model)).get("rowwise"):  # not inherited: a subclass may change forward
        return True
    return type(model) in _ROWWISE_LAYERS and all(map(_is_rowwise, model.children()))


def _logits(output: Any) -> Tensor:
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise ValueError(f"The model returned a {type(output).__name__}, but an attack needs logits: wrap the model.")
    return logits
