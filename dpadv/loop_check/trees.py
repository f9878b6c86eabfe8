"""Walks over an op's arguments and results. pytree is too slow for every op, and would open a list of numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_SEQUENCES = (tuple, list, torch.Size)
_LONGEST_SHAPE = 8


def _is_branch(tree: Any) -> bool:
    """A long list of Python values is data."""
    return type(tree) is not list or len(tree) <= _LONGEST_SHAPE or not isinstance(tree[0], int | float | str | list)


def leaves_of(tree: Any, whole: Any = ()) -> list[Any]:
    """In the order in which `substituted` meets them. `whole` has the ids of containers that are not to be opened."""
    found: list[Any] = []
    pending = [tree]
    while pending:
        kind = type(part := pending.pop())
        if kind is dict:
            pending += reversed(part.values())
        elif kind is slice:
            found += part.start, part.stop, part.step
        elif kind in _SEQUENCES and _is_branch(part) and id(part) not in whole:
            pending += reversed(part)
        else:
            found.append(part)
    return found


def substituted(tree: Any, replace: Callable[[Any], Any], whole: Any = ()) -> Any:
    if type(tree) is dict:
        return {key: substituted(value, replace, whole) for key, value in tree.items()}
    if type(tree) is slice:
        return slice(replace(tree.start), replace(tree.stop), replace(tree.step))
    if type(tree) in _SEQUENCES and _is_branch(tree) and id(tree) not in whole:
        parts = [substituted(part, replace, whole) for part in tree]
        return parts if type(tree) is list else tuple(parts)
    return replace(tree)


def results_in(result: Any) -> list[Any]:
    return [leaf for part in result for leaf in results_in(part)] if isinstance(result, tuple | list) else [result]
