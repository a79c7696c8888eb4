"""A plan's stop conditions."""

from collections import deque

from firedamp.drive.collector import Progress
from firedamp.spec.plan import StopWhen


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
