"""Image classification data: the named sets, `.npz` files, image folders, tensors and Datasets.

Names load on first use, so that the command line can refuse a bad `--data` before it imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dpadv.data.sources import NAMED_SETS, load_data, locate

if TYPE_CHECKING:
    from dpadv.data.splits import Data
    from dpadv.data.store import Split

__all__ = ["NAMED_SETS", "Data", "Split", "load_data", "locate"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("dpadv.data.splits"), name)
