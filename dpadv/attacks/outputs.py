"""From whatever a model returns to its logits. Nothing here reads a value on the host, or compares rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from dpadv.attacks.tracing import Ending, LastOps, WeightsBehind

# What a model's predictions are called where they have a name, the most telling first.
_NAMES = ("logits", "logit", "out", "output", "outputs", "predictions", "prediction", "pred", "probs", "probabilities")
_PICK_ONE = "Pass a function that picks the predictions, such as lambda x: model(x)[0]."


@dataclass(frozen=True)
class Outputs:
    """A model's predictions for a batch."""

    raw: Tensor  # as the model gave them
    logits: Tensor  # the same, from before any final softmax or sigmoid
    ending: Ending | Literal["unknown"]
    half: bool  # whether the model computes in float16, where gradients underflow


class Reader:
    """Calls a model on a whole batch, and finds its predictions."""

    def __init__(self, model: Callable[[Tensor], Any]) -> None:
        self._model = model
        self._place: int | None = None  # among several tensors with no telling name
        self.ends_in_layer = False  # and so needs no more watching

    def __call__(self, x: Tensor, remember: bool = False) -> Outputs:
        """With `remember`, what this call shows of the model may be relied on in later ones."""
        ops = None if self.ends_in_layer else LastOps()
        with ops or nullcontext():
            output = self._model(x)
        found = _candidates(output)
        if len(found) > 1 and self._place is None:
            self._place = self._find_place(x, ordered=isinstance(output, tuple | list))
        raw = found[self._place or 0]
        if ops is None:
            return Outputs(raw := _with_batch(raw, len(x)), raw, "layer", half=False)
        ending, logits = ops.behind(raw) or (None, raw)
        half = ops.half or raw.dtype == torch.float16
        self.ends_in_layer = remember and ending == "layer" and not (half or ops.may_branch)
        same, raw = logits is raw, _with_batch(raw, len(x))
        logits = raw if same else logits.reshape(raw.shape)
        if ending is None and raw.dim() == 2:
            logits = undo_softmax(raw)
        return Outputs(raw, logits, ending or "unknown", half)

    def _find_place(self, x: Tensor, ordered: bool) -> int:
        """Features are what further layers were applied to. Of the other tensors, a tuple's first is the prediction."""
        with torch.no_grad(), WeightsBehind() as weights:
            found = _candidates(self._model(torch.zeros_like(x)))
        behind = [weights.of(tensor) for tensor in found]
        first, *others = (place for place, own in enumerate(behind) if not any(own < other for other in behind))
        # A smaller tensor could be the logits just as well, with an embedding before it.
        rivals = [place for place in others if not ordered or len(x) < found[place].numel() < found[first].numel()]
        if rivals:
            shapes = " and ".join(str(list(found[place].shape[1:])) for place in (first, *rivals))
            raise ValueError(f"The model returns {shapes} for an example, and each could be its logits. {_PICK_ONE}")
        return first


def predictions_in(output: Any) -> Tensor:
    """The predictions in an output whose model is not at hand: the tensor that is named so, or else the first."""
    return _candidates(output)[0]


def undo_softmax(scores: Tensor) -> Tensor:
    """[B, K] scores as logits: a row of probabilities gives its logarithm, and any other row stays."""
    if scores.shape[1] < 2:
        return scores
    wide = widened(scores)
    logs = wide.clamp(min=torch.finfo(wide.dtype).tiny).log()
    return torch.where(sums_to_one(scores.detach())[:, None], logs, wide)


def sums_to_one(values: Tensor) -> Tensor:
    """Where the values along dimension 1 are a distribution, up to their dtype's rounding."""
    rounding = max(1e-5, torch.finfo(values.dtype).eps) if values.is_floating_point() else 0
    return (values >= 0).all(1) & ((widened(values).sum(1) - 1).abs() <= rounding)


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _candidates(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        if not output.is_floating_point():
            raise ValueError(f"The model returned {output.dtype}. Return its logits, not the classes that it predicts.")
        return [output]
    for name in _NAMES:
        named = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if isinstance(named, Tensor) and named.is_floating_point():
            return [named]
    if isinstance(output, tuple | list):
        parts = list(output)
    else:
        parts = list((output if isinstance(output, Mapping) else getattr(output, "__dict__", {})).values())
    tensors = [part for part in parts if isinstance(part, Tensor) and part.is_floating_point()]
    if tensors:
        return [tensor for tensor in tensors if tensor.dim()] or tensors  # a lone number beside others is a loss
    if parts and isinstance(output, tuple | list | Mapping):
        return _candidates(parts[0])
    raise ValueError(f"The model returned a {type(output).__name__}, with no tensor of logits in it. {_PICK_ONE}")


def _with_batch(values: Tensor, rows: int) -> Tensor:
    if rows == 1 and values.shape[:1] != (1,):  # the model squeezed its batch of one
        return values[None]
    if values.shape[:1] != (rows,):
        raise ValueError(f"The model returned shape {list(values.shape)} for {rows} inputs: it must give one row each.")
    return values
