"""The module wrappers of the Opacus-style API."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dpadv.dropin.private_model import PrivateModel
from dpadv.gradients import PrivacyError
from dpadv.gradients.tape import gradients_of


class DifferentiallyPrivateDistributedDataParallel(nn.Module):
    """Starts every rank from rank 0's weights. The optimizer adds up the clipped sums, once a step."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.module = model
        for tensor in (*model.parameters(), *model.buffers()):
            first = tensor.detach().contiguous()
            dist.broadcast(first, src=0)
            tensor.detach().copy_(first)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


DPDDP = DifferentiallyPrivateDistributedDataParallel
DISTRIBUTED = (DPDDP, DistributedDataParallel)


class GradSampleModule(nn.Module):
    """A model whose backward pass records per-example gradients, for a `DPOptimizer` to clip.

    The model itself becomes private, so calling it and calling this wrapper are the same. Each
    example runs alone, as a batch of one. `shared_arguments` names, by keyword or position, the
    arguments that must never be split by example. `strict` and `force_functorch` change nothing.
    """

    def __init__(
        self,
        m: nn.Module,
        *,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        strict: bool = True,
        force_functorch: bool = False,
        shared_arguments: Collection[str | int] = (),
    ) -> None:
        super().__init__()
        if any(isinstance(layer, nn.DataParallel) for layer in m.modules()):
            raise PrivacyError("nn.DataParallel adds up gradients before they can be clipped. Use torchrun and DPDDP.")
        if any(nn.parameter.is_lazy(param) for param in m.parameters()):
            raise ValueError("The model has lazy layers. Call it once on made-up input before making it private.")
        if isinstance(m, DistributedDataParallel):
            m.require_backward_grad_sync = False  # no .grad is ever filled for it to reduce
        self._module = m
        self.training = m.training
        self.batch_first, self.loss_reduction = batch_first, loss_reduction
        self.shared_arguments = tuple(shared_arguments)
        self._attach()
        self.register_load_state_dict_pre_hook(_add_prefix)

    def _attach(self) -> None:
        model = self._module.module if isinstance(self._module, DISTRIBUTED) else self._module
        self.private_model = PrivateModel(model, self.batch_first, self.loss_reduction, self.shared_arguments)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def per_example_grads(self) -> dict[str, Tensor]:
        """What backward() has recorded since the last step or zero_grad(), as {name: [B, *shape]}."""
        recorded = self.private_model.run.calls_of(self.private_model)
        if len({call.size for call in recorded}) != 1:
            raise ValueError("There must have been a backward pass, on one batch, since the last step or zero_grad().")
        grads = gradients_of(recorded, recorded[0].size)
        return {name: grads.dense(param) for name, param in self._module.named_parameters() if param.requires_grad}

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.private_model.run.discard_gradients(self.private_model)
        super().zero_grad(set_to_none)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The plain model's, with no prefix."""
        return self._module.state_dict(*args, **kwargs)

    def disable_hooks(self) -> None:
        """Record nothing until `enable_hooks`. Only an attack that calls backward() has a use for it."""
        self.private_model.recording = False

    def enable_hooks(self) -> None:
        self.private_model.recording = True

    def to_standard_module(self) -> nn.Module:
        """The plain model, no longer private."""
        self.private_model.remove()
        if isinstance(self._module, DistributedDataParallel):
            self._module.require_backward_grad_sync = True
        return self._module

    cleanup = remove_hooks = to_standard_module

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "_module" or name.startswith("__"):
                raise
            return getattr(self._module, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "private_model"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()


def _add_prefix(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Load the plain model's keys, as well as the prefixed ones that Opacus writes."""
    inner = f"{prefix}_module."
    for key in [key for key in state if key.startswith(prefix) and not key.startswith(inner)]:
        state[inner + key.removeprefix(prefix)] = state.pop(key)
