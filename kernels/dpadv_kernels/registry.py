"""Registers host code as PyTorch operators, so that a dispatch mode records it as one op and can replay it."""

from collections.abc import Callable
from typing import Any

import torch

# `torch.library.custom_op` would import Dynamo at the first call, which takes seconds.
_LIBRARY = torch.library.Library("dpadv", "FRAGMENT")


def operator(schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Replace a function by `torch.ops.dpadv.<name>`, whose schema must mark each argument that it writes."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = _LIBRARY.define(schema)
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        return getattr(torch.ops.dpadv, name).default

    return register


def can_read(tensor: torch.Tensor) -> bool:
    """Whether host code may branch on its values: that waits for no device, and no dispatch mode is recording."""
    return tensor.is_cpu and not torch._C._len_torch_dispatch_stack()
