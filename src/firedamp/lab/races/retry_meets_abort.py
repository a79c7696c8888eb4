"""`retry-meets-abort`: the late clean-up of a cancelled stream ends its retry, as a normal finish.

The router files a stream's clean-up under its prompt. A retry that comes before the clean-up is filed, or after it has
run, is safe. One that comes in between takes the entry over, and decode is told that it has finished.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Mapping

import msgspec

from firedamp.lab.races.hooks import Race, Window
from firedamp.lab.settings import Defect

_PROMPTS = ("messages", "input", "prompt")
_CLEAN_UP_TAKES_S = 0.02

Fields = Mapping[str, msgspec.Raw]


class RetryMeetsAbort(Race):
    defect = Defect.RETRY_MEETS_ABORT

    def __init__(self, seed: int, release: Callable[[int], Awaitable[None]]) -> None:
        super().__init__(seed)
        self._release = release
        # By prompt, when its stream was cancelled, and the rooms that the clean-up will release.
        self._entries: dict[int, tuple[float, list[int]]] = {}
        self._clean_ups: set[asyncio.Task[None]] = set()

    def draw(self, rng: random.Random) -> None:
        self.window = Window.drawn(rng, start_ms=(50, 100), width_ms=(40, 80))

    def cancelled(self, fields: Fields) -> None:
        """A client has hung up on a stream that had started."""
        if (key := _key(fields)) not in self._entries:
            self._entries[key] = time.monotonic(), []
            self._clean_ups.add(task := asyncio.create_task(self._clean_up(key)))
            task.add_done_callback(self._clean_ups.discard)

    def forwarded(self, fields: Fields, room: int) -> None:
        """A request is going to the nodes."""
        if self._entries and (entry := self._entries.get(_key(fields))):
            cancelled_s, rooms = entry
            if self.window.is_open(cancelled_s):
                rooms.append(room)

    async def _clean_up(self, key: int) -> None:
        await asyncio.sleep(self.window.end_s + _CLEAN_UP_TAKES_S)
        _, rooms = self._entries.pop(key)
        for room in rooms:
            await self._release(room)


def _key(fields: Fields) -> int:
    return hash(tuple(bytes(fields.get(name, b"")) for name in _PROMPTS))
