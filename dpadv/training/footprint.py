"""How many records a step can take within so much memory, measured on blank images."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from dpadv.attacks.victim import in_eval_mode
from dpadv.gradients import channels_last_ops, example_gradients
from dpadv.internals import DispatchMode, pytree
from dpadv.training.preparation import training_mode
from dpadv.training.recipe import Recipe

_FIRST_TRIAL = 2  # records
_TRIAL_SHARE = 8  # the last trial holds about one in this many of the records that fit


def records_within(budget: float, model: nn.Module, image: Tensor, recipe: Recipe) -> int:
    """A count whose step holds at most about `budget` bytes, under the autocast that is in force. It may be 0."""
    trial = _FIRST_TRIAL
    while True:
        # This is too few, since it charges the records for copies of the weights too. A larger trial charges less.
        fit = int(trial * budget / _peak_bytes(model, image, trial, recipe))
        if fit < 2 * _TRIAL_SHARE * trial or fit > 2 * (recipe.batch_size or fit):
            return fit
        trial = fit // _TRIAL_SHARE


def _peak_bytes(model: nn.Module, image: Tensor, records: int, recipe: Recipe) -> int:
    torch.clear_autocast_cache()
    with in_eval_mode(model), torch.enable_grad(), _LiveBytes() as live:
        views = image.new_zeros(records, recipe.multiplicity, *image.shape)
        if recipe.adversarial or not recipe.private:  # an attack keeps the activations of frozen layers too
            with channels_last_ops(views):
                model(views.flatten(0, 1).detach().requires_grad_(recipe.adversarial).clone())
        if recipe.private:
            example_gradients(training_mode(model, recipe), lambda own: model(own[0]).sum(), views)
    return live.peak


class _LiveBytes(DispatchMode):
    """Counts the tensors that ops make, while they last. Unlike the allocator's figures, this repeats exactly."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        for storage in _storages(result) - _storages((args, kwargs)):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}
