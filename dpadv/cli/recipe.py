"""`dpadv recipe`."""

from typing import Annotated

from typer import Argument, Option, echo

from dpadv.data import locate
from dpadv.training.recipe_files import shipped_recipe


def recipe(
    name: Annotated[str, Argument(help="fast, best, paper or large-batch.")] = "fast",
    data: Annotated[str | None, Option(help="A named set. Without it, the recipe for your own data.")] = None,
) -> None:
    """Print a shipped recipe as TOML, to save, edit and pass to --recipe."""
    echo(shipped_recipe(name, data and locate(data)), nl=False)
