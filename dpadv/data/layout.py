"""Which files an image folder holds: `train/<class>/...` with `test/` or `val/` beside it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dpadv.data.labels import class_name, in_order
from dpadv.data.limits import check_class_count

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_CLUTTER = re.compile(
    r"\..*|(eh)?thumbs\.db|desktop\.ini|__macosx|icon\r|@eadir|__pycache__|\$recycle\.bin|system volume information"
    r"|lost\+found"
    # NTFS streams, which turn into files when copied to Linux. The colon may be swapped for another character.
    r"|.*zone\.identifier(.\$data)?|.*[:\uf03a](com\.(dropbox|apple)\.[^/]*|encryptable|mshield|sec\.endpointdlp)",
    re.IGNORECASE | re.DOTALL,
)
_SIDE_FILES = re.compile(
    r".*\.(txt|md|csv|tsv|json|xml|ya?ml|xmp|aae|pdf|html|ini|log|url|docx|xlsx|py|ipynb)|readme|licen[cs]e",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Listing:
    """A split's files and the class of each, in an order that does not depend on the file system."""

    folder: str
    classes: tuple[str, ...]  # empty class folders too
    files: dict[str, str]


def list_splits(root: Path) -> tuple[Listing, Listing]:
    """The training and the test files."""
    folders = [entry for entry in _entries(str(root)) if entry.name.lower() in TRAIN_NAMES + TEST_NAMES]
    train = _list(_only([entry for entry in folders if entry.name.lower() in TRAIN_NAMES], root, "train"))
    choices = [found for name in TEST_NAMES if (found := [e for e in folders if e.name.lower() == name])]
    # Competitions ship a test/ without labels, loose or in one folder of no class, and a val/ with them.
    labelled = (found for found in choices if len(found) > 1 or _is_labelled(found[0], train.classes))
    return train, _list(_only(next(labelled, choices[0] if choices else []), root, "test"))


def holds_pictures(folder: Path) -> bool:
    """Whether a folder looks like someone's own images, rather than a run's output or a download."""
    from PIL import Image

    def search(folder: str, depth: int) -> bool:
        entries = _entries(folder)
        if any(entry.name in ("run.json", "confidential") for entry in entries):
            return False
        return any(
            (entry.name.lower() in TRAIN_NAMES or (depth > 0 and search(entry.path, depth - 1)))
            if entry.is_dir()
            else depth < 2 and _is_picture(entry.name, Image.registered_extensions())
            for entry in entries
        )

    return search(str(folder), 2)


def _only(found: list[os.DirEntry[str]], root: Path, name: str) -> str:
    found = [entry for entry in found if _is_folder(entry)]
    if not found:
        raise ValueError(
            f"{root} has no {name}/ folder: lay the images out as train/<class>/... and test/<class>/... (or val/)"
        )
    if len(found) > 1:
        raise ValueError(
            f"{root} has both {found[0].name}/ and {found[1].name}/, and one may be a copy or the rest of the other: "
            "merge them, or move one away"
        )
    return found[0].path


def _is_labelled(split: os.DirEntry[str], classes: tuple[str, ...]) -> bool:
    known = {name.casefold() for name in classes}
    inside = _entries(split.path) if _is_folder(split) else []
    named = (entry for entry in inside if class_name(entry.name).casefold() in known and _is_folder(entry))
    return any(next(_files_under(entry.path, {}), None) for entry in named)


def _list(split: str) -> Listing:
    from PIL import Image

    entries = _entries(split)
    folders = [entry for entry in entries if _is_folder(entry)]
    check_class_count(len(folders), split)
    for entry in entries:
        if entry.is_dir():
            continue
        if entry.name.lower().endswith(".lnk"):
            raise ValueError(f"{entry.path} is a Windows shortcut, which cannot be followed: put the folder there")
        if _is_picture(entry.name, Image.registered_extensions()):
            raise ValueError(f"{entry.path} is outside every class folder, so it has no label: move it into one")
    seen: dict[tuple[int, int], str] = {}
    files = {file: class_name(folder.name) for folder in folders for file in _files_under(folder.path, seen)}
    if not files:
        raise ValueError(f"{split} holds no images: it needs <class>/<image> files")
    return Listing(split, in_order(class_name(folder.name) for folder in folders), files)


def _files_under(folder: str, seen: dict[tuple[int, int], str]) -> Iterator[str]:
    """All but notes and metadata, so that a picture in a format Pillow lacks is reported, not dropped."""
    status = os.stat(folder)
    if status.st_ino and (first := seen.setdefault((status.st_dev, status.st_ino), folder)) != folder:
        raise ValueError(f"{folder} and {first} are one folder, so its images would count twice: remove the link")
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from _files_under(entry.path, seen)
        elif not _SIDE_FILES.fullmatch(entry.name):
            if not entry.is_file():
                raise ValueError(f"{entry.path} is not an ordinary file: remove it")
            yield entry.path


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that leads nowhere is refused, since it may have been a class."""
    if entry.is_symlink() and not os.path.exists(entry.path):
        if _SIDE_FILES.fullmatch(entry.name):
            return False
        raise ValueError(
            f"{entry.path} is a dangling link to {os.readlink(entry.path)}: restore what it points to, or remove it"
        )
    return entry.is_dir()


def _is_picture(name: str, extensions: dict[str, str]) -> bool:
    return not _SIDE_FILES.fullmatch(name) and os.path.splitext(name)[1].lower() in extensions


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not _CLUTTER.fullmatch(entry.name)]
    except OSError as error:
        raise ValueError(f"{folder} cannot be listed ({error.strerror}): check its permissions") from error
    return sorted(kept, key=lambda entry: (class_name(entry.name), entry.name))
