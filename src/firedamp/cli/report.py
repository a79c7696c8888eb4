"""`firedamp report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a capacity search.")],
    with_answers: Annotated[
        bool, typer.Option("--with-answers", help="Show kept answers in report.html. They may hold customers' text.")
    ] = False,
) -> None:
    """Judge a run again from its stored rows, rewrite its summary and reports, and exit with the verdict.

    Example: firedamp report runs/nightly
    """
    from firedamp import api
    from firedamp.report import capacity, terminal

    result = api.rejudge(run, with_answers=with_answers)
    if isinstance(result, api.Capacity):
        capacity.show(result, run)
    else:
        terminal.show(result, run)
    raise typer.Exit(result.exit_status)
