"""Defines the `firedamp demo` command."""

import typer

from firedamp.cli.flags import flag, takes


@takes(only="ray", Outputs=[flag("--out DIR", "Where its two run folders go.")])
def demo(out: str | None, ray: str) -> None:
    """Catch a cross-tenant leak on a simulated engine, then pass the fixed one. Needs no GPU.

    Example: firedamp demo
    """
    from firedamp.commands.demo import run_demo
    from firedamp.record.store import locate

    raise typer.Exit(run_demo(locate(out) if out else None, ray))
