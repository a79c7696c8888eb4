"""`firedamp demo`."""

from typing import Annotated

import typer

from firedamp.cli import flags


def demo(
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Where its two run folders go.")] = None,
    ray: flags.Ray = "local",
) -> None:
    """Catch a cross-tenant leak on a simulated engine, then pass the fixed one. Needs no GPU.

    Example: firedamp demo
    """
    from firedamp.commands.demo import run_demo
    from firedamp.record.store import locate

    raise typer.Exit(run_demo(locate(out) if out else None, ray))
