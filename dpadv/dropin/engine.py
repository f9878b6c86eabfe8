"""PrivacyEngine: one call that makes a model, an optimizer and a loader private, and the accounting for them."""

from __future__ import annotations

import dataclasses
import os
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dpadv.dropin.accountant import Budget, create_accountant
from dpadv.dropin.ledger import Ledger
from dpadv.dropin.loader import private_loader
from dpadv.dropin.module import DISTRIBUTED, GradSampleModule
from dpadv.dropin.optimizer import STATE_FORMAT, DPOptimizer, check_format
from dpadv.dropin.per_example import as_criterion
from dpadv.dropin.schedulers import Scheduler
from dpadv.dropin.validator import ModuleValidator
from dpadv.gradients import PrivacyError
from dpadv.privacy.accounting import calibrate_noise
from dpadv.privacy.adaptive import AdaptiveBound
from dpadv.privacy.mechanism import world
from dpadv.privacy.provenance import Custody

CLIPPING = ("flat", "per_layer", "adaptive", "automatic")
GRAD_SAMPLE_MODES = ("hooks", "functorch", "ew", "ghost", "no_op", "hooks_fsdp", "ghost_fsdp")
_ADAPTIVE_OPTIONS = tuple(field.name for field in dataclasses.fields(AdaptiveBound))
_IGNORED_OPTIONS = ("rand_on_empty", "epsilon_tolerance", "use_ghost_clipping", "force_functorch", "strict", "alphas")


