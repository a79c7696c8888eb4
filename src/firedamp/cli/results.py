"""Defines the commands that read results: `report`, `compare`, `repro` and `grafana`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from firedamp.cli.flags import Plugins
from firedamp.cli.help import HelpCommand, HelpGroup
from firedamp.spec.text import plain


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
    from firedamp.report.terminal.result import show

    folder = locate(run)
    result = api.rejudge(folder, with_answers=with_answers, plugins=plugins)
    show(result, folder)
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
    plugins: Plugins = None,
) -> None:
    """Set runs side by side, with intervals. It sends nothing, and changes no folder.

    Example: firedamp compare runs/before runs/after --max-regression 10%
    """
    from firedamp import api
    from firedamp.report.terminal.comparison import show

    comparison = api.compare(*runs, max_regression=max_regression, html=html, plugins=plugins)
    show(comparison)
    raise typer.Exit(comparison.exit_status)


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
