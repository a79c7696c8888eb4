"""`firedamp locust`."""

from typing import Annotated, Any

import typer

from firedamp.cli import flags
from firedamp.cli.run import run_and_show


def _locust(*names: str, **keywords: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Locust", **keywords)


Headless = Annotated[bool, _locust("--headless", help="Start at once, with no web page.")]
Users = Annotated[
    str | None,
    _locust(
        *("--users", "--concurrency", "-u"),
        metavar="N",
        help="Each has one request open.",
        show_default="the scenario's concurrency, or 4",
    ),
]
SpawnRate = Annotated[
    str | None, _locust("--spawn-rate", "-r", metavar="R", help="Users started a second.", show_default="all at once")
]
RunTime = Annotated[
    str | None,
    _locust("--run-time", "--duration", "-t", metavar="D", help="Scale phases and faults to this, and then end."),
]
WebHost = Annotated[str, _locust(metavar="HOST", help="Where the page is served. It has no login.")]
WebPort = Annotated[int, _locust(metavar="PORT", min=0, max=65535, help="0 picks a free one.")]


def locust(
    context: typer.Context,
    scenario: flags.ScenarioName = None,
    headless: Headless = False,
    users: Users = None,
    spawn_rate: SpawnRate = None,
    run_time: RunTime = None,
    web_host: WebHost = "127.0.0.1",
    web_port: WebPort = 8089,
    target: flags.TargetName = "lab",
    model: flags.Model = None,
    api_key_env: flags.ApiKeyEnv = None,
    context_tokens: flags.ContextTokens = None,
    pool_tokens: flags.PoolTokens = None,
    groups_by: flags.GroupsBy = None,
    chaos: flags.Chaos = None,
    requests: flags.Requests = None,
    prompt_tokens: flags.PromptTokens = None,
    output_tokens: flags.OutputTokens = None,
    seed: flags.Seed = None,
    ray: flags.Ray = "local",
    workers: flags.Workers = None,
    sharing: flags.SharingScope = None,
    deadline: flags.Deadline = None,
    useful_share: flags.UsefulShare = None,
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
    """Turn the load up and down from Locust, while every answer is judged and recorded as in any run.

    Ctrl-C ends a web session and gives its verdict.

    Example: firedamp locust soak --target target.yaml --chaos game-day --run-time 20m
    """
    from firedamp import api

    run_and_show(api.locust, context.params)
