"""Defines the `firedamp locust` command."""

from typing import Any

from firedamp.cli.flags import flag, takes
from firedamp.cli.run import run_and_show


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
