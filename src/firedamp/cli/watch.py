"""Defines the `firedamp watch` command."""

from typing import Any

import typer

from firedamp.cli.flags import flag, takes
from firedamp.cli.run import confirm


@takes(
    without="chaos requests concurrency trace speed workers floor_from resume max_total_tokens",
    Watch=[
        flag("--tokens-per-hour N", "The most to spend in any hour.", show_default="what the probe needs"),
        flag("--rotate D", "Calibrate again and begin a new run folder this often.", show_default="1h"),
        flag("--keep N", "Folders to keep, beside those with findings.", show_default="48"),
        flag("--long-every D", "Between long probes, if the target's file allows them.", show_default="1h"),
        flag("--read-every D", "Between readings of pools, contexts and versions.", show_default="30s"),
        flag("--duration D", "Stop after this long.", show_default="never"),
        flag("--out DIR", "Where the run folders go.", show_default="runs/watch"),
        # Accepted, so that the flags of `run` carry over.
        flag("--live", "Ignored: a probe is always gentle.", hidden=True),
        flag("--ray WHERE", "Ignored: a probe runs in this process.", default="off", hidden=True),
    ],
)
def watch(**flags: Any) -> None:
    """Probe a live service gently, for as long as it is left running, and serve metrics for alerts.

    Example: firedamp watch --target target.yaml --tokens-per-hour 3M --metrics 0.0.0.0:9464 --yes
    """
    from firedamp import api
    from firedamp.report.terminal.progress import TerminalWatcher
    from firedamp.report.terminal.watch import show

    with TerminalWatcher(plain_every_s=60) as watcher:
        watched = api.watch(**flags, watcher=watcher, confirm=confirm)
    show(watched.verdict, watched.reasons, watched.runs, watched.folder)
    raise typer.Exit(watched.exit_status)
