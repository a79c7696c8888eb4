"""Defines the `firedamp grafana` command."""

import re
from typing import Annotated

import typer

from firedamp.cli.help import HelpCommand, HelpGroup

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
