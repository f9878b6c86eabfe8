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


def read_recipe(source: str | Path, data: object, strategy: str) -> tuple[str, dict[str, Any]]:
    """What to call the recipe in messages, and its table. `strategy` picks the run in a study's folder."""
    if source == Path(source).stem:  # a bare word is a shipped recipe, and anything else a path
        return f"recipe {source!r}", tomllib.loads(shipped_recipe(str(source), data))
    path = Path(source).expanduser()
    if path.is_dir():
        run = path / strategy if (path / strategy).is_dir() else path
        return str(run), _recipe_of(RunFolder(run))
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


def _recipe_of(folder: RunFolder) -> dict[str, Any]:
    from dpadv.training.checkpoint import load_checkpoint
    from dpadv.training.runs import open_run

    if folder.checkpoint.exists():
        return load_checkpoint(folder.checkpoint).identity.recipe
    return open_run(folder.root).recipe.model_dump()


def merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`settings` with `changes` laid over them, table by table."""
    result = dict(settings)
    if changes.get("model") not in (None, settings.get("model")):
        result.pop("pixel_threshold", None)  # it is the first layer of the model that is being replaced
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(settings.get(key), dict)
        result[key] = {**settings[key], **value} if both_tables else value
    return result
