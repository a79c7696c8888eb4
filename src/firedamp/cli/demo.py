"""`firedamp demo`."""

from pathlib import Path
from typing import Annotated

import typer

from firedamp.cli import flags


def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where its two run folders go.")] = None,
    ray: flags.Ray = "local",
) -> None:
    """Catch a cross-tenant leak on a simulated engine, then pass the fixed one. Needs no GPU.

    Example: firedamp demo
    """
    from firedamp.conduct.demo import run_demo

    raise typer.Exit(run_demo(out, ray))
