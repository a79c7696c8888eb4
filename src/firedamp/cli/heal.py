"""`firedamp heal`."""

from typing import Annotated

import typer

from firedamp.cli.flags import Plugins
from firedamp.spec.text import plain


def heal(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run folder.", show_default="every unhealed run")
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Undo the faults that a run has left behind. It is safe to repeat, and exits 1 if an undo fails.

    Example: firedamp heal runs/game-day
    """
    from firedamp.chaos.healing import UnreadableRun, heal_runs
    from firedamp.record.store import locate
    from firedamp.spec.plugin_loader import load_plugins

    # A broken plug-in must not keep down the nodes that need none.
    load_plugins(plugins, warn=lambda why: typer.echo(plain(f"Warning: {why}"), err=True))
    steps = heal_runs(locate(run) if run else None)
    for step in steps:
        if isinstance(step, UnreadableRun):
            typer.echo(plain(f"NOT HEALED: {step.failure}"), err=True)
            continue
        outcome = f"STILL DOWN: {step.failure}" if step.failure else "undone"
        typer.echo(plain(f"{step.node}, after {step.fault}: {outcome}"), err=bool(step.failure))
    if not steps:
        typer.echo("Nothing is left to undo.")
    raise typer.Exit(int(any(step.failure for step in steps)))