class PrivacyEngine:
    """Accounts for one data set. Randomness is always cryptographic; `secure_mode` only forbids a seed."""

    def __init__(self, *, accountant: str = "pld", secure_mode: bool = False) -> None:
        self.accountant = create_accountant(accountant)
        self.secure_mode = secure_mode

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        criterion: Callable[..., Tensor] | None = None,
        data_loader: DataLoader[Any],
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str = "flat",
        noise_generator: torch.Generator | None = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        shared_arguments: Collection[str | int] = (),
        pretrained_on_others: bool = False,
        check_loop: bool = True,
        **options: Any,
    ) -> Any:
        """Returns (module, optimizer, data_loader), with the criterion third for a "ghost" mode.

        Every mode runs the same engine. `module` and a `criterion` module are changed in place: each
        then treats every example by itself. Adaptive clipping takes its settings from `options`.

        Each step checks that the loop treats every record alone, and raises PrivacyError before the weights move if
        it does not. `check_loop=False` is for a sound loop that cannot be checked: then that is the caller's to ensure.

        What dpadv has already spent on the module's weights counts towards this engine's ε, unless
        `pretrained_on_others` states that none of the people in this data were in that training's.
        """
        if grad_sample_mode not in GRAD_SAMPLE_MODES:
            raise ValueError(f"There is no grad_sample_mode {grad_sample_mode!r}. All are the same: leave it out.")
        optimizer = optimizer.original_optimizer if isinstance(optimizer, DPOptimizer) else optimizer
        if isinstance(module, GradSampleModule):
            shared_arguments, module = shared_arguments or module.shared_arguments, module._module
        self.validate(module=module, optimizer=optimizer, data_loader=data_loader)
        custody = Custody(module, self.accountant, pretrained_on_others)
        if noise_multiplier > 0:
            custody.incoming().check_private()
        loader = private_loader(data_loader, poisson_sampling)
        private_optimizer = DPOptimizer(
            optimizer,
            noise_multiplier=noise_multiplier,
            max_grad_norm=max_grad_norm,
            expected_batch_size=max(1, int(len(loader.dataset) * loader.sample_rate)),  # type: ignore[arg-type]
            loss_reduction=loss_reduction,
            generator=noise_generator,
            secure_mode=self.secure_mode,
            data_loader=loader,
            check_loop=check_loop,
            **_clipping_options(clipping, max_grad_norm, optimizer, options),
        )
        model = GradSampleModule(
            module, batch_first=batch_first, loss_reduction=loss_reduction, shared_arguments=shared_arguments
        )
        run = private_optimizer.run
        run.take_in_model(model.private_model)
        run.accountant, run.custody = self.accountant, custody
        custody.undo = weakref.WeakMethod(model.private_model.remove)
        custody.take()
        if "ghost" in grad_sample_mode:
            criterion = as_criterion(criterion or nn.CrossEntropyLoss(reduction=loss_reduction), loss_reduction)
            return model, private_optimizer, criterion, loader
        if isinstance(criterion, nn.Module):  # a function cannot be changed in place, so it is checked as any loss is
            as_criterion(criterion, loss_reduction)
        return model, private_optimizer, loader

    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        epochs: float,
        poisson_sampling: bool = True,
        pretrained_on_others: bool = False,
        **options: Any,
    ) -> Any:
        """`make_private`, with the noise that brings this engine to (ε, δ) after `epochs`. More steps are refused."""
        loader = private_loader(data_loader, poisson_sampling)
        sample_rate, steps, sensitivity = Ledger(loader.sampling, loader.sample_rate).plan(epochs, loader.num_steps())
        incoming = Custody(module, self.accountant, pretrained_on_others).incoming()
        spent = self.accountant.spent.plus(incoming)
        if incoming.runs:
            spent.check_leaves_room(target_epsilon, target_delta, self.accountant.method)
        noise = sensitivity * calibrate_noise(
            epsilon=target_epsilon,
            delta=target_delta,
            sample_rate=sample_rate,
            steps=steps,
            accountant=self.accountant.method,
            spent=spent.history,
        )
        made = self.make_private(
            module=module,
            data_loader=loader,
            noise_multiplier=noise,
            pretrained_on_others=pretrained_on_others,
            **options,
        )
        budget = made[1].run.budget = Budget(target_epsilon, target_delta)
        budget.allow([*self.accountant.history, (noise / sensitivity, sample_rate, steps)])
        return made

    def get_epsilon(self, delta: float) -> float:
        return self.accountant.get_epsilon(delta)

    def validate(self, *, module: nn.Module, optimizer: Optimizer | None = None, data_loader: Any = None) -> None:
        ModuleValidator.validate(module, strict=True)
        trained = {param for group in optimizer.param_groups for param in group["params"]} if optimizer else set()
        if not trained <= set(module.parameters()):
            raise ValueError(
                "The optimizer holds parameters that are not the module's. Build it after ModuleValidator.fix, "
                "which returns a copy."
            )
        if max(world()[1], int(os.environ.get("WORLD_SIZE", 1))) > 1 and not isinstance(module, DISTRIBUTED):
            raise PrivacyError(
                "There are several processes, and each would spend the whole budget on a model of its own. Call "
                "init_process_group, and wrap the module in DPDDP or DistributedDataParallel."
            )

    def is_compatible(self, *, module: nn.Module, optimizer: Optimizer | None = None, data_loader: Any = None) -> bool:
        return ModuleValidator.is_valid(module)

    @classmethod
    def get_compatible_module(cls, module: nn.Module) -> nn.Module:
        return ModuleValidator.fix_and_validate(module)

    def save_checkpoint(
        self,
        *,
        path: Any,
        module: nn.Module,
        optimizer: DPOptimizer | None = None,
        noise_scheduler: Scheduler | None = None,
        grad_clip_scheduler: Scheduler | None = None,
        checkpoint_dict: dict[str, Any] | None = None,
        module_state_dict_kwargs: dict[str, Any] | None = None,
        torch_save_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Save to a path, atomically, or to an open file."""
        parts = _parts(optimizer, noise_scheduler, grad_clip_scheduler)
        checkpoint = {
            **(checkpoint_dict or {}),
            "format_version": STATE_FORMAT,
            "module_state_dict": module.state_dict(**module_state_dict_kwargs or {}),
            "privacy_accountant_state_dict": self.accountant.state_dict(),
            **{name: part.state_dict() for name, part in parts.items()},
        }
        if not isinstance(path, str | os.PathLike):
            return torch.save(checkpoint, path, **torch_save_kwargs or {})
        partial = Path(f"{path}.{os.getpid()}.partial")
        try:
            torch.save(checkpoint, partial, **torch_save_kwargs or {})
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def load_checkpoint(
        self,
        *,
        path: Any,
        module: nn.Module,
        optimizer: DPOptimizer | None = None,
        noise_scheduler: Scheduler | None = None,
        grad_clip_scheduler: Scheduler | None = None,
        module_load_dict_kwargs: dict[str, Any] | None = None,
        torch_load_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Restore what was saved and return all of it. No code in the file runs, unless you pass weights_only=False."""
        checkpoint = torch.load(path, **{"weights_only": True, **(torch_load_kwargs or {})})
        if not isinstance(checkpoint, dict) or "privacy_accountant_state_dict" not in checkpoint:
            raise ValueError(f"{path} was not written by save_checkpoint: it has no record of the privacy spent.")
        check_format(checkpoint)
        self.accountant.load_state_dict(checkpoint["privacy_accountant_state_dict"])
        module.load_state_dict(checkpoint["module_state_dict"], **module_load_dict_kwargs or {})
        for name, part in _parts(optimizer, noise_scheduler, grad_clip_scheduler).items():
            if name in checkpoint:
                part.load_state_dict(checkpoint[name])
            else:
                warnings.warn(f"The checkpoint has no {name}, so that part starts afresh.", stacklevel=2)
        return checkpoint


def _parts(*given: Any) -> dict[str, Any]:
    names = ("optimizer_state_dict", "noise_scheduler_state_dict", "grad_clip_scheduler_state_dict")
    return {name: part for name, part in zip(names, given, strict=True) if part is not None}


def _clipping_options(
    clipping: str, max_grad_norm: float | Sequence[float], optimizer: Optimizer, options: dict[str, Any]
) -> dict[str, Any]:
    if clipping not in CLIPPING:
        raise ValueError(f"There is no clipping {clipping!r}: choose one of {', '.join(CLIPPING)}.")
    if unknown := sorted(options.keys() - {*_ADAPTIVE_OPTIONS, *_IGNORED_OPTIONS}):
        raise TypeError(f"make_private has no argument {unknown[0]!r}.")
    count = sum(param.requires_grad for group in optimizer.param_groups for param in group["params"])
    given = len(max_grad_norm) if isinstance(max_grad_norm, Sequence) else None
    if given != (count if clipping == "per_layer" else None):
        needs = f"a list of {count} bounds, one for each trained parameter" if clipping == "per_layer" else "one number"
        raise ValueError(f"With clipping={clipping!r}, max_grad_norm must be {needs}.")
    if clipping != "adaptive":
        return {"automatic": clipping == "automatic"}
    if missing := [name for name in _ADAPTIVE_OPTIONS if name not in options]:
        raise ValueError(f"clipping='adaptive' also needs {', '.join(missing)}.")
    return {"adaptive": AdaptiveBound(**{name: options[name] for name in _ADAPTIVE_OPTIONS})}
