"""The private optimizer: it hands what backward() recorded to the mechanism, if it is a batch that may be used."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpadv.dropin.accountant import Accountant, Budget
from dpadv.dropin.keys import RunKeys
from dpadv.dropin.loader import PrivateLoader
from dpadv.dropin.recorder import Recorder, check_loss_reduction, recorders
from dpadv.gradients import PrivacyError
from dpadv.gradients.tape import Call, gradients_of
from dpadv.privacy.adaptive import AdaptiveBound
from dpadv.privacy.clipping import Clipping
from dpadv.privacy.key_context import step_context
from dpadv.privacy.mechanism import Mechanism, sum_over_ranks
from dpadv.privacy.provenance import Custody
from dpadv.privacy.randomness import subkey

STATE_FORMAT = 1


class DPOptimizer(Optimizer):
    """Makes any torch optimizer take DP-SGD steps on the gradients of a `GradSampleModule`.

    A list for `max_grad_norm` clips each parameter by itself. Give `data_loader`, a `DPDataLoader`,
    to have each step checked against its batch, as `make_private` does. Noise is always
    cryptographic; `secure_mode` only forbids a `generator`.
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
        data_loader: PrivateLoader | None = None,
        automatic: bool = False,
        adaptive: AdaptiveBound | None = None,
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
        self.keys = RunKeys(generator, self.params)
        self.ledger = None if data_loader is None else data_loader.ledger
        self._physical_batch = lambda: getattr(data_loader, "max_physical_batch_size", None)
        self.accountant: Accountant | None = None
        self.budget: Budget | None = None
        self.custody: Custody | None = None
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
        for recorder in self._recorders():
            recorder.tape.clear()
        self.original_optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        if "found_inf" in vars(self):
            raise PrivacyError(
                "GradScaler skips steps and changes its scale by looking at the gradients, with no noise. "
                "Use autocast with bfloat16, which needs no scaler."
            )
        with torch.enable_grad():
            loss = closure() if closure else None
        sources = self._recorders()
        try:
            self._check(sources)
            recorded = sorted((call for source in sources for call in source.tape.calls), key=lambda call: call.tag)
            batches = self._batches(recorded)
            if self._add(batches):
                self._release(len(batches))
        except BaseException:
            self._drop_partial_sum()
            raise
        finally:
            for source in sources:
                source.tape.clear()
        return loss

    def _recorders(self) -> list[Recorder]:
        own = set(self.params)
        return [recorder for recorder in recorders if not own.isdisjoint(recorder.params)]

    def _check(self, sources: list[Recorder]) -> None:
        if not set().union(*(source.params for source in sources)).issuperset(self.params):
            raise PrivacyError(
                "The optimizer trains a parameter that is in no private model, so its gradient cannot be clipped. "
                "Make it part of the module that goes to make_private or GradSampleModule."
            )
        if any(source.loss_reduction != self.loss_reduction for source in sources):
            raise PrivacyError("The model and the optimizer were given different values of loss_reduction.")

    def _batches(self, recorded: list[Call]) -> list[list[Call]]:
        """The forward passes, grouped by the batch that they were on."""
        ledger = self.ledger
        if not recorded and not (ledger is None or ledger.next_is_empty()):
            raise PrivacyError("No gradient has been recorded for this step. Call backward() on a loss before step().")
        if ledger is None:
            if len({call.tag.backward_passes for call in recorded}) > 1:
                raise PrivacyError(
                    "There were several backward passes in one step, and nothing says whether they were on the same "
                    "records. Add the losses up, or use signal_skip_step, or give DPOptimizer its data_loader."
                )
            return [recorded]
        batches = [list(calls) for _, calls in itertools.groupby(recorded, lambda c: ledger.batches_before(c.tag.time))]
        if len(batches) > 1 and ledger.sampling == "poisson":
            raise _accumulation_error()
        return batches or [[]]

    def _add(self, batches: list[list[Call]]) -> bool:
        """Clip the batches into the sum. Returns whether the logical batch is now whole."""
        skip = self._skips.popleft() if self._skips else False
        whole = True
        if self.ledger and self._epoch != self.ledger.epoch:
            self._drop_partial_sum()  # the loop was left half way through a batch, whose records may come again
        for calls in batches:
            sizes = sorted({call.size for call in calls}) or [0]
            if len(sizes) > 1:
                raise PrivacyError(
                    f"The forward passes of one step had {sizes} rows, so their rows cannot be matched by record. "
                    "Give every pass the whole batch, and call zero_grad() after an attack that uses backward()."
                )
            if self.ledger:
                whole = self.ledger.redeem(sizes[0], calls[0].tag.time if calls else None, partial=skip)
                if whole and skip and self.ledger.sampling == "poisson":
                    raise _accumulation_error()
            if calls:
                sq_norms = self._mechanism.add(gradients_of(calls, sizes[0]))
                if self.adaptive:
                    self._votes += self.adaptive.votes(sq_norms, self.max_grad_norm).to(self._votes)
        return whole and not skip

    def _release(self, num_batches: int) -> None:
        cost = self.ledger.cost(self.noise_multiplier) if self.ledger else None
        mechanism, expected = self._mechanism, (self.expected_batch_size or 1) * num_batches
        mechanism.noise_multiplier = self._gradient_noise()
        mechanism.expected_batch_size = expected if self.loss_reduction == "mean" else 1
        if self.ledger and cost and self.accountant is not None:
            if self.custody:
                self.custody.before_step()
            if self.budget:
                self.budget.check(self.accountant, *cost)
            # Before the update, so that an interruption can only overstate ε.
            self.accountant.step(noise_multiplier=cost[0], sample_rate=cost[1])
            self.ledger.paid(self.noise_multiplier)
        key = self.keys.noise_key(lambda: self._context(expected))
        self.keys.move_to(self.keys.steps + 1)
        mechanism.step(key)
        if self.adaptive:
            sum_over_ranks([self._votes])
            self.max_grad_norm = self.adaptive.next_bound(
                self.max_grad_norm, self._votes, expected, subkey(key, "votes")
            )
        self._drop_partial_sum()
        if self.step_hook:
            self.step_hook(self)

    def _context(self, expected_batch_size: float) -> str:
        rates = [float(group.get("lr") or 0) for group in self.param_groups]
        settings = self.noise_multiplier, self._mechanism.clipping, expected_batch_size, rates
        precision = next((source.precision for source in self._recorders() if source.precision), None)
        return step_context(self.params[0].device, precision, False, self._physical_batch(), *settings)

    def _gradient_noise(self) -> float:
        return self.adaptive.gradient_noise(self.noise_multiplier) if self.adaptive else self.noise_multiplier

    def _drop_partial_sum(self) -> None:
        self._mechanism.discard()
        self._votes = torch.zeros((), device=self.param_groups[0]["params"][0].device)
        self._epoch = self.ledger.epoch if self.ledger else 0

    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's, and under "privacy" what a resumed run needs. It holds no key and no seed."""
        privacy = {
            "format_version": STATE_FORMAT,
            "noise_multiplier": float(self.noise_multiplier),
            "max_grad_norm": self._mechanism.clipping.max_grad_norm,
            "steps": self.keys.steps,
            "origin": self.keys.origin,
            "history": self.keys.history,
            "accountant": None if self.accountant is None else self.accountant.state_dict(),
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
            self.keys.move_to(max(self.keys.steps, privacy["steps"]))
            self.keys.origin, self.keys.history = privacy["origin"], privacy.get("history", "")
            if self.accountant is not None and privacy["accountant"]:
                self.accountant.load_state_dict(privacy["accountant"])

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


def _accumulation_error() -> PrivacyError:
    return PrivacyError(
        "Gradients of several Poisson batches are being added into one step, where a record could count twice. "
        "Step after every batch; for a large batch, raise batch_size and use BatchMemoryManager."
    )
