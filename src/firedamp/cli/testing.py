"""Defines the commands that test a service: `check`, `plan`, `run`, `hunt`, `capacity`, `watch` and `locust`."""

import sys
from collections.abc import Callable
from typing import Any

import typer

from firedamp.cli.flags import flag, takes
from firedamp.report.terminal.console import console
from firedamp.spec.text import plain


@takes(
    without="scenario chaos requests duration concurrency rate prompt_tokens output_tokens trace speed corpus workers"
    " floor_from resume load_only",
    Arguments=[flag("TARGET", "A URL, a target file, lab or lab:DEFECT.", default="lab")],
    Parts=[
        flag("--only PARTS", "Run only these, such as edge-search,response-cache.", list[str]),
        flag("--skip PARTS", "Run all but these.", list[str]),
        flag("--keep-going", "Run the other parts after one has failed."),
        flag("--duration D", "Spend no more than this, on the most telling parts first."),
    ],
    Target=[flag("--replicas N", "How many prefill replicas there are, up to 1,000.", int, min=1, max=1000)],
    Safety=[flag("--into-edge", "Narrow the edge to 8 tokens. This can wedge a replica.")],
)
def check(**flags: Any) -> None:
    """Audit a deployment before launch: its real length limit, and every known way from one tenant to another.

    Example: firedamp check https://llm.example.com --api-key-env KEY --replicas 8
    """
    from firedamp import api

    run_and_show(api.check, flags)


@takes()
def plan(**flags: Any) -> None:
    """Show what a run would send and break. It asks the target about itself, and sends no prompt.

    Example: firedamp plan soak --target target.yaml --chaos game-day --seed 1
    """
    from firedamp import api
    from firedamp.report.terminal.progress import TerminalWatcher

    for line in api.plan(**flags, watcher=TerminalWatcher()):
        console().print(plain(line), soft_wrap=True)


@takes()
def run(**flags: Any) -> None:
    """Send marked traffic to a target, and judge every answer.

    Example: firedamp run soak --target http://localhost:8000 --api-key-env KEY_A --api-key-env KEY_B --duration 10m
    """
    from firedamp import api

    run_and_show(api.run, flags)


@takes(
    without="requests concurrency rate prompt_tokens output_tokens trace speed corpus load_only",
    Arguments=[flag("SCENARIO", "A scenario, for its tenants and models alone.")],
    Hunt=[
        flag("--duration D", "How long to go on.", show_default="30m"),
        flag(
            "--per-finding D",
            "The most time to shrink a finding, and after --duration for each earlier step.",
            show_default="5m",
        ),
        flag("--max-findings N", "End after so many findings."),
        flag("--chaos PLAN", "Let episodes have this plan's faults on nodes, and restart those that it may kill."),
    ],
)
def hunt(**flags: Any) -> None:
    """Search for races with short random episodes, and shrink each fault to a script.

    Example: firedamp hunt --target target.yaml --duration 30m
    """
    from firedamp import api

    run_and_show(api.hunt, flags)


@takes(
    without="requests speed resume",
    Search=[
        flag("--rate R", "The first rate.", show_default="the scenario's, or 2"),
        flag("--duration D", "How long each step is measured.", show_default="30s"),
        flag("--warm-up D", "Load before each measurement.", show_default="a quarter of --duration"),
        flag("--precision SHARE", "How narrow the interval gets.", show_default="5%"),
        flag("--max-rate R", "Never send more than this.", show_default="10000"),
        flag("--curve", "Sweep concurrency or sessions, and plot throughput against each user's speed."),
        flag(
            "--concurrency C",
            "With --curve or sessions, the first number of them.",
            show_default="1 for a curve; else the scenario's, or 4",
        ),
        flag("--max-concurrency C", "Never keep more than this.", show_default="10000"),
        flag("--max-steps N", "Never take more steps than this.", show_default="20"),
    ],
    Objectives=[
        flag("--first-token D", "The longest time to the first token."),
        flag("--first-answer D", "The longest time to the first token that is not reasoning."),
        flag("--between-tokens D", "The longest mean time between tokens."),
        flag("--longest-gap D", "The longest pause within an answer."),
        flag("--total D", "The longest time to the end of an answer."),
        flag("--met-by SHARE", "The share of useful answers that must meet each time.", show_default="95%"),
        flag("--useful-share SHARE", "The least share of useful answers."),
    ],
    Target=[
        flag("--gpus N", "How many GPUs the deployment has, if its file doesn't say."),
        flag("--gpu-price PRICE", "What one of them costs an hour."),
    ],
)
def capacity(**flags: Any) -> None:
    """Find the highest rate, or the most sessions, that a target sustains within its objectives.

    With no objective here or in the scenario, the first token is due in 2 s, plus 1 s for each 5,000 prompt tokens.

    Example: firedamp capacity --target target.yaml --first-token 1s --chaos prefill-down
    """
    from firedamp import api

    run_and_show(api.capacity, flags)


@takes(
    without="chaos requests concurrency trace speed corpus workers floor_from resume max_total_tokens load_only",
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
    from firedamp.report.terminal.result import show_watch

    with TerminalWatcher(plain_every_s=60) as watcher:
        watched = api.watch(**flags, watcher=watcher, confirm=_confirm)
    show_watch(watched.verdict, watched.reasons, watched.runs, watched.folder)
    raise typer.Exit(watched.exit_status)


@takes(
    without="duration concurrency rate trace speed resume",
    Locust=[
        flag("--headless", "Start at once, with no web page."),
        flag(
            "--users --concurrency -u N",
            "How many users, each with one request open.",
            show_default="the scenario's concurrency, or 4",
        ),
        flag("--spawn-rate -r R", "Users started a second.", show_default="all at once"),
        flag("--run-time --duration -t D", "Scale phases and faults to this, and then end."),
        flag("--web-host HOST", "Where the page is served. It has no login.", default="127.0.0.1"),
        flag("--web-port PORT", "The page's port; 0 picks a free one.", int, default=8089, min=0, max=65535),
    ],
)
def locust(**flags: Any) -> None:
    """Turn the load up and down from Locust, while every answer is judged and recorded as in any run.

    Ctrl-C ends a web session and gives its verdict.

    Example: firedamp locust soak --target target.yaml --chaos game-day --run-time 20m
    """
    from firedamp import api

    run_and_show(api.locust, flags)


def run_and_show(
    command: Callable[..., Any], flags: dict[str, Any], status: Callable[[Any], int] = lambda result: result.exit_status
) -> None:
    """Calls a command of the API with live progress, prints its result, and exits with its verdict."""
    from firedamp.report.terminal.progress import TerminalWatcher
    from firedamp.report.terminal.result import show

    with TerminalWatcher() as watcher:
        result, folder = command(**flags, watcher=watcher, confirm=_confirm)
    show(result, folder)
    raise typer.Exit(status(result))


def _confirm(lines: list[str]) -> bool:
    """Prints what a run would do, and asks for consent if there is a terminal to ask on."""
    for line in lines:
        typer.echo(plain(line), err=True)
    try:
        return sys.stdin.isatty() and typer.confirm("Go ahead?", err=True)
    except typer.Abort:
        return False
