"""Defines the `firedamp run` command."""

import sys
from collections.abc import Callable
from typing import Any

import typer

from firedamp.cli.flags import takes
from firedamp.cli.report import show
from firedamp.spec.text import plain


@takes()
def run(**flags: Any) -> None:
    """Send marked traffic to a target, and judge every answer.

    Example: firedamp run soak --target http://localhost:8000 --api-key-env KEY_A --api-key-env KEY_B --duration 10m
    """
    from firedamp import api

    run_and_show(api.run, flags)


def run_and_show(command: Callable[..., Any], flags: dict[str, Any]) -> None:
    """Calls a command of the API with live progress, prints its result, and exits with its verdict."""
    from firedamp.report.terminal.progress import TerminalWatcher

    with TerminalWatcher() as watcher:
        result, folder = command(**flags, watcher=watcher, confirm=confirm)
    show(result, folder)
    raise typer.Exit(result.exit_status)


def confirm(lines: list[str]) -> bool:
    """Prints what a run would do, and asks for consent if there is a terminal to ask on."""
    for line in lines:
        typer.echo(plain(line), err=True)
    try:
        return sys.stdin.isatty() and typer.confirm("Go ahead?", err=True)
    except typer.Abort:
        return False
