"""From a name or a path to the loader that reads it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpadv.data.splits import Data

NAMED_SETS = ("digits", "mnist", "fashion-mnist", "cifar10")


def locate(source: str | Path) -> str | Path:
    """The name of a built-in set, or the absolute path of a file or folder. Reads nothing."""
    if isinstance(source, str) and source in NAMED_SETS:
        return source
    path = Path(source).expanduser()
    if source == "" or not path.exists():
        raise ValueError(
            f"unknown data {str(source)!r}: give one of {', '.join(NAMED_SETS)}, "
            "or the path of an .npz file or an image folder"
        )
    return path.resolve()


def load_data(source: str | Path, *, image_size: int | None = None) -> Data:
    """Load a named set, an `.npz` file or an image folder, and check every record in it.

    `image_size` resizes a folder's images to that height and width. Anything broken or ambiguous
    raises a ValueError that names the file and the cause.
    """
    found = locate(source)
    if isinstance(found, Path) and found.is_dir():
        from dpadv.data.folders import load_folder

        data = load_folder(found, image_size)
    elif image_size is not None:
        raise ValueError(f"an image size applies to image folders only, and {source} is not one: leave it out")
    elif isinstance(found, Path):
        from dpadv.data.npz import load_npz

        data = load_npz(found)
    else:
        from dpadv.data.named import load_named

        data = load_named(found)
    return replace(data, source=str(found), image_size=image_size)
