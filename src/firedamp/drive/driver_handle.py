"""Supervises the driver of one share of the load, and replaces it if it is lost.

A driver that dies or stops answering is dismissed at the collector, which then ignores it, and tells how far its rows
had come. The successor gives a row to each request that was due since, and carries on.
"""

import asyncio
import contextlib
import dataclasses
import time
from typing import TypeVar

from msgspec.structs import replace

from firedamp.drive.collector_handle import CollectorHandle
from firedamp.drive.driver import Driver, Source
from firedamp.drive.protocols import LEASE_S, Handover, Lease, Sink, Status, Stopped, WorkerLost
from firedamp.drive.sources import Paced
from firedamp.drive.supervisor import START_WITHIN_S, RunState, Supervisor, WorkerFactory
from firedamp.spec.keys import Keys
from firedamp.traffic.arrivals import Share

T = TypeVar("T")
P = TypeVar("P", bound=Paced)

UNANSWERED_FOR_S = 2 * LEASE_S  # the old driver's lease has expired by then, so it can't send beside its successor
SPARE_SERIALS = 1024  # that a lost driver may have used without reporting them
_ANSWER_WITHIN_S = 1.0


class DriverHandle(Supervisor[Driver]):
    part = "driver"

    def __init__(
        self, run: RunState, collector: CollectorHandle, host: WorkerFactory, keys: Keys, share: Share, serial: int
    ) -> None:
        super().__init__(run, host, host.driver(run.manifest, keys, collector.worker, share, serial), share.worker)
        self._collector, self._keys, self._share = collector, keys, share
        self._first_serial = serial
        self._status = self._before = Status()  # of this driver, and the sums of those before it
        self._renewal: asyncio.Task[None] | None = None
        self._checked_at = self._unanswered_s = self._leased_until_s = 0.0
        self._handover = Handover()
        self._stopped = False

    @property
    def status(self) -> Status:
        return Status(*(now + before for now, before in zip(self._status, self._before, strict=True)))  # type: ignore[arg-type]

    async def _replace(self) -> None:
        run, collector, share = self._run, self._collector, self._share
        self._before, self._status = self.status._replace(in_flight=0, unstored_rows=0), Status()
        checkpoint = await collector.dismiss(share.worker)
        # Serials stay apart between shares only if each moves on by whole rounds.
        used = max(self._first_serial, checkpoint.next_serial - share.worker)
        self._first_serial = used + SPARE_SERIALS * share.workers
        await collector.until_ready()
        self.worker = self._host.driver(
            run.manifest, self._keys, collector.worker, share, self._first_serial, checkpoint
        )
        await asyncio.wait_for(self.worker.start(), START_WITHIN_S)
        await collector.until_ready()
        async with asyncio.timeout(UNANSWERED_FOR_S):
            await self.worker.redirect(collector.worker)
            await self.worker.renew(run.lease())
            if self._stopped:
                await self.worker.stop(hang_up=True)
        self._handover = Handover(checkpoint.reached, checkpoint.allowed, self._leased_until_s, run.timeline.clock_s)

    async def start(self) -> None:
        try:
            await asyncio.wait_for(self.call_once(lambda driver: driver.start()), START_WITHIN_S)
        except TimeoutError:
            self.mark_lost(unanswered_s=START_WITHIN_S)
        except WorkerLost:
            pass
        await self.until_ready()

    async def renew(self) -> None:
        """Renews the driver's lease. It waits only briefly, so that a stuck driver doesn't cost the others theirs."""
        now = time.monotonic()
        if self._renewal and not self._renewal.done():
            # Time for which the run itself was held up doesn't count against the driver.
            self._unanswered_s += min(now - self._checked_at, 2 * _ANSWER_WITHIN_S)
            self._checked_at = now
            if self._unanswered_s >= UNANSWERED_FOR_S:
                self.mark_lost(unanswered_s=self._unanswered_s)
            if self._unanswered_s >= _ANSWER_WITHIN_S:
                return
            await asyncio.wait([self._renewal], timeout=_ANSWER_WITHIN_S)
            if not self._renewal.done():
                return
        if self._renewal:
            self._renewal.result()
        if not self.is_being_replaced:
            lease = self._run.lease()
            self._checked_at, self._unanswered_s, self._leased_until_s = now, 0.0, lease.clock_s + LEASE_S
            self._renewal = renewal = asyncio.create_task(self._send_lease(lease))
            if (await asyncio.wait([renewal], timeout=_ANSWER_WITHIN_S))[0]:
                renewal.result()

    async def _send_lease(self, lease: Lease) -> None:
        with contextlib.suppress(WorkerLost):
            self._status = await self.call_once(lambda driver: driver.renew(lease))

    async def spent_tokens(self) -> int:
        await self._send_lease(self._run.lease())
        return self.status.spent_tokens

    async def redirect(self, sink: Sink) -> None:
        with contextlib.suppress(WorkerLost):  # a successor asks for the collector itself
            await self.call_once(lambda driver: driver.redirect(sink))

    async def play(self, source: Source[T]) -> T | Stopped:
        """Plays a source. If the driver is lost, its successor resumes a paced source, and starts any other again."""
        began_s = self._run.timeline.clock_s
        while True:
            with contextlib.suppress(WorkerLost):
                return await self.call_once(lambda driver: driver.play(source))  # noqa: B023
            await self.until_ready()
            if instead := getattr(source, "if_lost", None):
                return instead  # type: ignore[no-any-return]
            if isinstance(source, Paced):
                source = self._resumed(source, began_s)

    def _resumed(self, source: P, began_s: float) -> P:
        earlier, handover = source.handover.reached, self._handover
        reached = {at: max(earlier.get(at, 0), handover.reached.get(at, 0)) for at in earlier | handover.reached}
        began_s = began_s if source.began_s is None else source.began_s
        return dataclasses.replace(source, began_s=began_s, handover=replace(handover, reached=reached))

    async def stop(self, *, hang_up: bool) -> None:
        self._stopped = True
        with contextlib.suppress(WorkerLost, TimeoutError):  # one that misses this stops when its lease expires
            await asyncio.wait_for(self.call_once(lambda driver: driver.stop(hang_up=hang_up)), LEASE_S)

    async def drain(self) -> None:
        await self.call_until_answered(lambda driver: driver.drain())

    async def close(self) -> None:
        """Closes the driver. If it is lost now, what it had in flight is stored as lost when the collector closes."""
        self._stopped = True
        with contextlib.suppress(WorkerLost):
            await self.call_once(lambda driver: driver.close())
