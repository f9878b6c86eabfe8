"""`dpadv audit`."""

import os
import sys
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from dpadv.audit.options import DEFAULT_OPTIONS, AuditOptions

References = Annotated[int, Option(help="Reference models to train for LiRA and RMIA; an even number.")]
InputCanaries = Annotated[int, Option(help="Random patterns for one more training run; 0 for no such run.")]
GradientCanaries = Annotated[int, Option(help="Canaries for the clipping and noise of a private run.")]
AutoAttackImages = Annotated[int, Option(help="Test images for AutoAttack.")]
Restarts = Annotated[int, Option(help="PGD restarts.")]
Records = Annotated[int, Option(help="The most training records, and the most test records, to attack.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.  [default: cuda if there is one]")]


def audit(
    directory: Annotated[Path, Argument(metavar="DIR", help="A folder that `dpadv train` wrote.")],
    references: References = DEFAULT_OPTIONS.references,
    input_canaries: InputCanaries = DEFAULT_OPTIONS.input_canaries,
    gradient_canaries: GradientCanaries = DEFAULT_OPTIONS.gradient_canaries,
    autoattack: AutoAttackImages = DEFAULT_OPTIONS.autoattack,
    restarts: Restarts = DEFAULT_OPTIONS.restarts,
    records: Records = DEFAULT_OPTIONS.records,
    paper_protocol: Annotated[
        bool, Option("--paper-protocol", help="Also choose the threshold on the scored data, as the paper does.")
    ] = False,
    data: Annotated[str | None, Option(help="Where the training data is now, if it has moved.")] = None,
    trust_code: Annotated[bool, Option("--trust-code", help="Import the model factory that the run names.")] = False,
    resume: Annotated[bool, Option("--resume", help="Not needed: an audit always reuses finished work.")] = False,
    device: Device = None,
) -> None:
    """Measure what a run's model leaks and how robust it is, and write a report."""
    options = AuditOptions(references, input_canaries, gradient_canaries, autoattack, restarts, records, paper_protocol)

    from dpadv.audit.run import audit_run

    if trust_code:
        sys.path.append(os.getcwd())  # As `dpadv train` does, to find the factory.
    figures = audit_run(directory, options, data=data, trust_code=trust_code, device=device, say=say)
    conclude(figures["verdict"]["findings"], directory)


def say(message: str) -> None:
    echo(textwrap.fill(message, 100, break_on_hyphens=False), err=True)


def conclude(findings: Iterable[Mapping[str, str]], directory: Path) -> None:
    for finding in findings:
        echo("\n" + textwrap.fill(f"{finding['headline']} {finding['detail']}", 100, break_on_hyphens=False))
    echo(f"\nThe report is {str(directory / 'confidential' / 'report.html')!r}.")
    echo("It and these figures are computed from private data, and ε does not cover them.")
