"""Defines the `firedamp capacity` command."""

from typing import Any

from firedamp.cli.flags import flag, takes
from firedamp.cli.run import run_and_show


@takes(
    without="requests concurrency speed resume",
    Search=[
        flag("--rate R", "The first rate.", show_default="the scenario's, or 2"),
        flag("--duration D", "How long each step is measured.", show_default="30s"),
        flag("--warm-up D", "Load before each measurement.", show_default="a quarter of --duration"),
        flag("--precision SHARE", "How narrow the interval gets.", show_default="5%"),
        flag("--max-rate R", "Never send more than this.", show_default="10000"),
        flag("--max-steps N", "Never take more steps than this.", show_default="20"),
    ],
    Objectives=[
        flag("--first-token D", "The longest time to the first token."),
        flag("--between-tokens D", "The longest mean time between tokens."),
        flag("--total D", "The longest time to the end of an answer."),
        flag("--met-by SHARE", "The share of useful answers that must meet each time.", show_default="95%"),
        flag("--useful-share SHARE", "The least share of useful answers."),
    ],
)
def capacity(**flags: Any) -> None:
    """Find the highest rate that a target sustains within its objectives, with nothing forbidden.

    With no objective here or in the scenario, the first token is due in 2 s, plus 1 s for each 5,000 prompt tokens.

    Example: firedamp capacity --target target.yaml --first-token 1s --chaos prefill-down
    """
    from firedamp import api

    run_and_show(api.capacity, flags)
