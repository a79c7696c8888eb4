"""`firedamp run`."""

import sys
from typing import Annotated

import typer

from firedamp.cli import flags
from firedamp.record.manifest import KeepAnswers
from firedamp.report.text import plain
from firedamp.spec.scenario import Sharing


def run(
    scenario: flags.ScenarioName = None,
    target: flags.TargetName = "lab",
    model: flags.Model = None,
    api_key_env: flags.ApiKeyEnv = None,
    context_tokens: flags.ContextTokens = None,
    pool_tokens: flags.PoolTokens = None,
    chaos: flags.Chaos = None,
    requests: flags.Requests = None,
    duration: flags.Duration = None,
    concurrency: flags.Concurrency = None,
    rate: flags.Rate = None,
    prompt_tokens: flags.PromptTokens = None,
    output_tokens: flags.OutputTokens = None,
    seed: flags.Seed = None,
    ray: flags.Ray = "local",
    workers: flags.Workers = None,
    sharing: Annotated[
        Sharing | None, typer.Option(help="Who may share cached state.", rich_help_panel="Judgement")
    ] = None,
    deadline: flags.Deadline = None,
    no_floor: flags.NoFloor = False,
    floor_from: flags.FloorFrom = None,
    strict: flags.Strict = False,
    out: flags.Out = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    keep_answers: Annotated[
        KeepAnswers | None, typer.Option(help="Whose text is stored.", show_default="flagged", rich_help_panel="Safety")
    ] = None,
    live: flags.Live = False,
    yes: flags.Yes = False,
) -> None:
    """Send marked traffic to a target, and judge every answer.

    Example: firedamp run soak --target http://localhost:8000 --api-key-env KEY_A --api-key-env KEY_B --duration 10m
    """
    arguments = dict(locals())
    from firedamp import api
    from firedamp.report import terminal
    from firedamp.report.progress import TerminalWatcher

    with TerminalWatcher() as watcher:
        summary, folder = api.run(**arguments, watcher=watcher, confirm=_confirm)
    terminal.show(summary, folder)
    raise typer.Exit(summary.exit_status)


def _confirm(lines: list[str]) -> bool:
    for line in lines:
        typer.echo(plain(line), err=True)
    try:
        return sys.stdin.isatty() and typer.confirm("Go ahead?", err=True)
    except typer.Abort:
        return False
