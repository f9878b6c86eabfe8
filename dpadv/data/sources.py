"""From a name or a path to the loader that reads it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpadv.data.splits import Data

NAMED_SETS = ("digits", "mnist", "fashion-mnist", "cifar10")


class BuiltIn(str):
    """The name of a built-in set, which no folder of the same name can stand in for."""


def locate(source: str | Path) -> str | Path:
    """The name of a built-in set, or the absolute path of a file or folder. Decodes nothing.

    A folder of images in the working directory comes before the built-in set of its name, which
    `builtin:NAME` always means.

    >>> locate("builtin:digits")
    'digits'
    """
    name = source.removeprefix("builtin:") if isinstance(source, str) else ""
    if name in NAMED_SETS and (isinstance(source, BuiltIn) or name != source or not _is_own_data(Path(name))):
        return BuiltIn(name)
    path = Path(source).expanduser()
    if source == "" or not path.exists():
        raise ValueError(
            f"unknown data {str(source)!r}: give one of {', '.join(NAMED_SETS)}, "
            "or the path of an .npz file or an image folder"
        )
    return path.resolve()


def load_data(source: str | Path, *, image_size: int | None = None, pixel_max: float | None = None) -> Data:
    """Load a named set, an `.npz` file or an image folder, and check every record in it.

    Args:
        source: a name or a path, as `locate` takes it.
        image_size: the height and width that a folder's images are resized to.
        pixel_max: the value of white, such as 4095, if the type and the test images do not show it.

    No training record changes the classes, the shape or how another record is read. Anything broken or
    ambiguous, and a test set that holds training records, raises a ValueError that names the file and the cause.

    >>> load_data("digits").shape
    (1, 8, 8)
    """
    found = locate(source)
    if isinstance(found, Path) and found.is_dir():
        from dpadv.data.folders import load_folder

        data = load_folder(found, image_size, pixel_max)
    elif image_size is not None:
        raise ValueError(f"an image size applies to image folders only, and {source} is not one: leave it out")
    elif isinstance(found, Path):
        from dpadv.data.npz import load_npz

        data = load_npz(found, pixel_max=pixel_max)
    elif pixel_max is not None:
        raise ValueError(f"pixel_max applies to your own data only, and {source} is built in: leave it out")
    else:
        from dpadv.data.named import load_named

        data = load_named(found)
    return replace(data, source=str(found), image_size=image_size, pixel_max=pixel_max and float(pixel_max))


def _is_own_data(path: Path) -> bool:
    if not path.is_dir():
        return path.is_symlink() and not path.exists()  # a dangling link was meant too, and is then reported
    from dpadv.data.layout import holds_pictures

    return holds_pictures(path)
