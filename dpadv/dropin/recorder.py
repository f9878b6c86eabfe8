"""Makes a model private in place: its forward pass runs through the engine, and its backward pass fills a tape."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from dpadv.devices import autocast_dtype, backward_without_tf32, without_tf32
from dpadv.dropin.arguments import Arguments
from dpadv.dropin.joining import rescale_gradient
from dpadv.dropin.keys import RunKeys
from dpadv.dropin.layout import Layout
from dpadv.dropin.outputs import POOLED_FAULT, PrivateOutput, faults_of, mark, origins_in, plain
from dpadv.gradients import PrivacyError
from dpadv.gradients.guards import calls, keeping_class_weights
from dpadv.gradients.tape import Call, Tape
from dpadv.privacy.randomness import devices_of, secret_rng

# Orders forward passes and handed-out batches.
clock = itertools.count()
recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()


class Moment(NamedTuple):
    """When a forward pass ran."""

    time: int
    backward_passes: int


class Patch:
    """Stands in for a module's forward. A copy or a pickle of the module is the plain module again."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.original = module, module.forward
        self._was_own = "forward" in vars(module)
        self.__wrapped__ = self.original  # Lightning and Hugging Face read the signature
        module.forward = self  # type: ignore[assignment]

    def undo(self) -> None:
        if self._was_own:
            self.module.forward = self.original  # type: ignore[method-assign]
        else:
            del self.module.forward

    def __reduce__(self) -> tuple[Any, ...]:
        return (_itself, (self.original,)) if self._was_own else (getattr, (self.module, "forward"))


def _itself(value: Any) -> Any:
    return value


class Recorder:
    def __init__(
        self, model: nn.Module, batch_first: bool, loss_reduction: str, shared_arguments: Collection[str | int]
    ) -> None:
        check_loss_reduction(loss_reduction)
        for other in list(recorders):
            if not other.params.isdisjoint(model.parameters()):
                other.remove()
        self.model, self.loss_reduction = model, loss_reduction
        self.batch_dim = 0 if batch_first else 1
        self.tape, self.keys, self.enabled = Tape(), RunKeys(), True
        self.precision: torch.dtype | None = None  # autocast's, in the last forward pass
        self.params: set[Tensor] = set(model.parameters())
        self._guards: dict[Tensor, RemovableHandle] = {}
        # Submodules too: a script, or a LightningModule's training_step, may call one directly.
        self._patches = [
            _PrivateForward(layer, self, shared_arguments)
            for layer in model.modules()
            if layer is model or next(layer.parameters(), None) is not None or hasattr(layer, "track_running_stats")
        ]
        self.guard(list(model.parameters()))
        recorders.add(self)

    def guard(self, params: list[Tensor]) -> None:
        for param in params:
            if param.requires_grad and param not in self._guards:
                self.params.add(param)
                self._guards[param] = param.register_hook(_refuse_outside_gradient)

    def remove(self) -> None:
        for patch in self._patches:
            patch.undo()
        for handle in self._guards.values():
            handle.remove()
        self._patches, self._guards = [], {}
        self.tape.clear()
        recorders.discard(self)


def check_loss_reduction(loss_reduction: str) -> None:
    if loss_reduction not in ("mean", "sum"):
        raise ValueError(f"loss_reduction is {loss_reduction!r}, but it must be 'mean' or 'sum'.")


@unserializable_hook
def _refuse_outside_gradient(grad: Tensor) -> None:
    if not calls.plain:
        raise PrivacyError(
            "A gradient reached a parameter from outside the private model's forward pass, where it cannot be clipped "
            "for each example. For an L2 penalty use the optimizer's weight_decay; move any other use of the "
            "parameter into forward()."
        )


class _PrivateForward(Patch):
    def __init__(self, module: nn.Module, recorder: Recorder, shared_arguments: Collection[str | int]) -> None:
        super().__init__(module)
        self.recorder = recorder
        self.layout = Layout(module, self.original, recorder.batch_dim, recorder.loss_reduction, shared_arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if calls.plain or not (self.module.training or torch.is_grad_enabled()):
            return self.original(*args, **kwargs)
        return self._private(args, kwargs)

    @torch.compiler.disable
    def _private(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        # Hugging Face would divide each example's loss by this count over the whole batch.
        kwargs.pop("num_items_in_batch", None)
        arguments = Arguments(args, kwargs)
        origins = origins_in(arguments.leaves)
        if self.module is not recorder.model and not all(origin.direct for origin in origins):
            raise PrivacyError(
                "Parts of the private model are being called one by one, with other code between them that could mix "
                "examples. Put those calls in one module's forward(), and call that module."
            )
        size = self.layout.batch_size(arguments)
        scale = size if size and recorder.loss_reduction == "mean" else 1
        arguments.leaves = [self._entering(leaf, scale) for leaf in arguments.leaves]
        params: list[Tensor] = [param for param in self.module.parameters() if param.requires_grad]
        call = None
        if torch.is_grad_enabled():
            recorder.guard(params)
            # Disabled, the gradients go to a tape that nobody reads.
            tape = recorder.tape if recorder.enabled else Tape()
            call = Call(tape, params, size, Moment(next(clock), tape.reached))
        devices = devices_of(self.module, *(leaf for leaf in arguments.leaves if isinstance(leaf, Tensor)))
        with secret_rng(recorder.keys.key("dropout"), *devices), without_tf32(*devices), keeping_class_weights():
            placed, rebuild = self.layout.run(arguments, call, scale)
        backward_without_tf32([tensor for tensor, _ in placed])
        if call:
            recorder.precision = next(filter(None, map(autocast_dtype, devices)), None)
        faults = faults_of(origins) + (POOLED_FAULT,) * any(origin.pooled for origin in origins)
        return rebuild([mark(tensor, replace(origin, faults=faults)) for tensor, origin in placed])

    def _entering(self, leaf: Any, scale: int) -> Any:
        """An argument as the model takes it. Its gradient leaves on the loss's scale, not on the examples'."""
        if not isinstance(leaf, Tensor) or not leaf.requires_grad or leaf in self.recorder.params:
            return leaf
        narrow = leaf.origin.narrow if isinstance(leaf, PrivateOutput) else None
        return rescale_gradient(plain(leaf), 1 / scale).to(narrow or leaf.dtype)
