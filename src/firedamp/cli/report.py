"""`firedamp report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]) -> None:
    """Judge a run again from its stored rows, rewrite its summary, and exit with the verdict.

    Example: firedamp report runs/nightly
    """
    from firedamp import api
    from firedamp.report import terminal

    summary = api.rejudge(run)
    terminal.show(summary, run)
    raise typer.Exit(summary.exit_status)
