"""The record of what a loop has computed from its batch.

Like autograd's graph it is held only by the tensors, so it goes when they do. It holds no batch and no activation.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpadv.loop_check.collation import Records
from dpadv.loop_check.sites import Site

_ALIASES = "_dpadv_aliases"
_MANY_VIEWS = 10_000  # from which those that are gone are dropped
EARLIER_BATCH = (
    "uses a tensor that another private batch went into, as a running statistic, a memory bank, or weights that a "
    "second optimizer trains. Those records would count again, with no noise. Compute it from public data, or make "
    "the weights part of the private model"
)


class Fault(NamedTuple):
    """Why a value must not reach the gradient."""

    site: Site | None
    reason: str

    def __str__(self) -> str:
        return (
            f"This line {self.reason}.\n  {self.site or 'in the collate function'}\n"
            "If the loop is sound and cannot be checked, pass check_loop=False to make_private."
        )


class Batch:
    """One physical batch, open from when it is handed out until it has been stepped on.

    `size` is None for a loop with no private loader, whose batch is whatever the model is given.
    """

    def __init__(self, watcher: Any, size: int | None, checked: bool = True) -> None:
        self.watcher, self.size, self.open = watcher, size, True
        self.checked = checked  # if not, ops are only noted so that a criterion can tell whose rows it has
        self.ops: weakref.WeakSet[Op] = weakref.WeakSet()
        self.records: Records | None = None
        self.padded = False  # whether its shapes depend on which records it has
        self.anchors: set[int] = set()  # the ids of the leaves that stand for a private model's parameters
        self.rows_used: set[int] = set()  # by the steps so far, if the loop cuts the batch by hand
        self.was_read = False  # whether any of its values have reached Python
        self.columns: dict[int, tuple[Any, Value]] = {}  # by id: the parts that are lists, arrays or numbers
        self.lent: list[tuple[Any, Any, Value, Site]] = []  # arrays and lists given to the loop, with copies

    def close(self) -> None:
        """From now on its tensors are only known to be private, so one that is kept for logging holds nothing."""
        for op in self.ops:
            op.func, op.args, op.kwargs, op.operands, op.pinned = None, (), {}, [], {}
        self.open, self.records, self.columns, self.lent = False, None, {}, []


class Taint(NamedTuple):
    """What has gone into a value."""

    batch: Batch
    private: bool = False  # the records, and not only their number
    modelled: bool = False  # a private model's output
    fault: Fault | None = None


def joined(taints: Iterable[Taint], site: Site | None) -> Taint:
    first, *rest = taints
    batch, private, modelled, fault = first
    for other in rest:
        if other.batch is not batch:
            if (private and (other.private or not batch.open)) or (other.private and not other.batch.open):
                fault = fault or other.fault or Fault(site, EARLIER_BATCH)
            if other.batch.open and (not batch.open or not private):
                batch = other.batch
        private, modelled, fault = private or other.private, modelled or other.modelled, fault or other.fault
    return Taint(batch, private, modelled, fault)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Op:
    """A call, with a `Value` in place of each tensor in its arguments."""

    func: Any
    name: str
    args: Any
    kwargs: dict[str, Any]
    operands: list[Value]
    site: Site | None
    grad_enabled: bool = False
    in_custom_function: bool = False  # in the forward of a torch.autograd.Function
    autocast: tuple[str, torch.dtype] | None = None
    pinned: dict[Value, int] = field(default_factory=dict)  # operands that it used as lengths, and their values
    results: list[tuple[torch.Size, torch.dtype]] = field(default_factory=list)
    order: int = field(default_factory=time.perf_counter_ns)


@dataclass(eq=False, slots=True)
class Memory:
    """What has been written in place to a storage. Every view of it is affected."""

    writers: list[Op] = field(default_factory=list)
    taint: Taint | None = None
    grad_taint: Taint | None = None  # of the backward passes that have reached it


@dataclass(eq=False, slots=True)
class Value:
    """Result `index` of `op`: a tensor, or a size."""

    op: Op | None  # None if it can never be replayed
    index: int
    own_taint: Taint | None  # None for a tensor that has nothing to do with any batch
    memory: Memory = field(default_factory=Memory)
    shape: torch.Size = field(default_factory=torch.Size)
    stride: tuple[int, ...] = ()
    requires_grad: bool = False
    keeps_grad: bool = False  # backward() fills its .grad
    offset: int = 0  # in its storage

    @property
    def taints(self) -> list[Taint]:
        """Those that still matter: what is left of a closed batch that held no records is public."""
        both = self.own_taint, self.memory.taint
        return [taint for taint in both if taint and (taint.private or taint.batch.open)]


class Number(NamedTuple):
    """A Python number that may have been computed from a size: `factor` times it, or over it.

    len() always gives a plain int, so this can only be guessed. A None among `readings` is "just a constant".
    """

    value: int | float
    readings: tuple[tuple[Value, float, bool] | None, ...]  # (size, factor, whether divided by it), likeliest first


@dataclass(eq=False, slots=True)
class Rows:
    """The `func` of an op that stands for a part of the batch, with a few of its values to make records up from."""

    sample: Any  # a flat tensor, or the Python column
    shape: tuple[int, ...]
    dim: int | None  # that holds the records
    size: int
    place: int | None = None  # among the batch's parts


@dataclass(eq=False, slots=True)
class Outside:
    """The `func` of an op that stands for a tensor from elsewhere: a constant, or rows of random draws or labels."""

    tensor: Tensor
    key: int
    sized: bool  # it was made from the batch's size, as random draws are


@dataclass(eq=False, slots=True)
class _Aliases:
    """The values of the tensors that share a storage. It is kept on the storage, which outlives Python's wrappers."""

    memory: Memory = field(default_factory=Memory)
    by_id: dict[int, tuple[Callable[[], Tensor | None], Value]] = field(default_factory=dict)
    by_place: dict[tuple[Any, ...], Value] = field(default_factory=dict)


