"""Recipes, the trainer and the run folder.

Names load on first use, so that the command line can refuse a bad recipe before it imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpadv.training.files import folder_lock as folder_lock
    from dpadv.training.files import write_atomically as write_atomically
    from dpadv.training.files import write_json as write_json
    from dpadv.training.recipe import STRATEGIES as STRATEGIES
    from dpadv.training.recipe import Recipe as Recipe
    from dpadv.training.runs import Run as Run
    from dpadv.training.runs import load_model as load_model
    from dpadv.training.runs import open_run as open_run
    from dpadv.training.trainer import Trainer as Trainer

_HOMES = {
    **dict.fromkeys(["folder_lock", "write_atomically", "write_json"], "files"),
    **dict.fromkeys(["STRATEGIES", "Recipe"], "recipe"),
    **dict.fromkeys(["Run", "load_model", "open_run"], "runs"),
    "Trainer": "trainer",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
