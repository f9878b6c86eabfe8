"""A call's arguments, opened up so that each can be split by example."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from dpadv.gradients import map_examples
from dpadv.gradients.outputs import Outputs
from dpadv.gradients.tape import Call
from dpadv.internals import pytree


class Arguments:
    """A call's arguments as a flat list."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        # A tokenizer's BatchEncoding and its like are mappings that pytree does not open.
        mappings = {name: value for name, value in named.items() if isinstance(value, Mapping)}
        self._mappings = {name: like_mapping(value, dict.fromkeys(value)) for name, value in mappings.items()}
        opened = named | {name: dict(value) for name, value in mappings.items()}
        found, self._structure = pytree.tree_flatten_with_path(opened, is_leaf=_is_python_column)
        self.paths: list[Any] = [path for path, _ in found]
        self.leaves = [leaf for _, leaf in found]

    def with_leaves(self, leaves: list[Any]) -> Arguments:
        twin = object.__new__(Arguments)
        vars(twin).update(vars(self), leaves=leaves)
        return twin

    def apply(self, forward: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        named = pytree.tree_unflatten(leaves, self._structure)
        for name, empty in self._mappings.items():
            named[name] = like_mapping(empty, named[name])
        args = [value for name, value in named.items() if isinstance(name, int)]
        return forward(*args, **{name: value for name, value in named.items() if isinstance(name, str)})


def map_arguments(
    module: nn.Module, function: Callable[..., Any], arguments: Arguments, columns: dict[int, Any], call: Call | None
) -> Outputs:
    """Call `function` on each example alone. `columns` has, by position, the leaves that are split by example."""
    order = sorted(columns, key=lambda index: not isinstance(columns[index], Tensor))

    def one(*example: Any) -> Any:
        own = dict(zip(order, example, strict=True))
        return arguments.apply(function, [own.get(index, leaf) for index, leaf in enumerate(arguments.leaves)])

    return map_examples(module, one, [columns[index] for index in order], call, keep_class_weights=True)


def one_made_up_example(leaves: list[Any]) -> list[Any]:
    """In place of an empty batch, on which many models fail. It gives the shapes of the outputs."""
    return [
        leaf.new_ones([extent or 1 for extent in leaf.shape]) if isinstance(leaf, Tensor) and not leaf.numel()
        else [""] if isinstance(leaf, list | tuple) and not leaf
        else leaf
        for leaf in leaves
    ]  # fmt: skip


def without_rows(rows: list[Tensor], sources: list[Any]) -> list[Tensor]:
    """The outputs for no example. backward() and an attack's autograd.grad must still find a way to `sources`."""
    zero = sum(0 * leaf.sum() for leaf in sources if isinstance(leaf, Tensor) and leaf.requires_grad)
    return [row.detach()[:0] + zero if row.is_floating_point() else row[:0] for row in rows]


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
