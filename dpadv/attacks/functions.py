"""A plain function as a module, so that the modules which it calls can be put in eval mode."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpadv.internals import pytree

Model = Callable[[Tensor], Any]

_MAX_DEPTH = 5  # references from a function to a module: a lambda, its `self`, a dict in that, and two to spare
_MAX_ITEMS = 1000  # a longer container holds data


class Function(nn.Module):
    """Calls `function`. Its children are the modules that the function refers to."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        found = _reachable(function)
        self.function = function
        for place, module in enumerate(value for value in found if isinstance(value, nn.Module)):
            self.add_module(str(place), module)
        self.tensors = [value for value in found if isinstance(value, Tensor)]  # those outside any module
        self._thaw = any(tensor.is_inference() for tensor in self.tensors)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Thawing() if self._thaw else nullcontext():
            return self.function(*args, **kwargs)


def as_module(model: Callable[..., Any]) -> nn.Module:
    if not callable(model):
        raise ValueError(f"Got a {type(model).__name__}, which cannot be called. Give a module or a function.")
    return model if isinstance(model, nn.Module) else Function(model)


class _Thawing(TorchFunctionMode):
    """Autograd cannot keep a tensor that was made in inference mode, but it can keep a copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, thawed, (args, kwargs or {}))
        return func(*args, **kwargs)


def thawed(tensor: Tensor) -> Tensor:
    if not tensor.is_inference() or torch.is_inference_mode_enabled():
        return tensor
    copy = tensor.detach().clone()
    return nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy


def _reachable(root: object) -> list[object]:
    found, newest = {id(root): root}, [root]
    for _ in range(_MAX_DEPTH):
        fresh = {id(other): other for value in newest for other in _referred_to(value) if id(other) not in found}
        found, newest = found | fresh, list(fresh.values())
    return list(found.values())


def _referred_to(value: object) -> Iterable[object]:
    if isinstance(value, nn.Module | Tensor | type | ModuleType):
        return ()
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, FunctionType):
        codes = [value.__code__, *(inner for inner in value.__code__.co_consts if hasattr(inner, "co_names"))]
        named = [value.__globals__.get(name) for code in codes for name in code.co_names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                named.append(cell.cell_contents)
        return *named, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    if isinstance(value, list | tuple | dict):
        return () if len(value) > _MAX_ITEMS else list(value.values() if isinstance(value, dict) else value)
    return list(getattr(value, "__dict__", {}).values())
