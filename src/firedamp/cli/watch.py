"""`firedamp watch`."""

from typing import Annotated, Any

import typer

from firedamp.cli import flags
from firedamp.cli.run import confirm


def _watch(metavar: str, words: str, default: str) -> Any:
    return typer.Option(metavar=metavar, help=words, show_default=default, rich_help_panel="Watch")


def watch(
    context: typer.Context,
    scenario: flags.ScenarioName = None,
    tokens_per_hour: Annotated[
        str | None, _watch("N", "The most to spend in any hour.", "what the probe needs")
    ] = None,
    rotate: Annotated[str | None, _watch("D", "Calibrate again and begin a new run folder this often.", "1h")] = None,
    keep: Annotated[str | None, _watch("N", "Folders to keep, beside those with findings.", "48")] = None,
    long_every: Annotated[
        str | None, _watch("D", "Between long probes, if the target's file allows them.", "1h")
    ] = None,
    read_every: Annotated[str | None, _watch("D", "Between readings of pools, contexts and versions.", "30s")] = None,
    duration: Annotated[str | None, _watch("D", "Stop after this long.", "never")] = None,
    out: Annotated[str | None, _watch("DIR", "Where the run folders go.", "runs/watch")] = None,
    target: flags.TargetName = "lab",
    model: flags.Model = None,
    api_key_env: flags.ApiKeyEnv = None,
    context_tokens: flags.ContextTokens = None,
    pool_tokens: flags.PoolTokens = None,
    groups_by: flags.GroupsBy = None,
    rate: flags.Rate = None,
    prompt_tokens: flags.PromptTokens = None,
    output_tokens: flags.OutputTokens = None,
    seed: flags.Seed = None,
    sharing: flags.SharingScope = None,
    deadline: flags.Deadline = None,
    useful_share: flags.UsefulShare = None,
    no_floor: flags.NoFloor = False,
    strict: flags.Strict = False,
    plugins: flags.Plugins = None,
    label: flags.Label = None,
    metrics: flags.MetricsAt = None,
    grafana: flags.Grafana = None,
    keep_answers: flags.Keep = None,
    yes: flags.Yes = False,
    # Accepted, so that the flags of `run` carry over. A probe is always gentle, and runs in this process.
    live: Annotated[bool, typer.Option("--live", hidden=True)] = False,
    ray: Annotated[str, typer.Option(hidden=True)] = "off",
) -> None:
    """Probe a live service gently, for as long as it is left running, and serve metrics for alerts.

    Example: firedamp watch --target target.yaml --tokens-per-hour 3M --metrics 0.0.0.0:9464 --yes
    """
    from firedamp import api
    from firedamp.report.terminal.console import console
    from firedamp.report.terminal.progress import TerminalWatcher
    from firedamp.spec import text

    with TerminalWatcher(plain_every_s=60) as watcher:
        watched = api.watch(**context.params, watcher=watcher, confirm=confirm)
    runs = ", ".join(f"{count:,} {verdict}" for verdict, count in watched.runs.items()) or "none"
    console().print(text.plain(f"{watched.verdict.upper()}  Runs: {runs}. Data: {watched.folder}"), soft_wrap=True)
    for reason in watched.reasons:
        console().print(text.plain(reason), soft_wrap=True)
    raise typer.Exit(watched.exit_status)
