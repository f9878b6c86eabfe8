"""What the tracer has to know of torch's ops, by name. Whether an op keeps rows apart is never assumed."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor

from dpadv.loop_check.trees import results_in


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


METADATA = _names(
    """device dtype layout ndim dim ndimension requires_grad is_leaf grad_fn is_cuda is_cpu is_meta is_sparse is_nested
    is_mps is_quantized is_floating_point is_complex is_contiguous is_inference element_size get_device stride data_ptr
    untyped_storage storage_offset retains_grad _version _base __hash__ __bool__ __repr__ __format__
    _set_grad_enabled"""
)
MODEL, FUNCTION_OF_EACH = "model", "function_of_each"  # the names of ops that run on each example alone
SIZES = _names("shape size __len__ numel nelement")
READS = _names("item tolist numpy __array__ __float__ __int__ __index__ __complex__ __dlpack__")
CONVERSIONS = _names("to type type_as cpu cuda pin_memory float double half bfloat16")
SCALINGS = _names(
    "mul mul_ __mul__ __rmul__ __imul__ multiply div div_ divide true_divide __truediv__ __rtruediv__ __itruediv__"
)
ARITHMETIC = SCALINGS | _names(
    """add add_ __add__ __radd__ __iadd__ sub sub_ __sub__ rsub __rsub__ __isub__ __rdiv__ __idiv__
    pow __pow__ __rpow__ clamp clamp_ clip clamp_min clamp_max"""
)
EQUALITIES = _names("eq ne __eq__ __ne__")
INEQUALITIES = _names("lt le gt ge __lt__ __le__ __gt__ __ge__")
INDEXING = _names("__getitem__ __setitem__")
SLICING = _names("__getitem__ narrow split chunk tensor_split")
TAKE_POSITIONS = SLICING | INDEXING | INEQUALITIES
POSITIONAL = _names("arange linspace narrow split chunk tensor_split")
REORDERING = _names("nonzero argwhere masked_select sort argsort topk randperm")
RESHAPES = _names("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze")
SHAPED_BY_VALUES = _names("unique unique_consecutive one_hot bincount")
STEPS = _names("round sign floor ceil trunc")
NON_FINITE = re.compile("nan|isinf|isfinite")
OVERWRITES = _names("zero_ fill_ copy_ normal_ uniform_")
_WRITES = _names(
    """__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__
    __ixor__ __set__ register_hook retain_grad"""
)


def name_of(func: Any) -> str:
    """Reading a property, such as x.grad, is "grad", and setting it is "set_grad_"."""
    name = getattr(func, "__name__", "")
    if name == "__get__" or name == "__set__":
        field = getattr(func.__self__, "__name__", "")
        return field if name == "__get__" else f"set_{field}_"
    return name


def is_write(name: str) -> bool:
    return (name.endswith("_") and not name.endswith("__")) or name in _WRITES


def written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    in_place = is_write(name) or kwargs.get("inplace")
    target = next(iter((*args, *kwargs.values())), None) if in_place else kwargs.get("out")
    return [] if target is None else [each for each in results_in(target) if isinstance(each, Tensor)]


def only_measured(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of which the op takes only the shape, the dtype or the device."""
    if name.endswith("_like") or name == "new" or name.startswith("new_"):
        return args[:1]
    others = args[1:] if name == "to" or name.endswith("_as") else ()
    return tuple(other for other in others if other is not args[0])
