"""Defines the `firedamp check` command."""

from typing import Any

from firedamp.cli.flags import flag, takes
from firedamp.cli.run import run_and_show


@takes(
    without="scenario chaos requests duration concurrency rate prompt_tokens output_tokens trace speed workers"
    " floor_from resume",
    Arguments=[flag("TARGET", "A URL, a target file, lab or lab:DEFECT.", default="lab")],
    Target=[flag("--replicas N", "How many prefill replicas there are, up to 1,000.", int, min=1, max=1000)],
    Safety=[flag("--into-edge", "Narrow the edge to 8 tokens. This can wedge a replica.")],
)
def check(**flags: Any) -> None:
    """Audit a deployment before launch: find its real length limit, and see what it does on both sides of it.

    Example: firedamp check https://llm.example.com --api-key-env KEY --replicas 8
    """
    from firedamp import api

    run_and_show(api.check, flags)
