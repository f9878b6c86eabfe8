"""Follow a private model's outputs into the loss, to refuse torch's own losses where they couple examples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpadv.gradients import PrivacyError
from dpadv.gradients.mode import tensors_in
from dpadv.internals import plain_tensor_functions

_REMEDY = (
    "That normaliser depends on the whole batch, so one record would change every other record's gradient. Pass the "
    "loss module to make_private as `criterion` and use that object, or take reduction='none' and normalise each "
    "example by itself."
)


@dataclass(frozen=True)
class Origin:
    """The private forward pass that a tensor was computed from."""

    size: int
    batch_dim: int
    loss_reduction: str
    direct: bool = True  # it is the model's output itself
    reduction: str | None = None  # it is a loss function's result itself
    faults: tuple[tuple[bool | Tensor, str], ...] = ()  # (whether, what): read only if backward() is called


class PrivateOutput(Tensor):
    """An ordinary tensor in all but that it checks the loss when backward() is called."""

    origin: Origin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        origins = origins_in(*args, *kwargs.values())
        if func in (Tensor.backward, torch.autograd.backward):
            for origin in origins:
                _check(origin)
        with plain_tensor_functions():
            result = func(*args, **kwargs)
            results = [tensor for tensor in tensors_in((result,)) if tensor.grad_fn is not None]
            if results and origins:
                faults = {id(fault): fault for origin in origins for fault in origin.faults}.values()
                origin = replace(
                    origins[0],
                    direct=False,
                    reduction=kwargs.get("reduction"),
                    faults=(*faults, *_coupling(func, args, kwargs, origins[0].size)),
                )
                for tensor in results:
                    mark(tensor, origin)
        return result

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def origins_in(*values: Any) -> list[Origin]:
    return [tensor.origin for tensor in tensors_in(values) if isinstance(tensor, PrivateOutput)]


def mark(tensor: Tensor, origin: Origin) -> Tensor:
    """Turn a tensor that has a graph into a PrivateOutput, in place."""
    if type(tensor) in (Tensor, PrivateOutput) and tensor.grad_fn is not None:
        tensor.__class__ = PrivateOutput
        tensor.origin = origin  # type: ignore[attr-defined]
    return tensor


def plain(value: Any) -> Any:
    return value.as_subclass(Tensor) if isinstance(value, PrivateOutput) else value


def _coupling(
    func: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], size: int
) -> list[tuple[bool | Tensor, str]]:
    if func not in (F.cross_entropy, F.nll_loss) or options.get("reduction") != "mean" or not size:
        return []
    target = args[1]
    if target.is_floating_point():  # class probabilities are divided by their count, which is fixed
        return []
    return [
        (options["weight"] is not None, f"{func.__name__} divides by the sum of the batch's class weights."),
        (target.numel() % size != 0, f"{func.__name__} averages {target.numel()} targets picked from {size} examples."),
        ((target == options["ignore_index"]).any(), f"{func.__name__} divides by the count of targets not ignored."),
    ]


def _check(origin: Origin) -> None:
    for found, fault in origin.faults:
        if found:
            raise PrivacyError(f"{fault} {_REMEDY}")
    used = "mean" if origin.reduction == "batchmean" else origin.reduction
    if used in ("mean", "sum") and used != origin.loss_reduction:
        raise PrivacyError(
            f"The loss has reduction={origin.reduction!r} but loss_reduction is {origin.loss_reduction!r}, so each "
            f"gradient would be scaled by the batch's size, which is private. Pass loss_reduction={used!r}."
        )
