"""Finding and reading recipe TOML: the shipped files, and users' own."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from dpadv.data import NAMED_SETS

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


def read_recipe(source: str | Path, data: object) -> tuple[str, dict[str, Any]]:
    """What to call the recipe in messages, and its table. A bare word is a shipped recipe, anything else a path."""
    path = Path(source).expanduser()
    if isinstance(source, str) and source == path.stem:
        return f"recipe {source!r}", tomllib.loads(shipped_recipe(source, data))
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


def merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`settings` with `changes` laid over them, table by table."""
    result = dict(settings)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(settings.get(key), dict)
        result[key] = {**settings[key], **value} if both_tables else value
    return result
