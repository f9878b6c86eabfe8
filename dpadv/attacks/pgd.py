"""Projected gradient descent, and FGSM as its one-step case."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

import dpadv_kernels as kernels
from dpadv.attacks.functions import Model, as_module
from dpadv.attacks.losses import kl_divergence, targets_in
from dpadv.attacks.objective import Loss, Objective
from dpadv.attacks.outputs import Outputs, predictions_in, widened
from dpadv.attacks.region import Bound, Norm, Region, as_bound, fitted
from dpadv.attacks.targets import as_tensor
from dpadv.attacks.victim import Victim, as_victim
from dpadv.devices import without_tf32
from dpadv.gradients.batching import pieces
from dpadv.loop_check.opaque import call_rowwise
from dpadv.privacy.randomness import Secrets, devices_of, secret_rng, subkey

# Targets can only be checked against the model's outputs, which `perturb` is the first to see. A check reads values,
# so it is on only under `__call__`, and never in a recorded step.
_checking = ContextVar("checking", default=False)


@dataclass(frozen=True)
class PGD:
    """Maximises a loss within `radius` of each input, and within `bounds`.

    Args:
        radius, step_size: a number, or one for each channel as a list, an array or a tensor.
        steps: how many steps each restart takes.
        norm: "linf" or "l2".
        bounds: the least and the greatest valid input, each in any of the radius's forms; or None.
        restarts: of several, each example keeps its worst.
        random_start: start anywhere in the ball, not at the input.
        loss: (outputs, targets) to one value for each example. By default, the one that suits the targets.

    The model runs in eval mode; its modes and `.grad` are left as they were. The model and the loss see each example
    alone, so no example's result depends on another's, and attacking a batch before a private step costs no privacy.

    >>> x = torch.rand(8, 20)
    >>> x_adv = PGD(radius=0.1, step_size=0.025, steps=10)(torch.nn.Linear(20, 1), x, [0, 1] * 4)
    >>> round((x_adv - x).abs().max().item(), 4)
    0.1
    """

    radius: Bound
    step_size: Bound
    steps: int
    norm: Norm = "linf"
    bounds: tuple[Bound, Bound] | None = (0, 1)
    restarts: int = 1
    random_start: bool = True
    loss: Loss | None = None

    def __post_init__(self) -> None:
        for name in ("radius", "step_size"):
            object.__setattr__(self, name, as_bound(getattr(self, name), name))
        radius, step_size = (torch.as_tensor(size, device="cpu") for size in (self.radius, self.step_size))
        if not all((size.isfinite() & (size >= 0)).all() for size in (radius, step_size)):
            raise ValueError(f"radius and step_size are {self.radius} and {self.step_size}: they must be 0 or more.")
        if self.steps < 0 or self.restarts < 1:
            raise ValueError(f"steps is {self.steps} and restarts is {self.restarts}: the least allowed are 0 and 1.")
        if self.norm not in ("linf", "l2"):
            raise ValueError(f"There is no norm {self.norm!r}: choose 'linf' or 'l2'.")
        if self.norm == "l2" and not _in_proportion(step_size, radius):
            raise ValueError("An l2 step has one length: give one step_size, or a multiple of the radius.")
        if self.bounds is not None:
            sides = zip(self.bounds, (-math.inf, math.inf), strict=True)
            lower, upper = (open_ if side is None else as_bound(side, "bounds") for side, open_ in sides)
            object.__setattr__(self, "bounds", (lower, upper))
            least, most = (torch.as_tensor(side, device="cpu") for side in (lower, upper))
            if (least > most if least.shape == most.shape else least.min() > most.max()).any():
                raise ValueError(f"bounds is {self.bounds}, but it must be (lower, upper).")

    def __call__(self, model: Model, x: Tensor, y: Any, *, key: bytes | None = None) -> Tensor:
        """Adversarial examples for `x`, in its dtype. docs/attacks.md lists the forms that `model` and `y` may take.

        Random starts are secret unless `key`, 32 bytes, is given.
        """
        x = as_tensor(x, "inputs")
        # TRADES's targets are the model's own outputs, which may be a tuple.
        y = predictions_in(y) if self.loss is kl_divergence and isinstance(y, tuple) else targets_in(y)
        if x.shape[:1] != y.shape[:1]:
            raise ValueError(f"The inputs are {list(x.shape)} and the targets {list(y.shape)}: each input needs one.")
        if not x.is_floating_point():
            raise ValueError(f"The inputs are {x.dtype}, but an attack needs floats. For images, use x / 255.")
        if not len(x) or not torch.as_tensor(self.radius).any():
            return x.detach().clone()
        return call_rowwise(functools.partial(self._attack, as_module(model), key), x.detach(), y)

    def _attack(self, model: nn.Module, key: bytes | None, x: Tensor, y: Tensor) -> Tensor:
        key, devices, before = key or Secrets().key("attack"), devices_of(model, x), _checking.set(True)
        try:
            # Leaving inference mode takes fresh copies of any tensors that were made in it.
            with torch.inference_mode(False), secret_rng(key, *devices), without_tf32(*devices):
                x, y = x.detach().clone(), y.detach().clone()
                self.check_inside(x)
                return self.perturb(model, x, y, kernels.stream_state(subkey(key, "start"), x.device))
        finally:
            _checking.reset(before)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed. A subclass keeps its type and its own settings.

        >>> PGD(0.1, 0.025, 10).replace(steps=40).steps
        40
        """
        if unknown := changes.keys() - vars(self).keys():
            raise ValueError(f"{type(self).__name__} has no setting {min(unknown)!r}: it has {', '.join(vars(self))}.")
        twin = copy.copy(self)
        vars(twin).update(changes)
        PGD.__post_init__(twin)
        return twin

    def check_inside(self, x: Tensor) -> None:
        """Refuse inputs that lie outside `bounds`."""
        lower, upper = (torch.as_tensor(side) for side in self._box(x))
        # Resizing and normalising round a little past the bounds, and so does a 16-bit dtype.
        slack, rounding = 1e-3 * (upper - lower).nan_to_num(posinf=1.0), torch.finfo(x.dtype).eps
        lower, upper, x = lower - slack - rounding * lower.abs(), upper + slack + rounding * upper.abs(), widened(x)
        if (((x < lower) | (x > upper)) & x.isfinite()).any():
            raise ValueError(
                "Some inputs lie outside the attack's bounds, so clamping would move them by more than the radius. "
                "Normalise inside the model, or pass the bounds of the normalised inputs, or bounds=None."
            )

    def perturb(
        self, model: Model, x: Tensor, y: Tensor, stream: Tensor, scale: Bound = 1.0, rows: int | None = None
    ) -> Tensor:
        """The attack alone, with starts drawn from `stream`. It reads nothing back, so a recording can hold it.

        `scale` multiplies the radius and the step size, and `rows` is how many examples run at once.
        """
        radius, step_size = (fitted(getattr(self, name), x, name) * scale for name in ("radius", "step_size"))
        region, objective = Region.of(self.norm, radius, step_size, *self._box(x)), Objective(self.loss)
        x_adv, unchecked = torch.empty_like(x), _checking.get()
        with as_victim(model) as victim:

            def predict(inputs: Tensor) -> Outputs:
                nonlocal unchecked
                outputs = victim(inputs, x.dtype)
                if unchecked:
                    objective.check(outputs, y)
                    unchecked = False
                return outputs

            for part in pieces(victim.model, x, rows, attack=True):
                clean = victim.laid_out(x[part])
                tried = [self._climb(predict, objective, region, clean, y[part], stream) for _ in range(self.restarts)]
                x_adv[part] = tried[0] if self.restarts == 1 else _worst(victim, objective, tried, y[part])
        return x_adv

    def _box(self, x: Tensor) -> tuple[Bound, Bound]:
        lower, upper = self.bounds or (-math.inf, math.inf)
        return fitted(lower, x, "bounds"), fitted(upper, x, "bounds")

    def _climb(
        self,
        predict: Callable[[Tensor], Outputs],
        objective: Objective,
        region: Region,
        x: Tensor,
        y: Tensor,
        stream: Tensor,
    ) -> Tensor:
        centre = widened(x)  # in 16 bits a small step would round to nothing
        x_adv = region.random_point(centre, stream) if self.random_start else centre
        for _ in range(self.steps):
            with torch.enable_grad():
                leaf = x_adv.detach().requires_grad_()
                outputs = predict(leaf)
                y = y.to(outputs.raw.device)  # the model may have moved its inputs
                grad = objective.gradient(outputs, y, leaf)
            x_adv = region.step(x_adv, grad, centre)
        return region.rounded(x_adv, x)


