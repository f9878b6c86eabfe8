"""The `dpadv` command. Each subcommand imports the heavy libraries only once its arguments have passed."""

import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from dpadv.cli.audit import audit
from dpadv.cli.budget import budget
from dpadv.cli.recipe import recipe
from dpadv.cli.study import study
from dpadv.cli.train import train

app = typer.Typer(
    help="Differentially private, adversarially robust training, with a leakage auditor.",
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, and keys are among them
    rich_markup_mode=None,
)
for command in (train, audit, study, budget, recipe):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command. What the user can put right ends it with one line and a non-zero status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = app(list(arguments) or ["--help"], prog_name="dpadv", standalone_mode=False)
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except (ValueError, MemoryError) as error:
        _fail(str(error) or "out of memory", 1)
    finally:
        signal.signal(signal.SIGTERM, usual)
    if status == 130:
        _fail("interrupted: add --resume to the same command to go on", status)
    sys.exit(status or 0)


def _fail(message: str, status: int) -> NoReturn:
    # File and class names are the user's text: none may break the line or steer the terminal.
    line = " ".join(part.strip() for part in message.splitlines())
    print("error:", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), file=sys.stderr)
    sys.exit(status)
