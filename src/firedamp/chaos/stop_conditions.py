"""Decides when to stop the load: a plan's conditions, and plain overload in a capacity step."""

import itertools
import math
from collections import deque

from firedamp.drive.collector import Progress
from firedamp.spec.plan import StopWhen
from firedamp.spec.scenario import Phase

_UNSERVED_SHARE, _LEAST_UNSERVED = 0.2, 10
_SPAN_SHARE, _LEAST_SPAN_S = 0.1, 1.25  # longer than a commit, by which refusals are counted


class StopConditions:
    def __init__(self, when: StopWhen) -> None:
        self._when = when
        self._counts = deque([(0, 0)])  # ended and useful so far, back to the start of the window

    def reason(self, progress: Progress) -> str | None:
        when = self._when
        if when.forbidden and progress.outcomes["forbidden"]:
            return "the plan stops at the first forbidden answer"
        ended, useful = progress.ordinary
        if ended != self._counts[-1][0]:
            self._counts.append(progress.ordinary)
        while len(self._counts) > 1 and ended - self._counts[1][0] >= when.over_requests:
            self._counts.popleft()
        ended, useful = ended - self._counts[0][0], useful - self._counts[0][1]
        if when.useful_share_under and ended >= when.over_requests and useful < when.useful_share_under * ended:
            limit = f"the plan stops under {when.useful_share_under:.0%}"
            return f"only {useful} of the last {ended} requests were useful, and {limit}"
        return None


class Overload:
    """Detects overload: a fifth of the arrivals were refused or added to the backlog, in two spans running."""

    def __init__(self, phase: Phase) -> None:
        self._span_s = max(_LEAST_SPAN_S, _SPAN_SHARE * (phase.duration_s or 0))
        self._least = _LEAST_UNSERVED * phase.burst
        self._marks: deque[tuple[float, int, int]] = deque(maxlen=3)

    def seen(self, clock_s: float, sent: int, unserved: int) -> bool:
        """Whether the target is overloaded. `unserved` counts the requests in flight, and all refused so far."""
        marks = self._marks
        if marks and clock_s < marks[-1][0] + self._span_s:
            return False
        marks.append((clock_s, sent, unserved))
        spans = [(later[1] - earlier[1], later[2] - earlier[2]) for earlier, later in itertools.pairwise(marks)]
        beyond_chance = unserved - marks[0][2] >= max(self._least, 2 * math.sqrt(sent - marks[0][1]))
        return len(spans) == 2 and beyond_chance and all(grown > _UNSERVED_SHARE * came for came, grown in spans)
