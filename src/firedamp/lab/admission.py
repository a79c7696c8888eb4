"""The bounded queue in which requests wait for room in a pool."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from firedamp.lab.protocol import Refusal

# Small requests may pass a large one that doesn't fit yet, but only for this long, or it might never run.
_PATIENCE_S = 5.0


@dataclass(eq=False)
class _Claim:
    pages: int
    since_s: float = field(default_factory=time.monotonic)
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class Admission:
    """A request claims all its pages at once, so no two can each hold what the other waits for.

    Never claim more than the pool. As in SGLang the scheduler then stops at that claim for good: it neither looks
    past it nor gets round to dropping it.
    """

    def __init__(self, pages: int, *, max_running: int, max_queued: int) -> None:
        self._pages = pages
        self._max_running = max_running
        self._max_queued = max_queued
        self._queue: list[_Claim] = []
        self.held_pages = 0
        self.running = 0

    @property
    def queued(self) -> int:
        return len(self._queue)

    @asynccontextmanager
    async def hold(self, pages: int, on_queued: Callable[[], Awaitable[None]] | None = None) -> AsyncIterator[None]:
        claim = _Claim(pages)
        self._queue.append(claim)
        try:
            self._grant()
            if not claim.granted.is_set():
                if self.queued > self._max_queued:
                    raise Refusal(503, "The request queue is full.")
                if on_queued:
                    await on_queued()
            await claim.granted.wait()
            yield
        finally:
            if claim.granted.is_set():
                self.held_pages -= pages
                self.running -= 1
            elif pages <= self._pages:
                self._queue.remove(claim)
            self._grant()

    def _grant(self) -> None:
        now_s = time.monotonic()
        for claim in list(self._queue):
            if self.running == self._max_running or claim.pages > self._pages:
                return
            if self.held_pages + claim.pages <= self._pages:
                self._queue.remove(claim)
                self.held_pages += claim.pages
                self.running += 1
                claim.granted.set()
            elif now_s - claim.since_s > _PATIENCE_S:
                return
