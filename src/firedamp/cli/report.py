"""`firedamp report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a capacity search.")]) -> None:
    """Judge a run again from its stored rows, rewrite its summary, and exit with the verdict.

    Example: firedamp report runs/nightly
    """
    from firedamp import api
    from firedamp.report import capacity, terminal

    result = api.rejudge(run)
    if isinstance(result, api.Capacity):
        capacity.show(result, run)
    else:
        terminal.show(result, run)
    raise typer.Exit(result.exit_status)
