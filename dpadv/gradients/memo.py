"""What the engine has found out about a model. It saves time, and no result depends on it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

from torch import nn


@dataclass
class Memo:
    # For (training, taking gradients), the first route that has not failed.
    routes: dict[tuple[bool, bool], int] = field(default_factory=dict)
    # The bytes of activations for each element of an input, once they have been seen, and of the weights.
    activation_bytes: float | None = None
    weight_bytes: int = 0


# Keyed by the model, because the functional API and the attacks are given nothing else that lasts between calls.
_memos: weakref.WeakKeyDictionary[nn.Module, Memo] = weakref.WeakKeyDictionary()


def memo_of(model: nn.Module) -> Memo:
    return _memos.get(model) or _memos.setdefault(model, Memo())
