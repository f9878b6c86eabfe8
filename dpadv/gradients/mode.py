"""The function mode that watches a vmapped forward pass for the parameters.

A tensor is *batched* if it depends on the examples, and *shared* if it is a trainable parameter or
is computed from parameters alone. Work on shared tensors is done once. Where a shared tensor meets
a batched one, a rule from `taps` runs the library's fast op and records a compact gradient; for
any other op it is expanded to one copy an example, so that autograd keeps the gradients apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpadv.gradients.class_losses import as_one_example, cancels_class_weights, mean_over_examples
from dpadv.gradients.forms import Dense, Form
from dpadv.gradients.guards import Snapshot, refuse_statistics
from dpadv.gradients.tape import Pass, Recorder
from dpadv.internals import is_batched, outside_vmap, pytree, rebatch, saved_tensor_hooks, unbatch, version, vmap_level

# func -> rule(mode, func, *args, **kwargs), which may return NotImplemented. `taps` fills it.
RULES: dict[Callable[..., Any], Callable[..., Any]] = {}
# These read only the dtype, device or shape of their other argument.
_COPIES_METADATA = frozenset({Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as})


def rule(*funcs: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(funcs, handler))
        return handler

    return register


class Diverged(BaseException):
    """The examples take different branches. Not an Exception, so that the model cannot swallow it."""

    def __init__(self, choices: Tensor) -> None:
        self.choices = choices  # [B]


class ExampleMode(TorchFunctionMode):
    """Make it inside the vmap. With `part` None it only speeds the forward pass up, and records nothing."""

    def __init__(
        self, model: nn.Module, part: Pass | None, size: int, channels_last: bool, keep_class_weights: bool = False
    ) -> None:
        super().__init__()
        self._keep_class_weights = keep_class_weights
        self.model, self.part, self.size, self.channels_last = model, part, size, channels_last
        # The model as it was when a value from the data first reached Python, where vmap cannot follow it.
        self.snapshot: Snapshot | None = None
        self.shared = part.shared if part else {}
        self.level: int = vmap_level() or 0
        self.relaid = False  # whether some activation is channels_last where the model expects otherwise
        self.bytes_per_example = 0
        self.stale: dict[int, Tensor] = {}  # by address: tensors whose random values went to a batched copy instead
        self._hooks = saved_tensor_hooks()
        self._copies: dict[int, Tensor] = {}
        self._watched: list[tuple[Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if saved_tensor_hooks() != self._hooks:
            raise NotImplementedError("it uses torch.utils.checkpoint or other saved-tensor hooks")
        if self.stale:
            self.refuse_stale((*args, *kwargs.values()))
        if self._keep_class_weights and cancels_class_weights(func, args, kwargs):
            with self:
                return mean_over_examples(func, args[0], args[1], as_one_example, **kwargs)
        handler = RULES.get(func)
        if handler is not None and vmap_level() == self.level:
            refuse_statistics(func, args, kwargs)
            result = handler(self, func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if not self.shared or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        tensors = list(tensors_in((*args, *kwargs.values())))
        if not any(id(tensor) in self.shared for tensor in tensors):
            return func(*args, **kwargs)
        if vmap_level() != self.level:
            raise NotImplementedError("it applies a torch.func transform of its own")
        if func in _COPIES_METADATA or not any(map(is_batched, tensors)):
            result = func(*args, **kwargs)
            outputs = [tensor for tensor in tensors_in((result,)) if id(tensor) not in self.shared]
            if func in _COPIES_METADATA or not any(map(is_batched, outputs)):
                self.shared.update({id(t): t for t in outputs if t.grad_fn is not None and not is_batched(t)})
                if self.part and not any(map(is_batched, outputs)):
                    self.part.tracer.follow(func, args, kwargs, result)
                return result
            # A random op, such as dropout on a parameter, gave each example its own result.
        args, kwargs = pytree.tree_map(self.separated, (args, kwargs))
        return func(*args, **kwargs)

    def refuse_stale(self, values: Iterable[Any]) -> None:
        for tensor in tensors_in(values) if self.stale else ():
            if not is_batched(tensor) and tensor.untyped_storage().data_ptr() in self.stale:
                raise NotImplementedError("it fills a tensor with random values in place, and drops the result")

    def separated(self, value: Any) -> Any:
        """A shared tensor as a batched one with a dense per-example gradient; anything else as it is."""
        if not self.tracks(value):
            return value
        if id(value) not in self._copies:

            def record(grad: Tensor) -> Iterator[tuple[Tensor, Form]]:
                yield value, Dense(grad)

            with outside_vmap():
                copies = self.tap(self.constant(value).expand(self.size, *value.shape), record)
            self._copies[id(value)] = self.batched(copies)
        return self._copies[id(value)]

    def tracks(self, value: Any) -> bool:
        return id(value) in self.shared and torch.is_grad_enabled()

    def constant(self, weight: Any) -> Any:
        """A weight for a tapped op, cut off from autograd if its gradient is ours to take."""
        if not self.tracks(weight):
            return weight
        if not weight.is_leaf:
            self.watch(weight)
        return weight.detach()

    def tap(self, out: Tensor, recorder: Recorder, *saved: Tensor) -> Tensor:
        assert self.part is not None
        return self.part.tap(out, recorder, *saved)

    def rows(self, tensor: Tensor) -> Tensor:
        """Any tensor of the forward pass as an ordinary one, [B, *tensor.shape]."""
        tensor = self.separated(tensor)
        return unbatch(tensor, self.level) if is_batched(tensor) else tensor.expand(self.size, *tensor.shape)

    def batched(self, rows: Tensor) -> Tensor:
        return rebatch(rows, self.level)

    def watch(self, tensor: Tensor) -> None:
        """The result is only right if nothing writes to `tensor` later in the forward pass."""
        self._watched.append((tensor, version(tensor)))

    def check_watched(self) -> None:
        if any(version(tensor) != count for tensor, count in self._watched):
            raise NotImplementedError("it writes in place to a weight, or to a view, after using it")


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
