"""Finding and reading recipes: the shipped TOML files, users' own, and those that runs were made with."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from dpadv.data import NAMED_SETS
from dpadv.training.files import RunFolder

_OWN_DATA = "own"


def shipped_recipe(name: str, data: object) -> str:
    """The text of a shipped recipe for a named set or, for anything else, for users' own data."""
    prefix = data if data in NAMED_SETS else _OWN_DATA
    shipped = {
        file.name.removeprefix(f"{prefix}.").removesuffix(".toml"): file
        for file in (files(__package__) / "recipes").iterdir()
        if file.name.startswith(f"{prefix}.")
    }
    if name not in shipped:
        raise ValueError(
            f"no recipe {name!r} is shipped for {'your own data' if prefix == _OWN_DATA else prefix}: "
            f"use {', '.join(sorted(shipped))} or the path of a .toml file"
        )
    return shipped[name].read_text(encoding="utf-8")


def shipped_tables(data: object = None) -> list[dict[str, Any]]:
    """Every shipped recipe or, given `data`, those for it."""
    prefix = "" if data is None else f"{data if data in NAMED_SETS else _OWN_DATA}."
    shipped = sorted((files(__package__) / "recipes").iterdir(), key=lambda file: file.name)
    return [tomllib.loads(file.read_text(encoding="utf-8")) for file in shipped if file.name.startswith(prefix)]


def run_folder_at(source: str | Path, strategy: str) -> RunFolder | None:
    """The run that `source` names, if it names one. `strategy` picks the run in a study's folder."""
    path = Path(source).expanduser()
    if _is_shipped_name(source) or not path.is_dir():
        return None
    return RunFolder(path / strategy if (path / strategy).is_dir() else path)


def read_table(source: str | Path, data: object) -> tuple[str, dict[str, Any]]:
    """What to call the recipe in messages, and its table."""
    if _is_shipped_name(source):
        return f"recipe {source!r}", tomllib.loads(shipped_recipe(str(source), data))
    path = Path(source).expanduser()
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"{path}: cannot read the recipe ({error.strerror}): check the path") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 text, which TOML requires: save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: not valid TOML: {error}") from error
    if not table:
        raise ValueError(f"{path}: holds no settings, as a failed save leaves it: start from `dpadv recipe`")
    return str(path), table


def _is_shipped_name(source: str | Path) -> bool:
    """A bare word, unless no recipe has that name and a file or folder does."""
    shipped = {file.name.split(".")[-2] for file in (files(__package__) / "recipes").iterdir()}
    return source == Path(source).stem and (source in shipped or not Path(source).exists())
