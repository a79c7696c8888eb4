"""Which requests an objective is about, and the words for it."""

import math

import numpy as np

from firedamp.judge.columns import Columns, Mask
from firedamp.judge.latency import times_of
from firedamp.judge.stats.buckets import band_name
from firedamp.record.summary import ObjectiveResult
from firedamp.spec.objectives import Objective
from firedamp.spec.text import amount, precise_s

WORDS = {
    "first_token": "first token",
    "first_answer": "first answer token",
    "between_tokens": "time between tokens",
    "gap": "gap between chunks",
    "longest_gap": "longest gap",
    "total": "total time",
    "useful_share": "useful share",
    "cached_share": "cached share",
    "output_tokens_per_s": "output tokens a second",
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
            at, seconds, counts = times_of(rows, measure, covered, rows.felt_s)
            within, known = (np.bincount(at, each, len(slow)) for each in (counts * (seconds <= limit_s), counts))
            slow |= within < objective.met_by * known - 1e-9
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


def shortfall(result: ObjectiveResult) -> str:
    """Says by how much an objective was missed."""
    assert result.got is not None
    what = WORDS[result.measure]
    if result.met_by is not None:
        got, limit = precise_s(result.got), precise_s(result.limit)
        return f"p{100 * result.met_by:g} of the {what} was {got}, over the objective of {limit}"
    if result.measure == "output_tokens_per_s":
        return f"there were {amount(result.got)} {what}, under the objective of {amount(result.limit)}"
    got = "were useful" if result.measure == "useful_share" else "of prompt tokens were cached"
    return f"{result.got:.1%} {got}, under the objective of {result.limit:.1%}"


def doubt(result: ObjectiveResult) -> str:
    return (
        f"fell behind on {result.in_doubt:,} of {result.requests:,} requests, "
        f"so the {WORDS[result.measure]} can't be judged for {result.scope}"
    )
