"""Defines the `firedamp compare` command."""

from pathlib import Path
from typing import Annotated

import typer

from firedamp.cli.flags import Plugins


def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN RUN...", help="Run folders or capacity searches, the baseline first.")
    ],
    max_regression: Annotated[
        str | None,
        typer.Option(
            metavar="SHARE", help="Exit 1 if a run failed or is this much worse than the first; 3 if that is unclear."
        ),
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page, with curves.")] = None,
    plugins: Plugins = None,
) -> None:
    """Set runs side by side, with intervals. It sends nothing, and changes no folder.

    Example: firedamp compare runs/before runs/after --max-regression 10%
    """
    from firedamp import api
    from firedamp.report.terminal.comparison import show

    comparison = api.compare(*runs, max_regression=max_regression, html=html, plugins=plugins)
    show(comparison)
    raise typer.Exit(comparison.exit_status)
