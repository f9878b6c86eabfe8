"""Makes a model private in place: its forward passes go through the engine, and nothing else may reach its weights."""

from __future__ import annotations

import weakref
from collections.abc import Collection

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dpadv.dropin.forward import PrivateForward
from dpadv.dropin.run import PrivateRun
from dpadv.gradients import PrivacyError
from dpadv.internals import gradient_hooks
from dpadv.scope import scope


class PrivateModel:
    """It has a run of its own, until an optimizer's run takes it in."""

    def __init__(
        self, module: nn.Module, batch_first: bool, loss_reduction: str, shared_arguments: Collection[str | int]
    ) -> None:
        check_loss_reduction(loss_reduction)
        patched = (vars(layer).get("forward") for layer in module.modules())
        earlier = [patch.owner for patch in patched if isinstance(patch, PrivateForward)]
        for other in {*earlier, *filter(None, map(private_model_of, module.parameters()))}:
            other.remove()  # type: ignore[attr-defined]
        self.module, self.loss_reduction, self.recording = module, loss_reduction, True
        self.run = PrivateRun()
        self._guards: dict[Tensor, RemovableHandle] = {}
        # Submodules too: a script, or a LightningModule's training_step, may call one directly.
        self._patches = [
            PrivateForward(layer, self, 0 if batch_first else 1, shared_arguments)
            for layer in module.modules()
            if layer is module or next(layer.parameters(), None) is not None or hasattr(layer, "track_running_stats")
        ]
        self.guard(list(module.parameters()))

    @property
    def is_private(self) -> bool:
        return bool(self._patches)

    def guard(self, params: list[Tensor]) -> None:
        for param in params:
            if param.requires_grad and param not in self._guards:
                self._guards[param] = param.register_hook(_Guard(self))

    def remove(self) -> None:
        """Make the model plain again."""
        for patch in self._patches:
            patch.undo()
        for handle in self._guards.values():
            handle.remove()
        self._patches, self._guards = [], {}
        self.run.discard_gradients(self)


class _Guard:
    """A parameter's hook. The engine sends it no gradient, so any that arrives has come another way."""

    __torch_unserializable__ = True

    def __init__(self, model: PrivateModel) -> None:
        self.model = weakref.ref(model)

    def __call__(self, grad: Tensor) -> None:
        if not scope.plain:
            raise PrivacyError(
                "A gradient reached a parameter from outside the private model's forward pass, where it cannot be "
                "clipped for each example. For an L2 penalty use the optimizer's weight_decay; move any other use of "
                "the parameter into forward()."
            )


def private_model_of(param: Tensor) -> PrivateModel | None:
    return next((hook.model() for hook in gradient_hooks(param) if isinstance(hook, _Guard)), None)


def check_loss_reduction(loss_reduction: str) -> None:
    if loss_reduction not in ("mean", "sum"):
        raise ValueError(f"loss_reduction is {loss_reduction!r}, but it must be 'mean' or 'sum'.")
