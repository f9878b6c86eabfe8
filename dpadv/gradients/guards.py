"""What a model may not do while it sees private data, and the checks for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpadv.internals import is_batched, own_buffers, own_parameters, pytree, version


class PrivacyError(ValueError):
    """Going on would break the privacy guarantee, or give a wrong gradient."""


class SlowPathWarning(UserWarning):
    """The model runs one example at a time."""


def refuse_statistics(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse a call that mixes rows or stores them. torch.nn.functional hands these options over by keyword."""
    if func is F.batch_norm and kwargs.get("training"):
        raise PrivacyError(
            "BatchNorm is taking batch statistics, so each record would change the others' gradients. Replace it "
            "with GroupNorm (ModuleValidator.fix), or keep it in eval mode with public running statistics."
        )
    if func is F.instance_norm and kwargs.get("use_input_stats") and kwargs.get("running_mean") is not None:
        raise PrivacyError(
            "InstanceNorm is storing running statistics of the data, with no noise. Set track_running_stats=False."
        )
    if func in (F.embedding, F.embedding_bag) and kwargs.get("max_norm") is not None:
        raise PrivacyError("An embedding's max_norm rescales the rows that the data uses, with no noise. Drop it.")


def written_from_data(name: str) -> PrivacyError:
    return PrivacyError(
        f"The forward pass writes to {name!r}, which could store private data in the model with no noise. "
        "Compute it from public data beforehand, and leave it fixed while training."
    )


class Withheld:
    """Takes the place of one example's tensor that the forward pass left on a module, so that using it fails."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: Any) -> NoReturn:
        raise PrivacyError(
            f"The forward pass stored {self._name!r} on a module, but it runs for each example alone, so there is no "
            "value for the batch. Return it from forward() instead."
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls))._refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __getitem__ = __float__ = _refuse


@contextmanager
def no_stored_examples(model: nn.Module) -> Iterator[None]:
    """Refuse a buffer that a vmapped forward rebinds to a value from the data. vmap itself stops in-place writes."""
    layers = list(model.modules())
    before = [(held, dict(held)) for layer in layers if (held := own_buffers(layer))]
    stored = None
    try:
        yield
    finally:
        for attributes in map(vars, layers):
            for name, value in attributes.items():
                if type(value) is Tensor and is_batched(value):
                    attributes[name] = Withheld(name)
        for held, original in before:
            for name, buffer in held.items():
                if buffer is not None and is_batched(buffer):
                    held[name], stored = original.get(name), name
    if stored:
        raise written_from_data(stored)


class Snapshot:
    """A model's state, for undoing what a forward pass outside vmap leaves behind.

    Parameters that are not copied, the frozen ones among them, can be most of the memory: a write to one is only seen.
    """

    def __init__(self, model: nn.Module, copy_trainable: bool = True) -> None:
        def copied(tensor: Tensor) -> bool:
            return not isinstance(tensor, nn.Parameter) or (copy_trainable and tensor.requires_grad)

        self._attributes = [(layer, dict(vars(layer))) for layer in model.modules()]
        self._registries = [
            (held, dict(held)) for layer in model.modules() for held in (own_buffers(layer), own_parameters(layer))
        ]
        named = [item for _, held in (*self._attributes, *self._registries) for item in held.items()]
        self._tensors = [
            (name, value, version(value), value.detach().clone() if copied(value) else None)
            for name, value in named
            if isinstance(value, Tensor) and not is_batched(value) and not nn.parameter.is_lazy(value)
        ]

    def forget_attributes(self) -> None:
        """Drop what the last example left on the modules, so that the next cannot read it."""
        for layer, original in self._attributes:
            attributes = vars(layer)
            for name, value in attributes.items():
                if type(value) is not Tensor or value is original.get(name):
                    continue
                # Putting the old value back would silently drop a stored loss term. torch's hooks remake their weights.
                remade = not own_parameters(layer).keys().isdisjoint((f"{name}_orig", f"{name}_g"))
                if not remade and (is_batched(value) or value.grad_fn is not None):
                    original[name] = Withheld(name)
            attributes.clear()
            attributes.update(original)

    def require_unchanged(self) -> None:
        if changed := self.restore():
            raise written_from_data(changed)

    def restore(self) -> str | None:
        """Put everything back. Returns the name of a parameter, buffer or tensor that had changed."""
        self.forget_attributes()
        changed = None
        for held, original in self._registries:
            for name in [name for name, value in held.items() if value is not original.get(name)]:
                if not _same(held[name], original.get(name)):
                    changed = name
                held[name] = original.get(name)
        for name, tensor, count, copy in self._tensors:
            if copy is None:
                changed = name if version(tensor) != count else changed
            elif not _same(tensor, copy):
                tensor.data, changed = copy, name
        return changed


def _same(left: Tensor | None, right: Tensor | None) -> bool:
    if left is None or right is None or is_batched(left) or left.shape != right.shape:
        return False
    left, right = left.detach().to_dense(), right.to_dense()
    return torch.equal(left, right) or bool(((left == right) | (left.isnan() & right.isnan())).all())
