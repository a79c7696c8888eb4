"""Which rate to try next: double until a step is not met, or halve until one is, and then bisect."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from firedamp.judge.capacity.step_result import NO_CODES
from firedamp.record.capacity import Step
from firedamp.spec.command_options import Search

_FEWEST_ARRIVALS = 3  # in a step; the search goes no lower
_PLAIN_GROWTH = 0.1  # less than this may be a passing slowness, which one step can't tell from overload


class Bracket(NamedTuple):
    met: Step | None  # the highest below `beyond`
    beyond: Step | None  # the lowest that was not met


def standing(curve: Sequence[Step]) -> list[Step]:
    """Gives the latest step at each rate."""
    return list({step.rate: step for step in curve}.values())


def of_the_target(curve: Sequence[Step]) -> list[Step]:
    """Leaves out the steps that the tester held back or that are unclear, which are not on the target's curve."""
    return [step for step in curve if step.fate not in ("tester", "unclear")]


def _in_doubt(step: Step) -> bool:
    only_backlog = [cause.kind for cause in step.causes] == ["backlog"]
    return step.fate in ("unclear", "tester") or (only_backlog and step.backlog_growth < _PLAIN_GROWTH)


def bracket(curve: Sequence[Step]) -> Bracket:
    latest = standing(curve)
    beyond = min((s for s in latest if s.fate not in ("met", "unclear")), key=lambda s: s.rate, default=None)
    met = [step for step in latest if step.fate == "met" and (not beyond or step.rate < beyond.rate)]
    return Bracket(max(met, key=lambda step: step.rate, default=None), beyond)


def is_settled(curve: Sequence[Step], search: Search) -> bool:
    met, beyond = bracket(curve)
    if not met:
        return False
    gap = max(met.rate * search.precision, search.is_closed_loop)
    return beyond.rate <= met.rate + gap + 1e-9 if beyond else met.rate >= search.max_rate


def next_rate(curve: Sequence[Step], search: Search) -> float | None:
    """Chooses the next step's rate, or None when the search is over."""
    last, (met, beyond) = curve[-1], bracket(curve)
    if len(curve) >= search.max_steps or last.fate == "failed" or NO_CODES in (c.kind for c in last.causes):
        return None
    if _in_doubt(last) and sum(step.rate == last.rate for step in curve) == 1:
        return last.rate
    if last.fate == "unclear" or is_settled(curve, search):
        return None
    if met and beyond:
        between = math.sqrt(met.rate * beyond.rate)
        return max(met.rate + 1, round(between)) if search.is_closed_loop else float(f"{between:.4g}")
    if met:
        return min(2 * met.rate, search.max_rate)
    if search.is_closed_loop:
        return last.rate // 2 or None
    return last.rate / 2 if last.rate / 2 * search.step_s >= _FEWEST_ARRIVALS else None
