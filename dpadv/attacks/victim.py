"""How an attack calls a model: in eval mode, with no per-example gradients, and with rows kept apart."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from dpadv.attacks.functions import Function, Model, as_module, thawed
from dpadv.attacks.outputs import Outputs, Reader
from dpadv.gradients import PrivacyError, channels_last_ops, map_examples
from dpadv.gradients.channels_last import safe_pooling
from dpadv.internals import has_forward_hooks, is_batched, own_buffers, own_parameters
from dpadv.scope import plain_calls

# Stock layers that, in eval mode, work on each row alone however they are configured.
_ROWWISE_LAYERS = frozenset(
    getattr(nn, name)
    for name in """Sequential Identity Linear Conv1d Conv2d Conv3d GroupNorm Dropout Dropout2d ReLU ReLU6 LeakyReLU ELU
    SELU GELU SiLU Mish Tanh Sigmoid MaxPool2d AvgPool2d AdaptiveAvgPool2d AdaptiveMaxPool2d""".split()  # noqa: SIM905
)


class Victim:
    """A model as a function from inputs to predictions."""

    def __init__(self, model: nn.Module, rowwise: bool) -> None:
        self.model, self.rowwise, self._read = model, rowwise, Reader(model)
        self._dtypes: dict[torch.dtype, torch.dtype] = {}

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None) -> Outputs:
        """`dtype` is that of the user's inputs, if `x` has been widened since."""
        if (dtype := dtype or x.dtype) not in self._dtypes:
            self._dtypes[dtype] = input_dtype(self.model, dtype)
        x = x.to(self._dtypes[dtype])
        if self.rowwise:
            with channels_last_ops(x):
                return self._read(x, remember=True)
        seen: list[Outputs] = []

        def one(example: Tensor) -> tuple[Tensor, ...]:
            # On the slow path, there is no telling whether the ops depend on the example.
            seen.append(outputs := self._read(example, remember=is_batched(example)))
            return (outputs.raw,) if self._read.ends_in_layer else (outputs.raw, outputs.logits)

        tensors, _ = map_examples(self.model, one, [x.unsqueeze(1)], None)
        if len({(outputs.ending == "sigmoid", outputs.half) for outputs in seen}) > 1:
            raise PrivacyError(
                "The model's last op or its precision differs between examples, so one would change how another is "
                "attacked. Make every branch end in the same layer."
            )
        predictions = [tensor.squeeze(1) for tensor in tensors]
        return Outputs(predictions[0], predictions[-1], seen[0].ending, seen[0].half)

    def laid_out(self, x: Tensor) -> Tensor:
        """Images as channels_last, which is faster. Other models get that from the engine, where it is safe."""
        return x.to(memory_format=torch.channels_last) if self.rowwise and x.dim() == 4 else x


@contextmanager
def as_victim(model: Model) -> Iterator[Victim]:
    module = as_module(getattr(model, "_module", model))  # from under a GradSampleModule
    with in_eval_mode(module), outside_inference(module):
        rowwise = _is_rowwise(module)
        with plain_calls(), grey_filters_channels_last(module) if rowwise else _safe_if_relaid(module):
            yield Victim(module, rowwise)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in model.modules()]
    try:
        for part in model.children() if isinstance(model, Function) else (model,):
            with suppress(NotImplementedError):  # an exported program's mode is fixed
                part.eval()
        yield
    finally:
        for layer, training in modes:
            if layer.training != training:
                layer.training = training


def input_dtype(model: nn.Module, given: torch.dtype) -> torch.dtype:
    """The dtype in which to feed floats to the model: that of its weights, if they agree."""
    dtypes = {param.dtype for param in model.parameters() if param.is_floating_point()}
    if isinstance(model, Function):  # it may convert its inputs itself, so only NumPy's float64 counts as an accident
        dtypes = dtypes or {tensor.dtype for tensor in model.tensors if tensor.is_floating_point()}
        dtypes = dtypes if given == torch.float64 else set()
    return dtypes.pop() if len(dtypes) == 1 and given.is_floating_point else given


@contextmanager
def outside_inference(model: nn.Module) -> Iterator[None]:
    """Lend the model ordinary copies of the tensors that it made or loaded in inference mode."""
    stores = [store for layer in model.modules() for store in (own_parameters(layer), own_buffers(layer), vars(layer))]
    frozen: list[tuple[dict[str, Any], str, Any]] = [
        (store, name, value)
        for store in stores
        for name, value in store.items()
        if value is not None and type(value) in (Tensor, nn.Parameter) and value.is_inference()
    ]
    try:
        for store, name, value in frozen:
            store[name] = thawed(value)
        yield
    finally:
        for store, name, value in frozen:
            store[name] = value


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
