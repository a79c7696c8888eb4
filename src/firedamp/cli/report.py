"""Defines the `firedamp report` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from firedamp.cli.flags import Plugins

if TYPE_CHECKING:
    from firedamp.api import Capacity, Summary
    from firedamp.record.store import Location


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or a capacity search.")],
    with_answers: Annotated[
        bool, typer.Option("--with-answers", help="Show kept answers in report.html. They may hold customers' text.")
    ] = False,
    plugins: Plugins = None,
) -> None:
    """Judge a run again from its stored rows, rewrite its summary and reports, and exit with the verdict.

    Example: firedamp report runs/nightly
    """
    from firedamp import api
    from firedamp.record.store import locate

    folder = locate(run)
    result = api.rejudge(folder, with_answers=with_answers, plugins=plugins)
    show(result, folder)
    raise typer.Exit(result.exit_status)


def show(result: "Summary | Capacity", folder: "Location") -> None:
    from firedamp.record.capacity import Capacity
    from firedamp.report.terminal import capacity
    from firedamp.report.terminal import run as terminal

    if isinstance(result, Capacity):
        capacity.show(result, folder)
    else:
        terminal.show(result, folder)
