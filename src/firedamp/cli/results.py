"""Defines the commands that read results: `report`, `compare`, `repro` and `grafana`."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from firedamp.cli.flags import Plugins, flag, takes
from firedamp.cli.help import HelpCommand, HelpGroup
from firedamp.cli.testing import run_and_show
from firedamp.record.latency import Breakdown
from firedamp.spec.errors import InputError
from firedamp.spec.text import plain


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or a capacity search.")],
    with_answers: Annotated[
        bool, typer.Option("--with-answers", help="Show kept answers in report.html. They may hold customers' text.")
    ] = False,
    by: Annotated[
        Breakdown | None,
        typer.Option(metavar="GROUP", help="Also print latency by length, tenant, phase, replica or cache."),
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Judge a run again from its stored rows, rewrite its summary and reports, and exit with the verdict.

    Example: firedamp report runs/nightly
    """
    from firedamp import api
    from firedamp.record.store import locate
    from firedamp.report.terminal.result import show

    folder = locate(run)
    result = api.rejudge(folder, with_answers=with_answers, plugins=plugins)
    show(result, folder, by)
    raise typer.Exit(result.exit_status)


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
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the steps of searches.")] = None,
    plugins: Plugins = None,
) -> None:
    """Set runs side by side, with intervals. It sends nothing, and changes no folder.

    Example: firedamp compare runs/before runs/after --max-regression 10%
    """
    from firedamp import api
    from firedamp.report.terminal.comparison import show

    comparison = api.compare(*runs, max_regression=max_regression, html=html, csv=csv, plugins=plugins)
    show(comparison)
    raise typer.Exit(comparison.exit_status)


@takes(
    only="api_key_env ray max_total_tokens yes plugins",
    Arguments=[
        flag("RUN", "A run folder.", default=...),
        flag("REQUEST", "A request with a finding, like r12.", default=...),
    ],
    Outputs=[
        flag(
            "--out PATH",
            "Where to write the script, or with --shrink the folder of the replays.",
            show_default="RUN/repro-REQUEST.py, or under runs/",
        )
    ],
    Shrinking=[
        flag("--shrink", "Play the traffic around it again, and cut that down to a script for the race."),
        flag("--per-finding D", "The most time for each step: to vary, confirm and shrink it.", show_default="5m"),
        flag("--target TARGET", "Where to play it.", show_default="the run's"),
    ],
)
def repro(run: str, request: str, shrink: bool, **flags: Any) -> None:
    """Write a script that reproduces a finding with Python alone. It holds no secret.

    Where the finding needed a fault or other traffic, print the command that repeats the run instead, and exit 3.
    --shrink sends that traffic again; it exits 0 with a script or an episode, and 3 if the finding did not come back.

    Example: firedamp repro runs/nightly r12
    """
    from firedamp import api
    from firedamp.record.store import locate, on_disk
    from firedamp.report.repro.writer import reproduce
    from firedamp.spec.plugin_loader import load_plugins

    given = {name: value for name, value in flags.items() if value}
    if shrink:
        run_and_show(partial(api.shrink, run, request), given, _shrunk_or_not)
    if stray := [name for name in given.keys() - {"out", "plugins"} if (name, given[name]) != ("ray", "local")]:
        raise InputError(f"--{min(stray).replace('_', '-')} goes with --shrink")
    load_plugins(flags["plugins"])
    made = reproduce(locate(run), request, flags["out"] and on_disk(flags["out"], "--out"))
    typer.echo(plain(made.advice), err=True)
    typer.echo(plain(made.result))
    raise typer.Exit(made.exit_status)


def _shrunk_or_not(summary: Any) -> int:
    if summary.hunt and any(found.rates.played.hits for found in summary.hunt.findings):
        return 0
    if summary.complete:
        typer.echo("The finding was not confirmed when the traffic around it was played again.", err=True)
    return 3


grafana = typer.Typer(cls=HelpGroup, no_args_is_help=True, help="Install Firedamp's dashboards in Grafana.")


def _uid(text: str) -> str:
    if not re.fullmatch(r"[\w-]{1,40}", text, re.ASCII):
        raise typer.BadParameter("a folder's uid is up to 40 letters, digits, - and _")
    return text


@grafana.command(cls=HelpCommand)
def push(
    url: Annotated[
        str,
        typer.Option(
            "--url", "--grafana", metavar="URL", envvar="GRAFANA_URL", help="Grafana's URL, with its sub-path if any."
        ),
    ],
    folder: Annotated[
        str, typer.Option(metavar="UID", callback=_uid, help="The folder for them, made if it is missing.")
    ] = "firedamp",
    docs_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Where your copy of docs/ is served, for a link to the runbook.")
    ] = None,
) -> None:
    """Install the on-call, soak and game day dashboards, with the token in $GRAFANA_TOKEN. It is safe to repeat.

    Example: firedamp grafana push --url https://grafana.example.com
    """
    from firedamp.report.monitoring import dashboards
    from firedamp.report.monitoring.grafana import Grafana

    for title, address in dashboards.push(Grafana(url), folder, docs_url):
        typer.echo(f"{title}: {address}")
    typer.echo(f"The alert rules are Prometheus's to load. Add to its rule_files: {dashboards.ALERT_RULES}")
