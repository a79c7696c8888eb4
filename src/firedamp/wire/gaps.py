"""Works out the gaps between a stream's chunks, leaving out whatever the tester's own stalls may have made."""

import operator
from collections import Counter
from typing import NamedTuple

from firedamp.record.steps import step_of

_SURE_WITHIN = 1.05


class Gaps(NamedTuple):
    by_step: dict[int, int]  # a histogram of those that are known
    longest_s: float  # that the target surely made
    unseen_s: float  # how much longer the longest may have been


def gaps_between(times_s: list[float], since_s: dict[int, float]) -> Gaps | None:
    """Takes when each chunk came. For one that was read late, that is the latest time, and `since_s` the earliest."""
    if len(times_s) < 2:
        return None
    known_s = least_s = most_s = list(map(operator.sub, times_s[1:], times_s))
    if since_s:
        earliest_s = [min(at_s, since_s.get(chunk, at_s)) for chunk, at_s in enumerate(times_s)]
        least_s = [max(0.0, gap_s) for gap_s in map(operator.sub, earliest_s[1:], times_s)]
        most_s = list(map(operator.sub, times_s[1:], earliest_s))
        known_s = [least for least, most in zip(least_s, most_s, strict=True) if most <= _SURE_WITHIN * least]
    return Gaps(Counter(step_of(known_s).tolist()), longest_s := max(0.0, *least_s), max(0.0, max(most_s) - longest_s))
