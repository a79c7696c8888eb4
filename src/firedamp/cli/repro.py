"""Defines the `firedamp repro` command."""

from pathlib import Path
from typing import Annotated

import typer

from firedamp.spec.text import plain


def repro(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")],
    request: Annotated[str, typer.Argument(metavar="REQUEST", help="A request with a finding, like r12.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write it.", show_default="RUN/repro-REQUEST.py")
    ] = None,
) -> None:
    """Write a script that reproduces a finding with Python alone. It holds no secret.

    Where the finding needed a fault or heavy load, print the command that repeats the run instead, and exit 3.

    Example: firedamp repro runs/nightly r12
    """
    from firedamp.record.store import locate, on_disk
    from firedamp.report.repro.writer import reproduce

    made = reproduce(locate(run), request, out and on_disk(out, "--out"))
    typer.echo(plain(made.advice), err=True)
    typer.echo(plain(made.result))
    raise typer.Exit(made.exit_status)
