"""A call's arguments, opened up so that each can be split by example."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from dpadv.internals import pytree


class Arguments:
    """A call's arguments as a flat list."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._named: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        # A tokenizer's BatchEncoding and its like are mappings that pytree does not open.
        opened = {k: dict(v) if isinstance(v, Mapping) else v for k, v in self._named.items()}
        found, self._structure = pytree.tree_flatten_with_path(opened, is_leaf=_is_python_column)
        self.paths: list[Any] = [path for path, _ in found]
        self.leaves = [leaf for _, leaf in found]

    def apply(self, forward: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        named = pytree.tree_unflatten(leaves, self._structure)
        for name, given in self._named.items():
            if isinstance(given, Mapping):
                named[name] = like_mapping(given, named[name])
        args = [value for name, value in named.items() if isinstance(name, int)]
        return forward(*args, **{name: value for name, value in named.items() if isinstance(name, str)})


def like_mapping(original: Any, items: dict[Any, Any]) -> Any:
    twin = copy.copy(original)
    for key, value in items.items():
        twin[key] = value
    return twin


def _is_python_column(value: Any) -> bool:
    return type(value) in (list, tuple) and not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(value))


def shape_of(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, Tensor | np.ndarray):
        return tuple(leaf.shape)
    return (len(leaf),) if _is_python_column(leaf) else ()


def copies_of_first(leaf: Any, dim: int | None, count: int) -> Any:
    if dim is None:
        return leaf
    if isinstance(leaf, Tensor):
        return leaf.detach().narrow(dim, 0, 1).repeat_interleave(count, dim)
    return leaf.take([0] * count, dim) if isinstance(leaf, np.ndarray) else leaf[:1] * count


def by_example(leaf: Any, dim: int) -> Any:
    """Something whose item b is the argument for a batch that holds only example b."""
    if isinstance(leaf, Tensor):
        return leaf.movedim(dim, 0).unsqueeze(dim + 1)
    return [
        leaf.take([b], dim) if isinstance(leaf, np.ndarray) else leaf[b : b + 1] for b in range(shape_of(leaf)[dim])
    ]
