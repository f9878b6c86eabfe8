"""Projected gradient descent, and FGSM as its one-step case."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

import dpadv_kernels as kernels
from dpadv.attacks.losses import cross_entropy
from dpadv.attacks.victim import Victim, as_victim
from dpadv.devices import without_tf32
from dpadv.gradients.batching import pieces
from dpadv.privacy.randomness import Secrets, devices_of, secret_rng, subkey

Bound = float | Tensor
Norm = Literal["linf", "l2"]


@dataclass(frozen=True)
class PGD:
    """Maximises `loss` (cross-entropy by default) within `radius` of each input, and within `bounds`.

    `bounds` is a pair of numbers, or of tensors that broadcast to one example, or None. The model
    runs in eval mode; its modes and `.grad` are left as they were. No example's result depends on
    another's, so attacking a batch before a private step costs no privacy.
    """

    radius: float
    step_size: float
    steps: int
    norm: Norm = "linf"
    bounds: tuple[Bound, Bound] | None = (0, 1)
    restarts: int = 1
    random_start: bool = True
    loss: Callable[[Tensor, Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.radius < math.inf and 0 <= self.step_size < math.inf):
            raise ValueError(f"radius and step_size are {self.radius} and {self.step_size}: they must be 0 or more.")
        if self.steps < 0 or self.restarts < 1:
            raise ValueError(f"steps is {self.steps} and restarts is {self.restarts}: the least allowed are 0 and 1.")
        if self.norm not in ("linf", "l2"):
            raise ValueError(f"There is no norm {self.norm!r}: choose 'linf' or 'l2'.")
        crossed = self.bounds is not None and self.bounds[0] > self.bounds[1]
        if crossed.any() if isinstance(crossed, Tensor) else crossed:
            raise ValueError(f"bounds is {self.bounds}, but it must be (lower, upper).")

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, *, key: bytes | None = None) -> Tensor:
        """Adversarial examples for `x`. Of several restarts, each example keeps its worst.

        Random starts are secret unless `key`, 32 bytes, is given.
        """
        if len(x) != len(y):
            raise ValueError(f"There are {len(x)} inputs and {len(y)} targets: each input needs one.")
        if not x.is_floating_point():
            raise ValueError(f"The inputs are {x.dtype}, but an attack needs floats. For images, use x / 255.")
        if not len(x) or not self.radius:
            return x.detach().clone()
        key, devices = key or Secrets().key("attack"), devices_of(model, x)
        # Leaving inference mode takes fresh copies of any tensors that were made in it.
        with torch.inference_mode(False), secret_rng(key, *devices), without_tf32(*devices):
            x, y = x.detach().clone(), y.detach().clone()
            self.check_inside(x)
            return self.perturb(model, x, y, kernels.stream_state(subkey(key, "start"), x.device))

    def check_inside(self, x: Tensor) -> None:
        """Refuse inputs that lie outside `bounds`."""
        lower, upper = self._box(x)
        slack = 1e-3 * (upper - lower)  # resizing and normalising round a little past the bounds
        if (((x < lower - slack) | (x > upper + slack)) & x.isfinite()).any():
            raise ValueError(
                "Some inputs lie outside the attack's bounds, so clamping would move them by more than the radius. "
                "Normalise inside the model, or pass the bounds of the normalised inputs, or bounds=None."
            )

    def perturb(
        self, model: nn.Module, x: Tensor, y: Tensor, stream: Tensor, scale: Bound = 1.0, rows: int | None = None
    ) -> Tensor:
        """The attack alone, with starts drawn from `stream`. It reads nothing back, so a recording can hold it.

        `scale` multiplies the radius and the step size, and `rows` is how many examples run at once.
        """
        x_adv, box = torch.empty_like(x), self._box(x)
        with as_victim(model) as victim:
            for part in pieces(victim.model, x, rows, attack=True):
                attempts = self._attempts(victim, victim.laid_out(x[part]), y[part], stream, scale, *box)
                x_adv[part] = next(attempts) if self.restarts == 1 else self._worst(victim, attempts, y[part])
        return x_adv

    def _box(self, x: Tensor) -> tuple[Bound, Bound]:
        lower, upper = self.bounds or (-math.inf, math.inf)
        if isinstance(lower, Tensor) or isinstance(upper, Tensor):
            return torch.as_tensor(lower).to(x), torch.as_tensor(upper).to(x)
        return float(lower), float(upper)

    def _attempts(
        self, victim: Victim, x: Tensor, y: Tensor, stream: Tensor, scale: Bound, lower: Bound, upper: Bound
    ) -> Iterator[Tensor]:
        radius, step_size = self.radius * scale, self.step_size * scale
        for _ in range(self.restarts):
            x_adv = (x + self._offset(x, radius, stream)).clamp_(lower, upper) if self.random_start else x  # type: ignore[arg-type]
            for _ in range(self.steps):
                with torch.enable_grad():
                    leaf = x_adv.detach().requires_grad_()
                    (grad,) = torch.autograd.grad(self._losses(victim(leaf), y).sum(), leaf)
                x_adv = kernels.project_step(
                    x_adv, grad, x, step_size=step_size, radius=radius, norm=self.norm, lower=lower, upper=upper
                )
            yield x_adv

    def _offset(self, x: Tensor, radius: Bound, stream: Tensor) -> Tensor:
        """A uniform draw from the ball, for each example."""
        if self.norm == "linf":
            return (2 * kernels.uniform(x.shape, stream) - 1).to(x.dtype) * radius
        direction = kernels.normal((len(x), x[0].numel()), stream)
        length = radius * kernels.uniform((len(x), 1), stream) ** (1 / x[0].numel())
        return (torch.nn.functional.normalize(direction) * length).view(x.shape).to(x.dtype)

    def _losses(self, logits: Tensor, y: Tensor) -> Tensor:
        losses = (self.loss or cross_entropy)(logits, y)
        if losses.shape[:1] != y.shape[:1]:
            raise ValueError("The attack's loss must give one value for each example: use reduction='none'.")
        return losses if losses.dim() == 1 else losses.flatten(1).sum(1)

    @torch.no_grad()
    def _worst(self, victim: Victim, attempts: Iterator[Tensor], y: Tensor) -> Tensor:
        """For each example the attempt with the highest loss, from among those that fool the model if any does."""
        tried = list(attempts)
        logits = [victim(x_adv) for x_adv in tried]
        losses = torch.stack([self._losses(each, y) for each in logits])  # [restarts, B]
        if y.dim() == 1 and not y.is_floating_point():
            fooled = torch.stack([each.argmax(1) != y for each in logits])
            losses = losses.masked_fill(fooled.any(0) & ~fooled, -math.inf)
        return torch.stack(tried)[losses.argmax(0), torch.arange(len(y), device=y.device)]


@dataclass(frozen=True, init=False)
class FGSM(PGD):
    """One step of the full radius. With `random_start`, a step of 1.25 radii from a random point."""

    def __init__(
        self,
        radius: float,
        norm: Norm = "linf",
        bounds: tuple[Bound, Bound] | None = (0, 1),
        restarts: int = 1,
        random_start: bool = False,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(radius, radius * (1.25 if random_start else 1), 1, norm, bounds, restarts, random_start, loss)
