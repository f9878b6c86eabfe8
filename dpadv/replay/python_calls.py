"""Follows the Python of one ordinary step, which a replay will skip, for anything that could differ next time."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor

from dpadv.replay.guard import Guard

# Packages whose Python does the same at every step. The second list holds their parts that make up models.
_MACHINERY = frozenset({"torch", "triton", "numpy", "cryptography", "dpadv", "dpadv_kernels"})
_MODEL_PARTS = ("torch.nn.modules", "torch.nn.utils", "dpadv.models")
# Homes of compiled functions whose results follow from their arguments, which leaves out clocks, files and entropy.
_PURE = frozenset(
    """builtins math cmath torch numpy operator functools itertools collections contextvars abc weakref re typing
    warnings thread sys""".split()  # noqa: SIM905
)
_GO_BETWEENS = sys.stdlib_module_names | {""}
_READS = frozenset({"tolist", "numpy", "__dlpack__"})  # of a tensor's values, unseen by torch's dispatcher


@contextmanager
def following(guard: Guard) -> Iterator[None]:
    """Give `guard` the globals that the block's model code reads, or an obstacle if that code cannot be replayed."""
    seen: set[CodeType] = set()

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and frame.f_code not in seen:
            seen.add(frame.f_code)
            if _is_model_code(_module_of(frame)):
                guard.watch_code(frame.f_code, frame.f_globals)
        elif event == "c_call" and not guard.obstacle:
            guard.obstacle = _obstacle(frame, function)

    numpy_state, profiler = pickle.dumps(np.random.get_state()), sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        # cProfile registers an object that cannot be called, and has to switch itself on again.
        getattr(profiler, "enable", functools.partial(sys.setprofile, profiler))()
    if pickle.dumps(np.random.get_state()) != numpy_state:
        guard.obstacle = "it draws random numbers in NumPy"


def _obstacle(frame: FrameType, function: Any) -> str | None:
    owner, name = function.__self__, function.__name__
    if isinstance(owner, Tensor):
        reads = name in _READS and not _module_of(frame).startswith("dpadv_kernels")
        return f"it reads a tensor's values in Python, with {name}()" if reads else None
    if isinstance(owner, dict | list | tuple | set | str):  # their subclasses live anywhere
        return None
    home = function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
    if home.partition(".")[0].lstrip("_") in _PURE and function not in (print, input):
        return None
    # The standard library, and generated code with no module, act for whoever called them.
    while frame.f_back and _module_of(frame).partition(".")[0] in _GO_BETWEENS:
        frame = frame.f_back
    if _is_model_code(_module_of(frame)):
        return f"it calls {home.lstrip('_')}.{name}, at {frame.f_code.co_filename}:{frame.f_lineno}"
    return None


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


@functools.cache
def _is_model_code(module: str) -> bool:
    package = module.partition(".")[0]
    return module.startswith(_MODEL_PARTS) or not (package in _MACHINERY or package in sys.stdlib_module_names)
