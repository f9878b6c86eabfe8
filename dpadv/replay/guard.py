"""A snapshot of the Python state that a recording depends on, which is quick to compare with the present."""

from __future__ import annotations

import array
import enum
import gc
import inspect
import itertools
import logging
import operator
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpadv.internals import GLOBAL_GENERATORS, count_gradient_hooks

_UNCHANGING = (str, bytes, int, float, complex, type(None), np.generic, enum.Enum, CodeType, logging.Logger)
_BUFFERS = (np.ndarray, bytearray, array.array)
# These keep their state where it cannot be compared.
_OPAQUE = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator, torch.ScriptModule)
# Packages whose objects grow without changing any result: with each kernel compiled, and each `isinstance` asked.
_CACHES = ("triton", "_abc")
_MAX_OBJECTS, _MAX_BUFFER_BYTES = 200_000, 2**20
_SEPARATOR = (object(),)  # between containers, so that an item that moves from one to the next is noticed


class Guard:
    """Watches everything that can be reached from the roots, and the globals that executed code has named.

    Containers and attributes are compared by identity. A tensor is compared by where and how it lies in memory, not
    by its values, which a replay reads afresh.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.obstacle: str | None = None  # something that was reached and cannot be watched
        self._seen: dict[int, object] = {id(generator): generator for generator in GLOBAL_GENERATORS}
        self._containers: list[object] = []
        self._contents: list[object] = []
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[object] = []
        self._modules: list[ModuleType] = []
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, object]] = {}
        self._readings: list[tuple[Callable[[Any], object], object, object]] = []
        self._tensors: list[Tensor] = []
        self._placements: list[object] = []
        self._watch(roots)

    def watch_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Watch each global that `code` names, and each attribute of a Python module that it may mean."""
        imported = [sys.modules[name] for name in code.co_names if sys.modules.get(name)]
        pending, visited = [namespace, *map(vars, (*self._modules, *imported))], set()
        while pending:
            if id(space := pending.pop()) in visited:
                continue
            visited.add(id(space))
            for name in space.keys() & code.co_names:
                if isinstance(value := space[name], ModuleType):
                    pending.append(vars(value))
                else:
                    self._watch([value])
                self._globals.setdefault((id(space), name), (space, name, value))

    def seal(self) -> None:
        """Note where the tensors lie. It comes last, because code is met inside vmap, where they cannot be asked."""
        self._placements = list(map(_placement, self._tensors))

    def holds(self) -> bool:
        contents = gc.get_referents(*self._containers)
        return (
            len(contents) == len(self._contents)
            and all(map(operator.is_, contents, self._contents))
            and list(itertools.chain.from_iterable(self._dicts)) == self._keys
            and all(space.get(name) is value for space, name, value in self._globals.values())
            and all(read(value) == reading for read, value, reading in self._readings)
            and list(map(_placement, self._tensors)) == self._placements
        )

    def _watch(self, roots: Iterable[object]) -> None:
        pending = list(roots)
        while pending and not self.obstacle:
            value = pending.pop()
            if id(value) not in self._seen and not isinstance(value, _UNCHANGING):
                self._seen[id(value)] = value
                pending += self._note(value)
            if len(self._seen) > _MAX_OBJECTS:
                self.obstacle = f"it refers to more than {_MAX_OBJECTS:,} Python objects"

    def _note(self, value: Any) -> Iterable[object]:
        """Remember one object's state, and return the objects that it refers to."""
        if isinstance(value, ModuleType):
            self._modules.append(value)
            return ()
        if isinstance(value, Tensor):
            self._tensors.append(value)
            return [vars(value)]
        if isinstance(value, FunctionType):  # its globals count only once it runs
            return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        if _package(value if isinstance(value, type) else type(value)) in _CACHES:
            return ()
        if isinstance(value, type):
            return self._note_class(value)
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, _BUFFERS) and np.asarray(value).nbytes <= _MAX_BUFFER_BYTES:
            self._readings.append((bytes, value, bytes(value)))
            return ()
        if inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
            self._readings.append((inspect.getgeneratorstate, value, inspect.GEN_CREATED))  # as decorators hold them
            return ()
        if isinstance(value, (*_OPAQUE, *_BUFFERS)):
            self.obstacle = f"it uses a {type(value).__name__}, whose changes cannot be watched"
            return ()
        if type(value) is dict and value:
            self._dicts.append(value)
            self._keys += value
        getattr(value, "__dict__", None)  # Python makes it on first use, which would look like a change
        return self._note_contents(value)

    def _note_class(self, cls: type) -> Iterable[object]:
        if _package(cls) in sys.stdlib_module_names:
            return ()
        (attributes,) = gc.get_referents(vars(cls))  # the dict behind the read-only view
        contents = self._note_contents(attributes)
        return [*cls.__bases__, *(() if _package(cls) == "torch" else contents)]

    def _note_contents(self, container: object) -> list[object]:
        contents = gc.get_referents(container)
        self._containers += container, _SEPARATOR
        self._contents += *contents, *_SEPARATOR
        return contents


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _placement(tensor: Tensor) -> object:
    memory = (tensor.data_ptr(), tensor.stride()) if tensor.layout == torch.strided else None
    return memory, tensor.shape, tensor.dtype, tensor.requires_grad, count_gradient_hooks(tensor)
