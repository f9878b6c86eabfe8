"""Changes a module in place, because a script or a framework goes on calling its own object."""

from __future__ import annotations

from typing import Any

from torch import nn


class Patch:
    """Stands in for a module's forward. A copy or a pickle of the module is the plain module again."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.original = module, module.forward
        self._was_own = "forward" in vars(module)
        self.__wrapped__ = self.original  # Lightning and Hugging Face read the signature
        module.forward = self  # type: ignore[assignment]

    def undo(self) -> None:
        if self._was_own:
            self.module.forward = self.original  # type: ignore[method-assign]
        else:
            del self.module.forward

    def __reduce__(self) -> tuple[Any, ...]:
        return (_itself, (self.original,)) if self._was_own else (getattr, (self.module, "forward"))


def _itself(value: Any) -> Any:
    return value
