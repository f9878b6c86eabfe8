"""Marks the stretches in which dpadv itself is running a model, as torch.no_grad marks those without gradients."""

from __future__ import annotations

import threading

from torch.overrides import TorchFunctionMode

from dpadv.internals import function_modes, set_function_modes


class _Scope(threading.local):
    def __init__(self) -> None:  # not class attributes, which torch.compile would take for constants
        self.plain = False
        self.sealed = False


scope = _Scope()


class LoopMode(TorchFunctionMode):
    """A function mode that is for the user's own ops, and would only slow dpadv's down."""

    active = False


class without_loop_modes:
    def __enter__(self) -> None:
        self._modes = function_modes()
        if self._modes:
            set_function_modes([mode for mode in self._modes if not isinstance(mode, LoopMode)])

    def __exit__(self, *exception: object) -> None:
        if self._modes:
            set_function_modes([mode for mode in self._modes if not isinstance(mode, LoopMode) or mode.active])


class plain_calls(without_loop_modes):
    """Within this block a private model acts as the plain one, because the caller keeps its rows apart.

    With `sealed`, the block has been handed all that it may know of a private batch, and is refused any more.
    """

    def __init__(self, sealed: bool = False) -> None:
        self._sealed = sealed

    def __enter__(self) -> None:
        super().__enter__()
        self._before = scope.plain, scope.sealed
        scope.plain, scope.sealed = True, scope.sealed or self._sealed

    def __exit__(self, *exception: object) -> None:
        scope.plain, scope.sealed = self._before
        super().__exit__()
