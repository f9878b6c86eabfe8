"""Recognises weight standardisation, however it is written, from the ops that the forward pass runs on a parameter.

A weight qualifies if each of its filters is f(q) d, where d is the parameter's filter less its mean, q is ‖d‖², and f
is any chain of the elementwise ops below. Every traced tensor keeps the filters in dimension 0. An op that is not
known here gives an untraced result, whose gradient autograd pulls back for each example.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpadv.internals import version
from dpadv_kernels import Jacobian, centred_filters, inverse_root_jacobian

Op = Callable[..., Any]


class Kind(Enum):
    RAW = auto()  # w
    PART_MEAN = auto()  # w, averaged over only some of a filter's dimensions
    MEAN = auto()
    CENTRED = auto()  # f(q) d
    SQUARES = auto()  # d²
    SCALE = auto()  # f(q)


@dataclass(frozen=True)
class Formula:
    """A function of q: `op` of numbers, `Constant`s and other formulas. With no op, q itself."""

    op: Op | None = None
    args: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()

    def __call__(self, q: Tensor) -> Tensor:
        if self.op is None:
            return q
        args = [arg(q) if callable(arg) else arg for arg in self.args]
        return self.op(*args, **{name: value(q) if callable(value) else value for name, value in self.options})


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor with one value, or one for each filter, that no gradient flows to."""

    values: Tensor

    def __call__(self, q: Tensor) -> Tensor:
        return self.values.reshape(-1 if self.values.numel() > 1 else ()).to(q.dtype)


_Q = Formula()
_ONE = Formula(torch.ones_like, (_Q,))


@dataclass(frozen=True, eq=False)
class Traced:
    param: Tensor
    kind: Kind
    order: tuple[int, ...]  # the entries run as those of param.permute(order) do
    formula: Formula = _ONE

    def jacobian(self) -> Jacobian:
        if self.formula.op is _inverse_root:
            return inverse_root_jacobian(self.param, *self.formula.args[1:])
        directions, q = centred_filters(self.param)
        with torch.enable_grad():
            scale = self.formula(q.requires_grad_())
            (slope,) = torch.autograd.grad(scale, q, q.detach()) if scale.requires_grad else (torch.zeros_like(q),)
        # A standard deviation has no slope at 0, where autograd too takes 0.
        return Jacobian(directions, scale.detach().contiguous(), torch.where(q == 0, 0, 2 * slope))