def _aliases_of(tensor: Tensor) -> _Aliases | None:
    return vars(tensor.untyped_storage()).get(_ALIASES) if tensor.layout is torch.strided else None


def value_of(tensor: Tensor) -> Value | None:
    """The value of this very tensor, if it has been tracked."""
    found = (aliases := _aliases_of(tensor)) and aliases.by_id.get(id(tensor))
    return found[1] if found and found[0]() is tensor else None


def alias_of(tensor: Tensor) -> Value | None:
    """For a tensor that was made unseen, as by Variable(x): the tracked one in the same place of the same storage.

    Failing that, a value that cannot be replayed, and has only the taint of the storage.
    """
    if not (aliases := _aliases_of(tensor)):
        return None
    if same := aliases.by_place.get((tensor.shape, tensor.stride(), tensor.storage_offset())):
        return same
    taints = (taint for value in aliases.by_place.values() for taint in value.taints if taint.private)
    return Value(None, 0, next(taints, None), aliases.memory)


def is_private(tensor: Tensor) -> bool:
    aliases = _aliases_of(tensor)
    return bool(aliases and any(taint.private for value in aliases.by_place.values() for taint in value.taints))


def forget(tensor: Tensor) -> None:
    """What the tensor's storage held is gone."""
    vars(tensor.untyped_storage()).pop(_ALIASES, None)


def track(tensor: Tensor, op: Op | None, index: int, taint: Taint) -> Value:
    """Make `tensor` result `index` of `op`."""
    aliases = _aliases_of(tensor)
    if not aliases or not any(value.taints for value in aliases.by_place.values()):
        aliases = vars(tensor.untyped_storage())[_ALIASES] = _Aliases()
    elif len(aliases.by_id) > _MANY_VIEWS:
        aliases.by_id = {key: found for key, found in aliases.by_id.items() if found[0]() is not None}
    shape, stride, requires_grad = tensor.shape, tensor.stride(), tensor.requires_grad
    keeps_grad = requires_grad and (tensor.is_leaf or tensor.retains_grad)
    value = Value(
        op, index, taint, aliases.memory, shape, stride, requires_grad, keeps_grad, int(tensor.storage_offset())
    )
    aliases.by_id[id(tensor)] = weakref.ref(tensor), value
    aliases.by_place[shape, stride, value.offset] = value
    return value


def behind(values: Iterable[Value], follow: Callable[[Value], bool]) -> list[Value]:
    """These values and those that they were computed from, as far as `follow` allows."""
    pending, found = list(values), {}
    while pending:
        if id(value := pending.pop()) not in found and follow(value):
            found[id(value)] = value
            for op in (value.op, *value.memory.writers):
                pending += op.operands if op else ()
    return list(found.values())
