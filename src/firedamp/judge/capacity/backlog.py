"""Whether an open loop is falling behind.

Just beyond capacity the wait grows by a few hundredths of a second each second, so a short step meets any loose
objective. The backlog shows it sooner: the number of requests that are due and have not ended. Its median in the last
third of the window is set against that in the first, which a passing stall doesn't move. A backlog also grows while a
pipeline of long answers is still filling, so it counts only if answers got slower too.
"""

from typing import NamedTuple

import numpy as np

from firedamp.judge.columns import Floats

GROWTH = 0.02  # of the arrivals
_LEAST_REQUESTS = 2
_SLOWER = 1.1
_LOOKS = 200


class Backlog(NamedTuple):
    growth: float  # as a share of the arrivals
    growing: bool


def backlog(due_s: Floats, first_token_s: Floats, total_s: Floats, window_s: tuple[float, float]) -> Backlog:
    """Measures the backlog of a step's requests, with those of its warm-up. Their times count from `due_s`."""
    start_s, end_s = window_s
    arrivals = int(((due_s >= start_s) & (due_s <= end_s)).sum())
    if not arrivals:
        return Backlog(0.0, False)
    moments = np.linspace(start_s, end_s, 3 * _LOOKS)
    waiting = np.searchsorted(np.sort(due_s), moments, "right") - np.searchsorted(np.sort(due_s + total_s), moments)
    grown = float(np.median(waiting[-_LOOKS:]) - np.median(waiting[:_LOOKS]))
    growth = grown / (arrivals * 2 / 3)
    order = np.argsort(due_s)
    slower = any(_rose(times_s[order]) for times_s in (first_token_s, total_s))
    return Backlog(growth, growth > GROWTH and grown >= _LEAST_REQUESTS and slower)


def _rose(times_s: Floats) -> bool:
    times_s = times_s[~np.isnan(times_s)]
    if not (third := len(times_s) // 3):
        return False
    early, late = (np.quantile(part, [0.5, 0.9]) for part in (times_s[:third], times_s[-third:]))
    return bool((late > _SLOWER * early).any())
