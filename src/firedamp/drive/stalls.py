"""Measures when a driver's event loop stands still, so that the time isn't taken for the target's.

A timer ticks every TICK_S. When a tick comes late, the loop may have stood still since the one before: its process was
stopped, starved of CPU, or busy. That can add to a request's times in three ways, and a `Delay` bounds their sum.

- Until its upload is done, every stall holds the request up.
- Afterwards the target works whether we look or not, so only a stall just before a read counts.
- Requests that fell due in a stall go out in a bunch, and may queue at the target. Sending late by some seconds delays
  nobody in a queue by more than those seconds, and the effect fades as the target catches up.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

TICK_S = 0.01
_NOTICEABLE_S = 0.005  # timers are never exact
_TICKS_TO_READ = 5  # what has arrived reaches its exchange within so many turns of the loop
_FADING = 0.25  # seconds of queue that a target works off each second, if it has a fifth of its capacity to spare


class Stalls:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._total_s = 0.0
        self._latest_s: deque[float] = deque(maxlen=_TICKS_TO_READ)
        self._ticked_at = self._bunched_at = self._clock()
        self._bunched_s = 0.0

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._ticked_at = self._clock()
        self._timer = loop.call_later(TICK_S, self._tick, loop)

    def stop(self) -> None:
        self._timer.cancel()

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        self._latest_s.append(stall_s := self._under_way_s())
        self._total_s += stall_s
        self.start(loop)

    def _under_way_s(self) -> float:
        since_s = self._clock() - self._ticked_at
        return since_s if since_s > TICK_S + _NOTICEABLE_S else 0.0

    @property
    def total_s(self) -> float:
        return self._total_s + self._under_way_s()

    @property
    def just_now_s(self) -> float:
        return sum(self._latest_s) + self._under_way_s()

    def bunching_s(self, late_s: float) -> float:
        """Notes a request that is sent `late_s` late, and returns how long earlier ones may make it queue."""
        now = self._clock()
        self._bunched_s = max(late_s, self._bunched_s - _FADING * (now - self._bunched_at))
        self._bunched_at = now
        return self._bunched_s - late_s


class Delay:
    """Bounds the time that the tester has added to one request. It is made when the request is sent."""

    def __init__(self, stalls: Stalls, late_s: float) -> None:
        self._stalls = stalls
        self._bunching_s = stalls.bunching_s(late_s)
        self._before_s = stalls.total_s
        self._upload_s: float | None = None

    def note_uploaded(self) -> None:
        self._upload_s = self._stalls.total_s - self._before_s

    @property
    def so_far_s(self) -> float:
        stalled_s = self._stalls.total_s - self._before_s
        if self._upload_s is not None:
            stalled_s = min(stalled_s, self._upload_s + self._stalls.just_now_s)
        return self._bunching_s + stalled_s
