"""Follow a private model's outputs into the loss, to refuse torch's own losses where they couple examples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpadv.dropin.placement import Axis, follow, torch_ops
from dpadv.gradients import PrivacyError
from dpadv.gradients.mode import tensors_in
from dpadv.internals import plain_tensor_functions

_REMEDY = (
    "That normaliser depends on the whole batch, so one record would change every other record's gradient. Pass the "
    "loss module to make_private as `criterion` and use that object, or take reduction='none' and normalise each "
    "example by itself."
)

POOLED_FAULT = (
    True,
    "The loss does more than add up an output that the whole batch shares, such as a parameter or a batch's mean, "
    "so one record would change every other record's gradient. Use that value inside forward(), or return one copy "
    "of it for each example.",
)
Fault = tuple[bool | Tensor, str]  # (whether, what): read only if backward() is called


# Through these, a shared output's gradient does not depend on the data.
_SUMS = torch_ops("add add_ __add__ __radd__ __iadd__ sub sub_ __sub__ __rsub__ __isub__ neg __neg__")
_SCALINGS = torch_ops("mul mul_ __mul__ __rmul__ __imul__ div div_ __truediv__ __itruediv__")
_GATHERINGS = torch_ops("sum mean stack cat __getitem__ view reshape squeeze unsqueeze clone to float double cpu cuda")


@dataclass(frozen=True)
class Origin:
    """The private forward pass that a tensor was computed from."""

    size: int
    loss_reduction: str
    axis: Axis | None = None
    pooled: bool = False  # it comes from an output that the whole batch shares
    narrow: torch.dtype | None = None  # the type that the model gave, before it was widened
    direct: bool = True  # it is the model's output itself
    reduction: str | None = None  # it is a loss function's result itself
    faults: tuple[Fault, ...] = ()


class PrivateOutput(Tensor):
    """An ordinary tensor in all but that it checks the loss when backward() is called."""

    origin: Origin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sources = [tensor for tensor in tensors_in((*args, *kwargs.values())) if isinstance(tensor, PrivateOutput)]
        origins = [tensor.origin for tensor in sources]
        if func in (Tensor.backward, torch.autograd.backward):
            for origin in origins:
                _check(origin)
        with plain_tensor_functions():
            before = sources[0].detach() if sources else None  # its shape may be changed in place
            result = func(*args, **kwargs)
            results = [tensor for tensor in tensors_in((result,)) if tensor.grad_fn is not None]
            if results and before is not None:
                first, pooled = origins[0], any(origin.pooled for origin in origins)
                faults = (*faults_of(origins), *_coupling(func, args, kwargs, first.size))
                if pooled and not _only_adds_up(func, args, results[0]):
                    faults += (POOLED_FAULT,)
                origin = Origin(
                    first.size, first.loss_reduction, None, pooled, None, False, kwargs.get("reduction"), faults
                )
                for tensor in results:
                    mark(tensor, replace(origin, axis=follow(first.axis, first.size, func, before, tensor)))
        return result

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def origins_in(*values: Any) -> list[Origin]:
    return [tensor.origin for tensor in tensors_in(values) if isinstance(tensor, PrivateOutput)]


def faults_of(origins: list[Origin]) -> tuple[Fault, ...]:
    return tuple({id(fault): fault for origin in origins for fault in origin.faults}.values())


def mark(tensor: Tensor, origin: Origin) -> Tensor:
    """Turn a tensor that has a graph into a PrivateOutput, in place."""
    if type(tensor) in (Tensor, PrivateOutput) and tensor.grad_fn is not None:
        tensor.__class__ = PrivateOutput
        tensor.origin = origin  # type: ignore[attr-defined]
    return tensor


def plain(value: Any) -> Any:
    return value.as_subclass(Tensor) if isinstance(value, PrivateOutput) else value


def _only_adds_up(func: Callable[..., Any], args: tuple[Any, ...], result: Tensor) -> bool:
    tensors = list(tensors_in(args))
    if func in _SUMS:
        return all(tensor.numel() == result.numel() for tensor in tensors)
    if func in _SCALINGS:
        factors = [tensor for tensor in tensors if not tensor.requires_grad]
        divides_by_it = "div" in func.__name__ and args[0] is not next(t for t in tensors if t.requires_grad)
        return len(factors) == len(tensors) - 1 and all(f.numel() == 1 for f in factors) and not divides_by_it
    # A tensor as an index would pick entries by the data.
    return func in _GATHERINGS and (func is not Tensor.__getitem__ or len(tensors) == 1)


def _coupling(func: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], size: int) -> list[Fault]:
    if func not in (F.cross_entropy, F.nll_loss) or options.get("reduction") != "mean" or not size:
        return []
    target = args[1]
    if target.is_floating_point():  # class probabilities are divided by their count, which is fixed
        return []
    found = [
        (options["weight"] is not None, "divides by the sum of the batch's class weights"),
        (target.numel() % size != 0, f"averages {target.numel()} targets picked from {size} examples"),
        ((target == options["ignore_index"]).any(), "divides by the count of targets not ignored"),
    ]
    return [(whether, f"{func.__name__} {what}. {_REMEDY}") for whether, what in found]


def _check(origin: Origin) -> None:
    for found, fault in origin.faults:
        if found:
            raise PrivacyError(fault)
    used = "mean" if origin.reduction == "batchmean" else origin.reduction
    if used in ("mean", "sum") and used != origin.loss_reduction:
        raise PrivacyError(
            f"The loss has reduction={origin.reduction!r} but loss_reduction is {origin.loss_reduction!r}, so each "
            f"gradient would be scaled by the batch's size, which is private. Pass loss_reduction={used!r}."
        )
