"""`firedamp check`."""

from typing import Annotated

import typer

from firedamp.cli import flags
from firedamp.cli.run import run_and_show


def check(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A URL, a target file, lab or lab:DEFECT.")] = "lab",
    model: flags.Model = None,
    api_key_env: flags.ApiKeyEnv = None,
    context_tokens: flags.ContextTokens = None,
    pool_tokens: flags.PoolTokens = None,
    replicas: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=1000, help="How many prefill replicas there are.", rich_help_panel="Target"
        ),
    ] = None,
    seed: flags.Seed = None,
    ray: flags.Ray = "local",
    sharing: flags.SharingScope = None,
    groups_by: flags.GroupsBy = None,
    deadline: flags.Deadline = None,
    useful_share: flags.UsefulShare = None,
    no_floor: flags.NoFloor = False,
    strict: flags.Strict = False,
    plugins: flags.Plugins = None,
    out: flags.Out = None,
    label: flags.Label = None,
    metrics: flags.MetricsAt = None,
    grafana: flags.Grafana = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    keep_answers: flags.Keep = None,
    into_edge: Annotated[
        bool,
        typer.Option(
            "--into-edge", help="Narrow the edge to 8 tokens. This can wedge a replica.", rich_help_panel="Safety"
        ),
    ] = False,
    live: flags.Live = False,
    yes: flags.Yes = False,
) -> None:
    """Audit a deployment before launch: find its real length limit, and see what it does on both sides of it.

    Example: firedamp check https://llm.example.com --api-key-env KEY --replicas 8
    """
    from firedamp import api

    run_and_show(api.check, context.params)