class Tracer:
    """What is known of the tensors that one forward pass computed from parameters alone."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._params = set(map(id, params))
        # By id: the tensor, which keeps the id taken, its count of writes, and what it holds.
        self._known: dict[int, tuple[Tensor, int, Traced | float]] = {}
        self._spoilt: set[int] = set()

    def standardised(self, weight: Tensor) -> Traced | None:
        """The account of `weight`, if it is a standardised parameter in that parameter's own shape."""
        traced = None if weight.is_leaf else self._traced(weight)
        if traced is None or traced.kind is not Kind.CENTRED or weight.shape != traced.param.shape:
            return None
        unchanged = self._traced(traced.param) and id(traced.param) not in self._spoilt
        return traced if unchanged and traced.order == tuple(range(weight.dim())) else None

    def follow(self, func: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Take note of a call on shared tensors, after it has run."""
        step = _STEPS.get(func)
        if step is None or not args or "out" in kwargs or result is args[0] or result is NotImplemented:
            return
        outputs = result if isinstance(result, tuple) else (result,)
        found = step(self, func, outputs[0], *args, **kwargs)
        for out, value in zip(outputs, found if isinstance(found, tuple) else (found,), strict=False):
            if isinstance(value, float) or (value and out.grad_fn and out.shape[:1] == value.param.shape[:1]):
                self._known[id(out)] = out, version(out), value

    def _lookup(self, tensor: Any) -> Traced | float | None:
        if id(tensor) not in self._known:
            if (
                id(tensor) not in self._params
                or tensor.dim() < 2
                or not tensor.is_floating_point()
                or not tensor.numel()
            ):
                return None
            self._known[id(tensor)] = tensor, version(tensor), Traced(tensor, Kind.RAW, tuple(range(tensor.dim())))
        _, count, value = self._known[id(tensor)]
        return value if version(tensor) == count else None

    def _traced(self, tensor: Any, *kinds: Kind) -> Traced | None:
        value = self._lookup(tensor)
        return value if isinstance(value, Traced) and (not kinds or value.kind in kinds) else None


_STEPS: dict[Op, Callable[..., Any]] = {}


def _step(*funcs: Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _STEPS.update(dict.fromkeys(funcs, handler))
        return handler

    return register


def _named(names: str) -> list[Op]:
    """The functions and the methods of these names."""
    return [getattr(owner, name) for name in names.split() for owner in (torch, Tensor) if hasattr(owner, name)]


@_step(Tensor.register_hook, Tensor.data.__get__, Tensor.data.__set__)  # type: ignore[attr-defined]
def _tamper(tracer: Tracer, func: Op, out: Any, x: Tensor, /, *args: Any, **options: Any) -> None:
    """These can change a gradient or a value with no write being counted."""
    if not x.is_leaf and (traced := tracer._traced(x)):
        tracer._spoilt.add(id(traced.param))


@_step(Tensor.new_full)
def _filled(tracer: Tracer, func: Op, out: Tensor, /, *args: Any, **options: Any) -> float | None:
    return float(args[2]) if len(args) == 3 and not options and isinstance(args[2], int | float) else None


@_step(Tensor.view, Tensor.view_as, Tensor.reshape_as, Tensor.contiguous, *_named("reshape flatten unsqueeze clone"))
def _reshape(tracer: Tracer, func: Op, out: Tensor, x: Any, /, *args: Any, **options: Any) -> Traced | None:
    return tracer._traced(x) if out.dtype == x.dtype else None


@_step(Tensor.__getitem__)
def _new_axes(tracer: Tracer, func: Op, out: Tensor, x: Any, index: Any, /) -> Traced | None:
    parts = index if isinstance(index, tuple) else (index,)
    whole = all(part is None or part is ... or isinstance(part, slice) for part in parts) and out.numel() == x.numel()
    return tracer._traced(x) if whole else None


@_step(Tensor.expand, Tensor.expand_as)
def _expand(tracer: Tracer, func: Op, out: Tensor, x: Any, /, *args: Any, **options: Any) -> Traced | None:
    return tracer._traced(x, Kind.MEAN, Kind.SCALE) if out.dim() == x.dim() else None


@_step(Tensor.to, Tensor.type_as, Tensor.float)
def _cast(tracer: Tracer, func: Op, out: Tensor, x: Any, /, *args: Any, **options: Any) -> Traced | None:
    """Rounding before the mean is taken off could move the point at which the Jacobian is taken a long way."""
    exact = torch.promote_types(x.dtype, out.dtype) == out.dtype
    kinds = () if exact else (Kind.CENTRED,)
    return tracer._traced(x, *kinds) if out.is_floating_point() and out.device == x.device else None


@_step(*_named("movedim permute"))
def _permute(tracer: Tracer, func: Op, out: Tensor, x: Any, /, *args: Any, **options: Any) -> Traced | None:
    traced = tracer._traced(x, Kind.RAW, Kind.CENTRED)
    if traced is None or options or list(x.shape) != [traced.param.shape[dim] for dim in traced.order]:
        return None
    if func in (torch.permute, Tensor.permute):
        order = [traced.order[dim] for dim in (args if isinstance(args[0], int) else args[0])]
    elif isinstance(args[0], int):
        order = list(traced.order)
        order.insert(args[1] % x.dim(), order.pop(args[0]))
    else:
        return None
    return replace(traced, order=tuple(order)) if order[0] == 0 else None


def _within_filters(x: Tensor, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether a reduction keeps the filters apart."""
    dims = args[0] if args else options.get("dim", options.get("axis"))
    dims = dims if isinstance(dims, list | tuple) else [dims]
    return bool(dims) and all(type(dim) is int and dim % x.dim() for dim in dims) and options.get("dtype") is None


@_step(*_named("mean sum"))
def _average(tracer: Tracer, func: Op, out: Tensor, x: Any, /, *args: Any, **options: Any) -> Traced | None:
    traced, is_mean = tracer._traced(x), func in (torch.mean, Tensor.mean)
    if traced is None or not _within_filters(x, args, options):
        return None
    complete = out.numel() == len(x)
    if traced.kind is Kind.SQUARES and complete:
        return replace(traced, kind=Kind.SCALE, formula=_share(x.numel() // len(x)) if is_mean else _Q)
    if traced.kind in (Kind.RAW, Kind.PART_MEAN, Kind.MEAN) and is_mean:
        return replace(traced, kind=Kind.MEAN if complete else Kind.PART_MEAN)
    return None


def _share(count: float) -> Formula:
    return Formula(torch.div, (_Q, count))


def _unscaled(tracer: Tracer, x: Any) -> Traced | None:
    """The account of w or d, which have the same spread."""
    traced = tracer._traced(x, Kind.RAW, Kind.CENTRED)
    return traced if traced and traced.formula is _ONE else None


@_step(*_named("var std var_mean std_mean"))
def _spread(tracer: Tracer, func: Op, out: Tensor, x: Any, /, *args: Any, **options: Any) -> Any:
    traced = _unscaled(tracer, x)
    if traced is None or not _within_filters(x, args, options) or out.numel() != len(x):
        return None
    correction = args[1] if len(args) > 1 else options.get("unbiased", options.get("correction"))
    freedom = x.numel() // len(x) - (1 if correction is None else correction)
    if not isinstance(freedom, int | float) or freedom <= 0:
        return None
    formula = Formula(torch.sqrt, (_share(freedom),)) if func.__name__.startswith("std") else _share(freedom)
    mean = replace(traced, kind=Kind.MEAN) if traced.kind is Kind.RAW else None
    return replace(traced, kind=Kind.SCALE, formula=formula), mean


@_step(F.layer_norm)
def _layer_norm(tracer: Tracer, func: Op, out: Tensor, x: Any, shape: Any, /, **options: Any) -> Traced | None:
    traced = _unscaled(tracer, x)
    gain = 1.0 if options["weight"] is None else tracer._lookup(options["weight"])
    if traced is None or not isinstance(gain, float) or options["bias"] is not None or len(shape) != x.dim() - 1:
        return None
    count = math.prod(shape)
    formula = Formula(_inverse_root, (_Q, gain * math.sqrt(count), options["eps"] * count))
    return replace(traced, kind=Kind.CENTRED, formula=formula)


def _inverse_root(q: Tensor, gain: float, offset: float) -> Tensor:
    return gain * (q + offset).rsqrt()


_SUBTRACT = _named("sub subtract __sub__")
_MULTIPLY = _named("mul multiply __mul__ __rmul__")
_DIVIDE = _named("div divide true_divide __truediv__")
_POWER = _named("pow square __pow__")
_OTHERS = _named(
    "add __add__ __radd__ __rsub__ __rdiv__ __rtruediv__ sqrt rsqrt reciprocal clamp clamp_min max maximum"
)


@_step(*_SUBTRACT, *_MULTIPLY, *_DIVIDE, *_POWER, *_OTHERS)
def _elementwise(tracer: Tracer, func: Op, out: Tensor, /, *args: Any, **options: Any) -> Traced | None:
    if func in (torch.max, Tensor.max) and not isinstance(args[-1] if len(args) == 2 else None, Tensor):
        return None  # a reduction
    values = [*args, *options.values()]
    accounts = [tracer._traced(value) for value in values]
    traced = [account for account in accounts if account]
    if not traced or any(account.param is not traced[0].param for account in traced):
        return None
    for value, account in zip(values, accounts, strict=True):
        if account and (value.dim() != out.dim() or (account.kind not in _FLAT and value.shape != out.shape)):
            return None  # broadcasting has mixed the filters up, or repeated one
    kinds = [account and account.kind for account in accounts]
    if func in _SUBTRACT and kinds == [Kind.RAW, Kind.MEAN]:
        return replace(traced[0], kind=Kind.CENTRED)
    if kinds[0] is Kind.CENTRED and traced[0].formula is _ONE and not options and _squares(func, args):
        return replace(traced[0], kind=Kind.SQUARES)
    if not all(account or _is_constant(value, out) for value, account in zip(values, accounts, strict=True)):
        return None
    rest = [account for account in traced if account.kind is not Kind.SCALE]
    scales = not options and (func in _MULTIPLY or (func in _DIVIDE and kinds[0] is Kind.CENTRED))
    if rest and not (scales and [account.kind for account in rest] == [Kind.CENTRED]):
        return None
    terms = [
        account.formula if account else Constant(value.clone()) if isinstance(value, Tensor) else value
        for value, account in zip(values, accounts, strict=True)
    ]
    formula = Formula(func, tuple(terms[: len(args)]), tuple(zip(options, terms[len(args) :], strict=True)))
    return replace((rest or traced)[0], formula=formula)


_FLAT = (Kind.MEAN, Kind.SCALE)  # one value for each filter


def _squares(func: Op, args: tuple[Any, ...]) -> bool:
    if func in _MULTIPLY:
        return args[0] is args[1]
    return func in _POWER and (len(args) == 1 or (isinstance(args[1], int | float) and args[1] == 2))


def _is_constant(value: Any, out: Tensor) -> bool:
    if not isinstance(value, Tensor):
        return value is None or isinstance(value, int | float)
    one_each = value.dim() == out.dim() and value.shape[:1] == (value.numel(),)
    return not value.requires_grad and (value.numel() == 1 or one_each)
