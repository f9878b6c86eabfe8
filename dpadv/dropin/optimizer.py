"""The private optimizer: it clips, sums and noises the gradients that its run lets through."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dpadv.dropin.keys import RunKeys
from dpadv.dropin.private_model import PrivateModel, check_loss_reduction, private_model_of
from dpadv.dropin.run import PrivateRun
from dpadv.gradients import ExampleGradients, PrivacyError
from dpadv.loop_check.check import refuse_private_state
from dpadv.privacy.adaptive import AdaptiveBound
from dpadv.privacy.clipping import Clipping
from dpadv.privacy.mechanism import Mechanism, sum_over_ranks
from dpadv.privacy.randomness import subkey
from dpadv.scope import plain_calls

STATE_FORMAT = 1


class DPOptimizer(Optimizer):
    """Makes any torch optimizer take DP-SGD steps on the gradients of a `GradSampleModule`.

    A list for `max_grad_norm` clips each parameter by itself. Give `data_loader`, a `DPDataLoader`,
    to have each step checked against its batch, as `make_private` does. Noise is always
    cryptographic; `secure_mode` only forbids a `generator`. `check_loop` is as for `make_private`.
    """

    # With this, GradScaler passes its scale to step(), which can then refuse it by name.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        expected_batch_size: float | None,
        loss_reduction: str = "mean",
        generator: torch.Generator | None = None,
        secure_mode: bool = False,
        data_loader: DataLoader[Any] | None = None,
        automatic: bool = False,
        adaptive: AdaptiveBound | None = None,
        check_loop: bool = True,
    ) -> None:
        check_loss_reduction(loss_reduction)
        if generator is not None and secure_mode:
            raise ValueError("secure_mode forbids a seeded generator: drop one of the two.")
        if expected_batch_size is None and loss_reduction == "mean":
            raise ValueError("With loss_reduction='mean', expected_batch_size is needed to divide the sum by.")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise PrivacyError("LBFGS reads the loss and many gradients a step, with no noise. Use another optimizer.")
        bound = tuple(map(float, max_grad_norm)) if isinstance(max_grad_norm, Sequence) else float(max_grad_norm)
        self.original_optimizer, self.loss_reduction, self.secure_mode = optimizer, loss_reduction, secure_mode
        self.noise_multiplier, self.expected_batch_size, self.adaptive = noise_multiplier, expected_batch_size, adaptive
        self._mechanism = Mechanism(
            optimizer, noise_multiplier=noise_multiplier, clipping=Clipping(bound, automatic), expected_batch_size=1
        )
        self._gradient_noise()
        self.run = PrivateRun(RunKeys(generator, self.params), check_loop=check_loop)
        if data_loader is not None:
            self.run.take_in_loader(data_loader)
        self._models: list[PrivateModel] = []
        self._take_in_models(self.params)
        self.step_hook: Callable[[DPOptimizer], None] | None = None
        self._skips: deque[bool] = deque()
        self._drop_partial_sum()

    @property
    def params(self) -> list[Tensor]:
        return self._mechanism.params

    @property
    def max_grad_norm(self) -> float:
        """The bound on a whole gradient. Setting it scales per-layer bounds in proportion."""
        return self._mechanism.clipping.sensitivity

    @max_grad_norm.setter
    def max_grad_norm(self, value: float) -> None:
        bound, ratio = self._mechanism.clipping.max_grad_norm, float(value) / self.max_grad_norm
        self._set_bound(tuple(each * ratio for each in bound) if isinstance(bound, tuple) else float(value))

    def _set_bound(self, bound: float | tuple[float, ...]) -> None:
        self._mechanism.clipping = replace(self._mechanism.clipping, max_grad_norm=bound)

    def attach_step_hook(self, fn: Callable[[DPOptimizer], None]) -> None:
        """Call `fn(self)` after each step that updates the weights."""
        self.step_hook = fn

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Make the next step only clip and add up: its rows are a part of the batch, and more will follow."""
        self._skips.append(do_skip)

    def zero_grad(self, set_to_none: bool = True) -> None:
        with plain_calls():
            self._take_in_models(self.params)
            self.run.discard_gradients()
            self.original_optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        if "found_inf" in vars(self):
            raise PrivacyError(
                "GradScaler skips steps and changes its scale by looking at the gradients, with no noise. "
                "Use autocast with bfloat16, which needs no scaler."
            )
        with torch.enable_grad():
            loss = closure() if closure else None
        try:
            with plain_calls():
                released = self._step()
        except BaseException:
            self._drop_partial_sum()
            if self.run.ledger:
                self.run.ledger.note_failure()
            raise
        finally:
            self.run.discard_gradients()
        if released and self.step_hook:
            self.step_hook(self)
        return loss

    def _step(self) -> bool:
        """Clip this physical batch into the sum, and release the sum if the logical batch is now whole."""
        params, run = self.params, self.run
        self._check_models(params)
        if run.ledger and self._epoch != run.ledger.epoch:
            self._drop_partial_sum()  # the loop was left half way through a batch, whose records may come again
        batches = run.take_gradients(params, self._add, more_to_come=bool(self._skips and self._skips.popleft()))
        if batches:
            self._release((self.expected_batch_size or 1) * batches)
        return batches > 0

    def _take_in_models(self, params: list[Tensor]) -> set[Tensor]:
        """Returns the parameters that no private model guards."""
        owners = {param: private_model_of(param) for param in params}
        for model in filter(None, dict.fromkeys(owners.values())):
            self.run.take_in_model(model)
            self._models += [] if model in self._models else [model]
        return {param for param, owner in owners.items() if owner is None}

    def _check_models(self, params: list[Tensor]) -> None:
        # One that was frozen until now has had no forward pass to guard it.
        unguarded, live = self._take_in_models(params), (model for model in self._models if model.is_private)
        if unguarded and unguarded.difference(*(model.module.parameters() for model in live)):
            raise PrivacyError(
                "The optimizer trains a parameter that is in no private model, so its gradient cannot be clipped. "
                "Make it part of the module that goes to make_private or GradSampleModule."
            )
        for model in filter(lambda model: model.is_private, self._models):
            if model.loss_reduction != self.loss_reduction:
                raise PrivacyError("The model and the optimizer were given different values of loss_reduction.")
            if self.run.check:
                refuse_private_state(model.module, self.run.watcher)

    def _add(self, grads: ExampleGradients, is_record: Tensor | None) -> None:
        sq_norms = self._mechanism.add(grads, None if is_record is None else is_record.to(self._votes.device))
        if self.adaptive:
            counted = sq_norms if is_record is None else sq_norms[is_record]
            self._votes += self.adaptive.votes(counted, self.max_grad_norm).to(self._votes)

    def _release(self, expected_batch_size: float) -> None:
        mechanism = self._mechanism
        mechanism.noise_multiplier = self._gradient_noise()
        mechanism.expected_batch_size = expected_batch_size if self.loss_reduction == "mean" else 1
        self.run.pay(self.noise_multiplier)
        rates = [group.get("lr") for group in self.param_groups] if self.run.keys.seeded else []
        settings = self.noise_multiplier, mechanism.clipping, expected_batch_size, [float(rate or 0) for rate in rates]
        key = self.run.noise_key(self._votes.device, *settings)
        mechanism.step(key)
        if self.adaptive:
            sum_over_ranks([self._votes])
            self.max_grad_norm = self.adaptive.next_bound(
                self.max_grad_norm, self._votes, expected_batch_size, subkey(key, "votes")
            )
        self._drop_partial_sum()

    def _gradient_noise(self) -> float:
        return self.adaptive.gradient_noise(self.noise_multiplier) if self.adaptive else self.noise_multiplier

    def _drop_partial_sum(self) -> None:
        self._mechanism.discard()
        self._votes = torch.zeros((), device=self.param_groups[0]["params"][0].device)
        self._epoch = self.run.ledger.epoch if self.run.ledger else 0

    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's, and under "privacy" what a resumed run needs. It holds no key and no seed."""
        privacy = {
            "format_version": STATE_FORMAT,
            "noise_multiplier": float(self.noise_multiplier),
            "max_grad_norm": self._mechanism.clipping.max_grad_norm,
            "steps": self.run.keys.steps,
            "origin": self.run.keys.origin,
            "history": self.run.keys.history,
            "accountant": None if self.run.accountant is None else self.run.accountant.state_dict(),
        }
        return self.original_optimizer.state_dict() | {"privacy": privacy}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        privacy = state_dict.get("privacy")
        check_format(privacy)
        self.original_optimizer.load_state_dict({key: value for key, value in state_dict.items() if key != "privacy"})
        if privacy:
            self.noise_multiplier = privacy["noise_multiplier"]
            self._set_bound(privacy["max_grad_norm"])
            # Going back to an earlier checkpoint must not bring its noise round again.
            self.run.keys.move_to(max(self.run.keys.steps, privacy["steps"]))
            self.run.keys.origin, self.run.keys.history = privacy["origin"], privacy.get("history", "")
            if self.run.accountant is not None and privacy["accountant"]:
                self.run.accountant.load_state_dict(privacy["accountant"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def __getattr__(self, name: str) -> Any:
        # param_groups, state, defaults and the hook tables are the wrapped optimizer's own.
        if name == "original_optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self.original_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise PrivacyError("A copy of a DPOptimizer would spend the same budget twice. Save its state_dict().")


def check_format(saved: dict[str, Any] | None) -> None:
    if saved and saved.get("format_version", STATE_FORMAT) > STATE_FORMAT:
        raise ValueError(f"The checkpoint has format_version {saved['format_version']}: upgrade dpadv to read it.")
