"""A step as the flat list of ATen ops that it comes down to, below vmap, autograd and autocast."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from dpadv.internals import DispatchMode, pytree, written_arguments
from dpadv.replay.errors import Unrecordable

aten: Any = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_)
_DEPENDS_ON_VALUES = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_Geometry = tuple[torch.Size, tuple[int, ...], int | torch.SymInt]


class OpList(DispatchMode):
    """Notes the ops that run under it, and raises `Unrecordable` before one that a replay could get wrong.

    Tensors are followed by their memory, so any chain of views becomes one `as_strided`, and a view of a tensor from
    outside, such as a weight, costs nothing. Of those from outside, only `writable` may be written to.
    """

    def __init__(self, device: torch.device, writable: Iterable[Tensor]) -> None:
        super().__init__()
        self.outside: list[Tensor] = []  # the replay's arguments
        self._device, self._graph = device, fx.Graph()
        self._writable = {tensor.untyped_storage() for tensor in writable}
        self._made: weakref.WeakKeyDictionary[Any, tuple[torch.dtype, dict[_Geometry, fx.Node]]]
        self._made = weakref.WeakKeyDictionary()  # by storage: the tensor that an op gave, and then its views
        self._arguments = self._graph.placeholder("outside")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            # The result of `torch.tensor(...)`. Each replay of the list needs a copy of it that it may write to.
            op, given = aten.clone.default if self._device.type == "cpu" else op, set()
        else:
            self._refuse_unsafe(op, args, kwargs)
            given = {tensor.untyped_storage() for tensor in _tensors((args, kwargs))}
        result = op(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            return result
        results = list(enumerate(result)) if isinstance(result, tuple | list) else [(None, result)]
        tensors = [(place, tensor) for place, tensor in results if isinstance(tensor, Tensor)]
        fresh = [(place, tensor) for place, tensor in tensors if _storage(tensor) not in given]
        if fresh or not tensors or written_arguments(op, args, kwargs):  # anything else only makes views
            node = self._graph.call_function(op, *pytree.tree_map_only(Tensor, self._node, (args, kwargs)))
            for place, tensor in fresh:
                own = node if place is None else self._graph.call_function(operator.getitem, (node, place))
                self._made[tensor.untyped_storage()] = tensor.dtype, {_geometry(tensor): own}
        return result

    def record(self, work: Callable[[], Any]) -> Callable[[], Any]:
        """Do the work, and return a function that runs its ops again on whatever its tensors then hold."""
        with self:
            leaves, structure = pytree.tree_flatten(work())
        self._graph.output(pytree.tree_map_only(Tensor, self._node, leaves))
        run, outside = fx.GraphModule({}, self._graph).forward, self.outside

        def replay() -> Any:
            # No tensor requires grad, but oneDNN's RNNs keep what their backward needs only in grad mode.
            with torch.enable_grad(), torch.autocast("cpu", enabled=False):
                return pytree.tree_unflatten(run(outside), structure)

        return replay

    def _node(self, tensor: Tensor) -> fx.Node:
        if tensor.untyped_storage() not in self._made:
            self.outside.append(tensor.detach())
            return self._graph.call_function(operator.getitem, (self._arguments, len(self.outside) - 1))
        (dtype, views), geometry = self._made[tensor.untyped_storage()], _geometry(tensor)
        if tensor.dtype.itemsize != dtype.itemsize:
            raise Unrecordable("it views a tensor as a dtype of another size")
        if geometry not in views:
            shape, strides, offset = geometry
            arguments = next(iter(views.values())), tuple(shape), strides, offset
            views[geometry] = self._graph.call_function(torch.as_strided, arguments)
        if tensor.dtype != dtype:
            return self._graph.call_function(aten.view.dtype, (views[geometry], tensor.dtype))
        return views[geometry]

    def _refuse_unsafe(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        on_gpu, kind = self._device.type != "cpu", op.overloadpacket
        if op.namespace == "dpadv" and on_gpu:
            raise Unrecordable("without the Triton kernels, its secret random numbers are made on the host")
        if op.namespace not in ("aten", "dpadv", "prim") or kind in (aten.resize_, aten.set_):
            raise Unrecordable(f"it calls {op}")
        if kind in _INDEXING:
            masks = any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
            depends_on_values = masks and (on_gpu or kind is aten.index)
        else:
            depends_on_values = not _DEPENDS_ON_VALUES.isdisjoint(op.tags) and kwargs.get("output_size") is None
        if depends_on_values:
            raise Unrecordable(f"a branch or a shape depends on a tensor's values ({op})")
        storages = [_storage(tensor) for tensor in _tensors((args, kwargs))]
        for tensor in _tensors(written_arguments(op, args, kwargs)):
            kept = tensor.untyped_storage() not in self._made and torch.Tag.inplace_view not in op.tags
            if kept and tensor.untyped_storage() not in self._writable:
                raise Unrecordable(f"it writes to a tensor that outlives the step ({op})")
        if on_gpu:
            devices = {storage.device.type for storage in storages}
            target = args[0].device if kind is aten.copy_ else kwargs.get("device")
            on_host = target.type == "cpu" if target else devices <= {"cpu"}
            if on_host and (devices - {"cpu"} or torch.Tag.nondeterministic_seeded in op.tags):
                raise Unrecordable(f"it brings values to the CPU, or draws them there ({op})")
            if any(each.device.type == "cpu" and each not in self._made for each in storages):
                raise Unrecordable(f"it reads a tensor that is kept on the CPU ({op}): register that as a buffer")


def _tensors(values: Any) -> Iterator[Tensor]:
    return (leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        raise Unrecordable("it uses a sparse, nested or conjugate tensor")
    return tensor.untyped_storage()


def _geometry(tensor: Tensor) -> _Geometry:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
