"""Replaces a driver or the collector when its process is lost, and routes calls to whichever is current."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Generic, Literal, Protocol, TypeVar

from firedamp.drive.collector import Collector
from firedamp.drive.driver import Driver
from firedamp.drive.protocols import Lease, TesterOverloaded, WorkerLost
from firedamp.drive.timeline import Timeline
from firedamp.record.manifest import Gap, Manifest

W = TypeVar("W")
T = TypeVar("T")

START_WITHIN_S = 60.0
_MOST_LOSSES, _WINDOW_S = 10, 600.0


def _keep(_: object, *, silent: bool) -> None:
    """Discards nothing, since an object in this process can't be lost."""


@dataclass
class WorkerFactory:
    """Makes drivers and collectors: in this process, or as proxies for actors whose methods are awaited alike.

    A proxy's methods raise WorkerLost once its process has gone. `discard` then ends it for good; `silent=True` says
    that it stopped answering instead, so its machine is no place for a successor.
    """

    collector: Callable[..., Collector] = Collector
    driver: Callable[..., Driver] = Driver
    discard: Callable[..., None] = _keep


class RunState(Protocol):
    """What a supervisor needs of the worker pool."""

    manifest: Manifest
    timeline: Timeline
    gaps: list[Gap]

    def lease(self) -> Lease: ...


class Supervisor(Generic[W]):
    part: Literal["driver", "collector"]

    def __init__(self, run: RunState, host: WorkerFactory, worker: W, number: int | None = None) -> None:
        self._run, self._host, self._number = run, host, number
        self.name = f"the {self.part}" if number is None else f"{self.part} {number}"
        self.worker = worker
        self._replacing: asyncio.Task[None] | None = None
        self._calls: set[asyncio.Future[object]] = set()
        self._losses_at: deque[float] = deque(maxlen=_MOST_LOSSES)

    async def _replace(self) -> None:
        """Makes a successor the `worker`, and starts it."""
        raise NotImplementedError

    @property
    def is_being_replaced(self) -> bool:
        """Whether a successor is still starting. Raises if none could be had."""
        if self._replacing and self._replacing.done():
            self._replacing.result()
            self._replacing = None
        return self._replacing is not None

    def mark_lost(self, *, unanswered_s: float = 0.0) -> None:
        if not self.is_being_replaced:
            self._replacing = asyncio.create_task(self._replace_until_started(unanswered_s))
            for call in self._calls:
                call.cancel()

    async def _replace_until_started(self, unanswered_s: float) -> None:
        began_at, since = datetime.now(UTC) - timedelta(seconds=unanswered_s), time.monotonic() - unanswered_s
        silent = bool(unanswered_s)
        while True:
            self._host.discard(self.worker, silent=silent)
            self._losses_at.append(time.monotonic())
            span_s = time.monotonic() - self._losses_at[0]
            if len(self._losses_at) == _MOST_LOSSES and span_s < _WINDOW_S + START_WITHIN_S:
                raise TesterOverloaded(f"{self.name} was lost {_MOST_LOSSES} times in ten minutes")
            try:
                await self._replace()
                break
            except (WorkerLost, TimeoutError) as error:
                silent = isinstance(error, TimeoutError)
        seconds = time.monotonic() - since
        self._run.gaps.append(Gap(self.part, began_at, seconds, self._run.timeline.clock_s - seconds, self._number))

    async def until_ready(self) -> None:
        while self.is_being_replaced:
            assert self._replacing
            await asyncio.wait([self._replacing])

    async def call_once(self, call: Callable[[W], Awaitable[T]]) -> T:
        """Calls the worker. Raises WorkerLost if it is lost before it has answered, or has no successor yet."""
        if self.is_being_replaced:
            raise WorkerLost
        worker = self.worker
        pending = asyncio.ensure_future(call(worker))
        self._calls.add(pending)  # type: ignore[arg-type]
        try:
            return await pending
        except WorkerLost:
            if worker is self.worker:
                self.mark_lost()
            raise
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and not task.cancelling():
                raise WorkerLost from None
            raise
        finally:
            self._calls.discard(pending)

    async def call_until_answered(self, call: Callable[[W], Awaitable[T]]) -> T:
        """Calls the worker, and then each of its successors, until one answers."""
        while True:
            await self.until_ready()
            with contextlib.suppress(WorkerLost):
                return await self.call_once(call)

    def cancel_replacement(self) -> None:
        if self._replacing:
            self._replacing.cancel()
