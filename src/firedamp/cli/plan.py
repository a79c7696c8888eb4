"""Defines the `firedamp plan` command."""

from typing import Any

from firedamp.cli.flags import takes
from firedamp.report.terminal.console import console
from firedamp.spec import text


@takes()
def plan(**flags: Any) -> None:
    """Show what a run would send and break. It asks the target about itself, and sends no prompt.

    Example: firedamp plan soak --target target.yaml --chaos game-day --seed 1
    """
    from firedamp import api
    from firedamp.report.terminal.progress import TerminalWatcher

    for line in api.plan(**flags, watcher=TerminalWatcher()):
        console().print(text.plain(line), soft_wrap=True)
