"""The latency and token rates of a workload's useful answers. docs/latency.md gives each formula."""

from typing import Literal, get_args

from msgspec import Struct

Measure = Literal["first_token", "first_answer", "between_tokens", "gap", "longest_gap", "total"]
Breakdown = Literal["length", "tenant", "phase", "replica", "cache"]
MEASURES: tuple[Measure, ...] = get_args(Measure)
BREAKDOWNS: tuple[Breakdown, ...] = get_args(Breakdown)


class Figures(Struct, frozen=True, kw_only=True):
    """Of one group of answers. A rate is None where the target does not count those tokens."""

    answers: int
    left_out: int = 0  # of those, how many lack a time that the tester may have made much longer
    times_s: dict[str, dict[str, float]]  # by measure: its mean, p50, p90, p95, p99 and max
    user_tokens_per_s: dict[str, float]  # one over each of `between_tokens`, so p99 and max are the slow tail
    output_tokens_per_s: float | None
    computed_prompt_tokens_per_s: float | None
    cached_prompt_tokens_per_s: float | None


class Latency(Struct, frozen=True):
    overall: Figures
    by: dict[str, dict[str, Figures]]  # by breakdown, and then by group
