"""Function modes that watch a forward pass, to learn what its outputs are from the ops that made them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpadv.gradients.mode import tensors_in

Ending = Literal["layer", "softmax", "sigmoid"]


def _ops(names: str) -> set[Callable[..., Any]]:
    homes = (torch, Tensor, F, torch.special)
    return {getattr(home, name) for name in names.split() for home in homes if hasattr(home, name)}


_LAYERS = _ops("linear conv1d conv2d conv3d")
_SQUASHES: dict[Callable[..., Any], Ending] = {
    **dict.fromkeys(_ops("softmax log_softmax"), "softmax"),
    **dict.fromkeys(_ops("sigmoid expit logsigmoid"), "sigmoid"),
}
_RESHAPES = _ops("squeeze unsqueeze flatten ravel view reshape contiguous clone float double to type_as")
_LOGARITHMS = _ops("log exp")
_CLAMPS, _SUMS = _ops("clamp clip clamp_min clamp_max"), _ops("add __add__ __radd__")
_READS = _ops("__bool__ __int__ __float__ __index__ item tolist equal allclose is_nonzero")
_NUDGE = 1e-3  # probabilities are often kept up to this far from 0 and 1, for the sake of a logarithm


class LastOps(TorchFunctionMode):
    """Remembers what went into each softmax and sigmoid.

    Probabilities round to 0 and 1 where a model is confident, and then have no gradient. The logits still do.
    """

    def __init__(self) -> None:
        super().__init__()
        self.half = False  # whether some layer ran in float16
        self.may_branch = False  # whether a value reached Python, so that other inputs may take other ops
        self._known: dict[int, tuple[Tensor, Ending, Tensor]] = {}  # by id: a tensor, how it ends, and its logits
        self._last_layer = 0

    def behind(self, tensor: Tensor) -> tuple[Ending, Tensor] | None:
        """The kind of op that `tensor` came from, and its logits, if that is known."""
        known = self._known.get(id(tensor))
        return known[1:] if known else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _LAYERS:
            self._known.pop(self._last_layer, None)  # or every activation would stay in memory
            self._known[id(result)], self._last_layer = (result, "layer", result), id(result)
            self.half = self.half or result.dtype == torch.float16
        elif func in _READS:
            self.may_branch = True
        elif func in _SQUASHES and args:
            self._known[id(result)] = result, _SQUASHES[func], args[0]
        elif args and id(args[0]) in self._known:
            _, ending, logits = self._known[id(args[0])]
            if func in _RESHAPES or (func is Tensor.__getitem__ and ending != "softmax"):
                self._known[id(result)] = (
                    result,
                    ending,
                    result if ending == "layer" else func(logits, *args[1:], **kwargs),
                )
            elif ending != "layer" and (func in _LOGARITHMS or _only_nudges(func, (*args[1:], *kwargs.values()))):
                self._known[id(result)] = result, ending, logits
            elif result is args[0] or func is Tensor.__setitem__:  # written to in place
                del self._known[id(args[0])]
        return result


def _only_nudges(func: Callable[..., Any], operands: tuple[Any, ...]) -> bool:
    ends = (0, 1) if func in _CLAMPS else (0,) if func in _SUMS else ()
    return bool(ends) and all(
        value is None or (isinstance(value, int | float) and any(abs(value - end) <= _NUDGE for end in ends))
        for value in operands
    )


class WeightsBehind(TorchFunctionMode):
    """Follows which weight matrices each tensor was computed from."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[Tensor, frozenset[int]]] = {}  # holding a tensor keeps its id from being reused

    def of(self, tensor: Tensor) -> frozenset[int]:
        if isinstance(tensor, nn.Parameter) and tensor.dim() > 1:
            return frozenset({id(tensor)})
        return self._known[id(tensor)][1] if id(tensor) in self._known else frozenset()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        weights = frozenset[int]().union(*map(self.of, tensors_in((*args, *kwargs.values()))))
        self._known.update({id(tensor): (tensor, weights) for tensor in tensors_in((result,))})
        return result
