"""A step's figures of latency, and its point on the curve of throughput against each user's speed."""

import numpy as np

from firedamp.judge.columns import Columns
from firedamp.judge.latency import LatencyTally, figures, token_counts
from firedamp.record.capacity import CurvePoint
from firedamp.record.latency import Figures
from firedamp.spec.target import Gpus


def step_figures(rows: Columns, window_s: tuple[float, float]) -> Figures | None:
    """Times are of the answers that were sent in the window. Rates count each answer's share of time within it."""
    (tally := LatencyTally()).count(rows)
    if not (latency := tally.result(0.0, {})):
        return None
    (began_s, ended_s), sent_s, total_s = window_s, rows["sent_s"], rows["total_s"]
    within = np.maximum(0.0, np.minimum(sent_s + total_s, ended_s) - np.maximum(sent_s, began_s)) / total_s
    useful = rows.among("role", "workload") & rows.among("outcome", "useful")
    sums: dict[str, float] = {"answers": latency.overall.answers, "left_out": latency.overall.left_out}
    for name, tokens in token_counts(rows).items():
        if (counted := useful & ~np.isnan(tokens)).any():
            sums[name] = float(np.nansum((tokens * within)[counted]))
    return figures(sums, latency.overall.times_s, float(ended_s - began_s))


def point_of(step: Figures | None, gpus: Gpus | None) -> CurvePoint | None:
    if not (step and step.output_tokens_per_s and "p50" in step.user_tokens_per_s):
        return None
    each = step.output_tokens_per_s / gpus.count if gpus else None
    price = gpus.price_per_hour if gpus else None
    cost = 1e6 * price / (3600 * each) if each and price is not None else None
    return CurvePoint(step.user_tokens_per_s["p50"], step.output_tokens_per_s, each, cost)
