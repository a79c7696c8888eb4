"""`firedamp capacity`."""

from typing import Annotated, Any

import typer

from firedamp.cli import flags
from firedamp.cli.run import run_and_show


def _search(metavar: str, words: str, default: str) -> Any:
    return typer.Option(metavar=metavar, help=words, show_default=default, rich_help_panel="Search")


def _objective(metavar: str, words: str) -> Any:
    return typer.Option(metavar=metavar, help=words, rich_help_panel="Objectives")


def capacity(
    context: typer.Context,
    scenario: flags.ScenarioName = None,
    rate: Annotated[str | None, _search("R", "The first rate.", "the scenario's, or 2")] = None,
    duration: Annotated[str | None, _search("D", "How long each step is measured.", "30s")] = None,
    warm_up: Annotated[str | None, _search("D", "Load before each measurement.", "a quarter of that")] = None,
    precision: Annotated[str | None, _search("SHARE", "How narrow the interval gets.", "5%")] = None,
    max_rate: Annotated[str | None, _search("R", "Never send more than this.", "10000")] = None,
    max_steps: Annotated[str | None, _search("N", "Never take more steps than this.", "20")] = None,
    first_token: Annotated[str | None, _objective("D", "The longest time to the first token.")] = None,
    between_tokens: Annotated[str | None, _objective("D", "The longest mean time between tokens.")] = None,
    total: Annotated[str | None, _objective("D", "The longest time to the end of an answer.")] = None,
    met_by: Annotated[str | None, _objective("SHARE", "Of useful answers, for each time; 95% if not given.")] = None,
    useful_share: Annotated[str | None, _objective("SHARE", "The least share of useful answers.")] = None,
    target: flags.TargetName = "lab",
    model: flags.Model = None,
    api_key_env: flags.ApiKeyEnv = None,
    context_tokens: flags.ContextTokens = None,
    pool_tokens: flags.PoolTokens = None,
    groups_by: flags.GroupsBy = None,
    chaos: flags.Chaos = None,
    prompt_tokens: flags.PromptTokens = None,
    output_tokens: flags.OutputTokens = None,
    trace: flags.TraceFile = None,
    seed: flags.Seed = None,
    ray: flags.Ray = "local",
    workers: flags.Workers = None,
    sharing: flags.SharingScope = None,
    deadline: flags.Deadline = None,
    no_floor: flags.NoFloor = False,
    floor_from: flags.FloorFrom = None,
    strict: flags.Strict = False,
    plugins: flags.Plugins = None,
    out: flags.Out = None,
    label: flags.Label = None,
    metrics: flags.MetricsAt = None,
    grafana: flags.Grafana = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    keep_answers: flags.Keep = None,
    live: flags.Live = False,
    yes: flags.Yes = False,
) -> None:
    """Find the highest rate that a target sustains within its objectives, with nothing forbidden.

    With no objective here or in the scenario, the first token is due in 2 s, plus 1 s for each 5,000 prompt tokens.

    Example: firedamp capacity --target target.yaml --first-token 1s --chaos prefill-down
    """
    from firedamp import api

    run_and_show(api.capacity, context.params)
