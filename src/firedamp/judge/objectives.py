"""Which requests an objective is about, and the words for it."""

import math

from firedamp.judge.columns import Columns, Mask
from firedamp.judge.stats.buckets import band_name
from firedamp.record.summary import ObjectiveResult
from firedamp.spec.objectives import Objective

WORDS = {
    "first_token": "first token",
    "between_tokens": "time between tokens",
    "total": "total time",
    "useful_share": "useful share",
    "leak_rate": "leak rate",
}


def _in_scope(rows: Columns, objective: Objective) -> Mask:
    tokens = rows["prompt_tokens"]
    in_scope: Mask = (tokens > (objective.prompts_over or 0)) & (tokens <= (objective.prompts_up_to or math.inf))
    in_scope &= rows.among("tenant", *objective.tenants) if objective.tenants else True
    return in_scope & rows.calm if objective.calm_only else in_scope


def covered_by(rows: Columns, objective: Objective) -> Mask:
    return rows.measured & _in_scope(rows, objective)


def has_stated_share(rows: Columns) -> Mask:
    """Rows for which an objective of `useful_share` replaces the default limits on errors and unproven answers."""
    stated = rows.nothing.copy()
    for objective in rows.manifest.scenario.objectives:
        if objective.useful_share is not None:
            stated |= _in_scope(rows, objective)
    return stated


def too_slow(rows: Columns) -> Mask:
    """Beyond a time that some objective sets for it."""
    slow = rows.nothing.copy()
    for objective in rows.manifest.scenario.objectives:
        covered = covered_by(rows, objective)
        for measure, limit_s in objective.times_s.items():
            slow |= covered & (rows.felt_s[measure] > limit_s)
    return slow


def scope_of(objective: Objective, tenant: str | None, band: int | None = None) -> str:
    ends = ("over", objective.prompts_over), ("up to", objective.prompts_up_to)
    lengths = band_name(band) if band is not None else " and ".join(f"{word} {n:,}" for word, n in ends if n)
    requests = "calm requests" if objective.calm_only else "requests"
    return (f"the {requests} of {tenant}" if tenant else f"all {requests}") + f", {lengths} tokens" * bool(lengths)


def leak_bound(answers: int) -> float | None:
    """The rule of three: no leak in n independent answers means a rate of visible leaks under 3/n, at 95%."""
    return 3 / answers if answers > 3 else None


def answers_for(leak_rate: float) -> int:
    """How many proven answers support this bound."""
    return math.ceil(3 / leak_rate - 1e-9)


def doubt(result: ObjectiveResult) -> str:
    return (
        f"fell behind on {result.in_doubt:,} of {result.requests:,} requests, "
        f"so the {WORDS[result.measure]} can't be judged for {result.scope}"
    )
