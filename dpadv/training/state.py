"""Everything that training changes: the weights, their moving average, and the optimizer's slots."""

import copy

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from dpadv.training.plan import Plan
from dpadv.training.preparation import make_optimizer


class TrainingState:
    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.optimizer = make_optimizer(model, plan.recipe, plan.learning_rate)
        self.average = copy.deepcopy(model) if plan.recipe.ema_decay else None
        self.steps_done = 0

    def finish_step(self) -> None:
        if self.average is not None:
            # The warm-up keeps the starting weights from lingering in a short run's average.
            decay = min(self.plan.recipe.ema_decay, (1 + self.steps_done) / (10 + self.steps_done))
            get_ema_multi_avg_fn(decay)(list(self.average.parameters()), list(self.model.parameters()), None)
        self._set_steps_done(self.steps_done + 1)

    def released_model(self) -> nn.Module:
        """The model that the run would release now, in eval mode."""
        if self.average is None:
            return self.model.eval()
        for averaged, buffer in zip(self.average.buffers(), self.model.buffers(), strict=True):
            averaged.copy_(buffer)
        return self.average.eval()

    def tensors(self) -> dict[str, Tensor]:
        tensors = self.model.state_dict(prefix="model.")
        if self.average is not None:
            tensors.update(self.average.state_dict(prefix="average."))
        for index, slots in self.optimizer.state_dict()["state"].items():
            tensors.update({f"optimizer.{index}.{name}": slot for name, slot in slots.items() if slot is not None})
        return tensors

    def restore(self, tensors: dict[str, Tensor], steps_done: int) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

        self.model.load_state_dict(under("model."))
        if self.average is not None:
            self.average.load_state_dict(under("average."))
        for index, param in enumerate(self.optimizer.param_groups[0]["params"]):
            for name, slot in under(f"optimizer.{index}.").items():
                self.optimizer.state[param][name] = (
                    slot.clone() if name == "step" else torch.empty_like(param).copy_(slot)
                )
        self._set_steps_done(steps_done)

    def _set_steps_done(self, steps_done: int) -> None:
        self.steps_done = steps_done
        self.optimizer.param_groups[0]["lr"] = self.plan.learning_rate_at(steps_done)