@dataclass(frozen=True, init=False)
class FGSM(PGD):
    """One step of the full radius. With `random_start`, a step of 1.25 radii from a random point.

    The arguments and the guarantee are those of `PGD`. For inputs that were normalised by channel:

    >>> mean, std = torch.tensor([0.49, 0.48, 0.45]), torch.tensor([0.25, 0.24, 0.26])
    >>> attack = FGSM(8 / 255 / std, bounds=(-mean / std, (1 - mean) / std))
    """

    def __init__(
        self,
        radius: Bound,
        norm: Norm = "linf",
        bounds: tuple[Bound, Bound] | None = (0, 1),
        restarts: int = 1,
        random_start: bool = False,
        loss: Loss | None = None,
    ) -> None:
        super().__init__(radius, _one_step(radius, random_start), 1, norm, bounds, restarts, random_start, loss)

    def replace(self, **changes: Any) -> Self:
        """As for `PGD`, but the step follows a new radius or start."""
        if changes.keys() & {"radius", "random_start"}:
            settings = vars(self) | changes
            changes = {"step_size": _one_step(settings["radius"], settings["random_start"])} | changes
        return super().replace(**changes)


def _one_step(radius: Bound, random_start: bool) -> Bound:
    return as_bound(radius, "radius") * (1.25 if random_start else 1)


def _in_proportion(step_size: Tensor, radius: Tensor) -> bool:
    if (step_size == step_size.max()).all():
        return True
    shares = [size.flatten().double() / size.max() for size in (step_size, radius)]
    return step_size.numel() == radius.numel() and torch.allclose(shares[0], shares[1], rtol=1e-3)


@torch.no_grad()
def _worst(victim: Victim, objective: Objective, tried: list[Tensor], y: Tensor) -> Tensor:
    """For each example the attempt with the highest loss, from among those that fool the model if any does."""
    outputs = [victim(x_adv) for x_adv in tried]
    y, device = y.to(outputs[0].raw.device), tried[0].device
    values = torch.stack([objective.values(each, y) for each in outputs])  # [restarts, B]
    if flags := [fooled for each in outputs if (fooled := objective.fooled(each, y)) is not None]:
        wrong = torch.stack(flags)
        values = values.masked_fill(wrong.any(0) & ~wrong, -math.inf)
    return torch.stack(tried)[values.argmax(0).to(device), torch.arange(len(y), device=device)]
