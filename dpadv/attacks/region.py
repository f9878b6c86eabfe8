"""Where an attack may go: a ball round each input, inside a box."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import dpadv_kernels as kernels
from dpadv.attacks.outputs import widened
from dpadv.attacks.targets import as_tensor

Bound = float | Tensor
Norm = Literal["linf", "l2"]


def as_bound(value: Any, name: str) -> Bound:
    """A number as it is, and a list or an array as a tensor."""
    if isinstance(value, Real):
        return value if type(value) is int else float(value)
    return widened(as_tensor(value, f"values of {name}").detach())


def fitted(value: Bound, x: Tensor, name: str) -> Bound:
    """A setting in a shape that broadcasts to one example of `x`. A flat one has a value for each channel."""
    if not isinstance(value, Tensor):
        return float(value)
    value, example = value.to(x.device, torch.promote_types(x.dtype, torch.float32)), x.shape[1:]
    if value.numel() == 1:
        return value.reshape(())
    if value.dim() == 1 and len(example) > 1 and len(value) == example[0]:
        if len(value) != example[-1]:
            return value.view(-1, *[1] * (len(example) - 1))
        if name != "bounds":  # which broadcast wherever they can
            raise ValueError(
                f"{name} has {len(value)} values, which fits both the first and the last dimension of an input of "
                f"shape {list(example)}. Give it the input's dimensions, as in radius.view(-1, 1, 1)."
            )
    value = value[0] if value.dim() == x.dim() and len(value) == 1 else value
    sizes = zip(reversed(value.shape), reversed(example), strict=False)
    if value.dim() > len(example) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"{name} has shape {list(value.shape)}, but an input has shape {list(example)}. "
            "Give one number, one for each channel, or a tensor that broadcasts to one input."
        )
    return value


@dataclass(frozen=True)
class Region:
    """All of it broadcasts to one example. With `stretch`, the l2 ball's radius is scaled by that in each channel."""

    norm: Norm
    radius: Bound
    step_size: Bound
    lower: Bound
    upper: Bound
    stretch: Tensor | None = None

    @classmethod
    def of(cls, norm: Norm, radius: Bound, step_size: Bound, lower: Bound, upper: Bound) -> Region:
        stretch = None
        if norm == "l2" and isinstance(radius, Tensor) and radius.dim():
            stretch, radius = radius / radius.max().clamp(min=torch.finfo(radius.dtype).tiny), radius.max()
        if norm == "l2" and isinstance(step_size, Tensor) and step_size.dim():
            step_size = step_size.max()
        return cls(norm, radius, step_size, lower, upper, stretch)

    def random_point(self, x: Tensor, stream: Tensor) -> Tensor:
        """A uniform draw from each example's ball, moved into the box."""
        if self.norm == "linf":
            return self._boxed(x + (2 * kernels.uniform(x.shape, stream) - 1).to(x.dtype) * self.radius)
        direction = kernels.normal((len(x), x[0].numel()), stream)
        length = self.radius * kernels.uniform((len(x), 1), stream) ** (1 / x[0].numel())
        offset = (F.normalize(direction) * length).view(x.shape).to(x.dtype)
        return self._boxed(x + (offset if self.stretch is None else offset * self.stretch))

    def step(self, x_adv: Tensor, grad: Tensor, x: Tensor) -> Tensor:
        sizes: dict[str, Any] = {"step_size": self.step_size, "radius": self.radius, "norm": self.norm}
        if self.stretch is None:
            return kernels.project_step(x_adv, grad, x, lower=self.lower, upper=self.upper, **sizes)
        # With the stretch divided out, the ball is round.
        offset, centre = self._unstretched(x_adv - x), torch.zeros_like(x)
        offset = kernels.project_step(offset, grad * self.stretch, centre, lower=-math.inf, upper=math.inf, **sizes)
        return self._boxed(x + offset * self.stretch)

    def rounded(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """`x_adv` in the dtype of `x`: to the nearest value as far as the region allows, and otherwise towards `x`."""
        if x_adv.dtype == x.dtype:
            return x_adv
        nearest = x_adv.to(x.dtype)
        far = (widened(nearest) - x).abs()
        inward = torch.where(far > (x_adv - x).abs(), nearest.nextafter(x), nearest)
        allowed = (widened(nearest) >= self.lower) & (widened(nearest) <= self.upper)
        if self.norm == "linf":
            return torch.where(allowed & (far <= self.radius), nearest, inward)
        # Rounding every value inwards would leave much of an l2 radius unused.
        used = self._unstretched(widened(inward) - x).square().reshape(len(x), -1)
        extra = (self._unstretched(far).square().reshape(len(x), -1) - used) * allowed.reshape(len(x), -1)
        fits = used.sum(1, keepdim=True) + extra.cumsum(1) <= self.radius**2
        return torch.where(allowed & fits.view(x.shape), nearest, inward)

    def _unstretched(self, offset: Tensor) -> Tensor:
        return offset if self.stretch is None else torch.where(self.stretch > 0, offset / self.stretch, 0)

    def _boxed(self, x: Tensor) -> Tensor:
        if isinstance(self.lower, Tensor) or isinstance(self.upper, Tensor):
            return x.clamp_min_(self.lower).clamp_max_(self.upper)
        return x.clamp_(self.lower, self.upper)
