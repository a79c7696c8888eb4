"""Lays latency figures out as rows of text, which the terminal and the pages share."""

from collections.abc import Iterator

from firedamp.judge.objectives import WORDS
from firedamp.record.latency import MEASURES, Figures
from firedamp.spec.text import amount, precise_s

STATISTICS = ("mean", "p50", "p90", "p99", "max")
USER_SPEED = "tokens/s for a user"


def rows(figures: Figures) -> Iterator[tuple[str, list[str]]]:
    """Gives each measure and its statistics. The first answer token is left out where it is just the first token."""
    times_s = figures.times_s
    for measure in MEASURES:
        if measure in times_s and not (measure == "first_answer" and times_s[measure] == times_s.get("first_token")):
            yield WORDS[measure], [precise_s(times_s[measure][name]) for name in STATISTICS]
    if speeds := figures.user_tokens_per_s:
        yield USER_SPEED, [amount(speeds[name]) if name in speeds else "-" for name in STATISTICS]


def token_rates(figures: Figures) -> str:
    output, computed = figures.output_tokens_per_s, figures.computed_prompt_tokens_per_s
    said = "output not counted" if output is None else f"{amount(output)} output"
    if computed is None:
        return f"{said}; cached prompt tokens not counted"
    return (
        f"{said}; {amount(computed)} of prompts computed, and {amount(figures.cached_prompt_tokens_per_s or 0)} cached"
    )


def left_out(figures: Figures) -> str:
    count = figures.left_out
    return f"Times of {count:,} answer(s) are left out, since the tester fell behind." if count else ""


def slowest(groups: dict[str, Figures], most: int) -> dict[str, Figures]:
    """Keeps the groups whose total time is longest at p90, in their own order."""
    kept = set(sorted(groups, key=lambda name: -groups[name].times_s.get("total", {}).get("p90", 0.0))[:most])
    return {name: figures for name, figures in groups.items() if name in kept}
