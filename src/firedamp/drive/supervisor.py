"""What the run's hold on a driver and on the collector have in common: each outlives the process that does the work."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Generic, TypeVar

from firedamp.drive.hosts import Host
from firedamp.drive.protocols import TesterOverloaded, WorkerLost

W = TypeVar("W")
T = TypeVar("T")

START_WITHIN_S = 60.0
_MOST_LOSSES, _IN_S = 10, 600.0


class Supervisor(Generic[W]):
    name: str

    def __init__(self, host: Host, worker: W) -> None:
        self._host = host
        self.worker = worker
        self._replacing: asyncio.Task[None] | None = None
        self._calls: set[asyncio.Future[object]] = set()
        self._losses_at: deque[float] = deque(maxlen=_MOST_LOSSES)

    async def _replace(self) -> None:
        """Makes a successor the `worker`, and starts it."""
        raise NotImplementedError

    def _note_gap(self, began_at: datetime, seconds: float) -> None:
        raise NotImplementedError

    @property
    def vacant(self) -> bool:
        """Raises if no successor could be had."""
        if self._replacing and self._replacing.done():
            self._replacing.result()
            self._replacing = None
        return self._replacing is not None

    def lose(self, *, silent_s: float = 0.0) -> None:
        if not self.vacant:
            self._replacing = asyncio.create_task(self._succeed(silent_s))
            for call in self._calls:
                call.cancel()

    async def _succeed(self, silent_s: float) -> None:
        began_at, since = datetime.now(UTC) - timedelta(seconds=silent_s), time.monotonic() - silent_s
        silent = bool(silent_s)
        while True:
            self._host.discard(self.worker, silent=silent)
            self._losses_at.append(time.monotonic())
            if len(self._losses_at) == _MOST_LOSSES and time.monotonic() - self._losses_at[0] < _IN_S + START_WITHIN_S:
                raise TesterOverloaded(f"{self.name} was lost {_MOST_LOSSES} times in ten minutes")
            try:
                await self._replace()
                break
            except (WorkerLost, TimeoutError) as error:
                silent = isinstance(error, TimeoutError)
        self._note_gap(began_at, time.monotonic() - since)

    async def filled(self) -> None:
        while self.vacant:
            assert self._replacing
            await asyncio.wait([self._replacing])

    async def attempt(self, call: Callable[[W], Awaitable[T]]) -> T:
        """Raises WorkerLost if the worker is lost before it has answered, or has no successor yet."""
        if self.vacant:
            raise WorkerLost
        worker = self.worker
        pending = asyncio.ensure_future(call(worker))
        self._calls.add(pending)  # type: ignore[arg-type]
        try:
            return await pending
        except WorkerLost:
            if worker is self.worker:
                self.lose()
            raise
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and not task.cancelling():
                raise WorkerLost from None
            raise
        finally:
            self._calls.discard(pending)

    async def insist(self, call: Callable[[W], Awaitable[T]]) -> T:
        """Asks each successor in turn."""
        while True:
            await self.filled()
            try:
                return await self.attempt(call)
            except WorkerLost:
                continue

    def abandon(self) -> None:
        if self._replacing:
            self._replacing.cancel()
