"""The run's hold on one share of the load, whichever driver has it.

A driver that dies or falls silent is dismissed at the collector, which then ignores it, and tells how far its rows had
come. The successor gives a row to each request that was due since, and carries on.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from datetime import datetime
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from firedamp.drive.driver import Driver
from firedamp.drive.hosts import Host
from firedamp.drive.protocols import LEASE_S, Handover, Lease, Sink, Source, Status, WorkerLost
from firedamp.drive.sources import Paced
from firedamp.drive.supervisor import START_WITHIN_S, Supervisor
from firedamp.record.manifest import Gap
from firedamp.spec.keys import Keys
from firedamp.traffic.arrivals import Share

if TYPE_CHECKING:
    from firedamp.drive.worker_pool import WorkerPool

T = TypeVar("T")
P = TypeVar("P", bound=Paced)

SILENT_FOR_S = 2 * LEASE_S  # by then its lease has lapsed, so it no longer sends beside its successor
SPARE_SERIALS = 1024  # that a lost driver may have used unheard
_ANSWER_WITHIN_S = 1.0


class DriverHandle(Supervisor[Driver]):
    def __init__(self, worker_pool: WorkerPool, host: Host, keys: Keys, share: Share, first_serial: int) -> None:
        super().__init__(
            host, host.driver(worker_pool.manifest, keys, worker_pool.collector.worker, share, first_serial)
        )
        self.name = f"driver {share.worker}"
        self._worker_pool, self._keys, self._share = worker_pool, keys, share
        self._first_serial = first_serial
        self._status = self._before = Status()  # of this driver, and the sums of those before it
        self._renewal: asyncio.Task[None] | None = None
        self._looked_at = self._silent_s = self._leased_until_s = 0.0
        self._handover = Handover()
        self._stopped = False

    @property
    def status(self) -> Status:
        return Status(*(now + before for now, before in zip(self._status, self._before, strict=True)))  # type: ignore[arg-type]

    async def _replace(self) -> None:
        worker_pool, share = self._worker_pool, self._share
        self._before, self._status = self.status._replace(in_flight=0, unstored_rows=0), Status()
        claim = await worker_pool.collector.dismiss(share.worker)
        # Serials stay apart between shares only if each moves on by whole rounds.
        used = max(self._first_serial, claim.next_serial - share.worker)
        self._first_serial = used + SPARE_SERIALS * share.workers
        await worker_pool.collector.filled()
        self.worker = self._host.driver(
            worker_pool.manifest, self._keys, worker_pool.collector.worker, share, self._first_serial, claim
        )
        await asyncio.wait_for(self.worker.start(), START_WITHIN_S)
        await worker_pool.collector.filled()
        async with asyncio.timeout(SILENT_FOR_S):
            await self.worker.redirect(worker_pool.collector.worker)
            await self.worker.renew(worker_pool.lease())
            if self._stopped:
                await self.worker.stop(hang_up=True)
        self._handover = Handover(claim.reached, claim.allowed, self._leased_until_s, worker_pool.timeline.clock_s)

    def _note_gap(self, began_at: datetime, seconds: float) -> None:
        self._worker_pool.gaps.append(
            Gap("driver", began_at, seconds, self._worker_pool.timeline.clock_s - seconds, self._share.worker)
        )

    async def start(self) -> None:
        try:
            await asyncio.wait_for(self.attempt(lambda driver: driver.start()), START_WITHIN_S)
        except TimeoutError:
            self.lose(silent_s=START_WITHIN_S)
        except WorkerLost:
            pass
        await self.filled()

    async def renew(self) -> None:
        """Waits only briefly, so that a silent driver doesn't cost the others their leases."""
        now = time.monotonic()
        if self._renewal and not self._renewal.done():
            # A run that was itself held up has not heard that much silence.
            self._silent_s += min(now - self._looked_at, 2 * _ANSWER_WITHIN_S)
            self._looked_at = now
            if self._silent_s >= SILENT_FOR_S:
                self.lose(silent_s=self._silent_s)
            if self._silent_s >= _ANSWER_WITHIN_S:
                return
            await asyncio.wait([self._renewal], timeout=_ANSWER_WITHIN_S)
            if not self._renewal.done():
                return
        if self._renewal:
            self._renewal.result()
        if not self.vacant:
            lease = self._worker_pool.lease()
            self._looked_at, self._silent_s, self._leased_until_s = now, 0.0, lease.clock_s + LEASE_S
            self._renewal = renewal = asyncio.create_task(self._ask(lease))
            if (await asyncio.wait([renewal], timeout=_ANSWER_WITHIN_S))[0]:
                renewal.result()

    async def _ask(self, lease: Lease) -> None:
        with contextlib.suppress(WorkerLost):
            self._status = await self.attempt(lambda driver: driver.renew(lease))

    async def spent_tokens(self) -> int:
        await self._ask(self._worker_pool.lease())
        return self.status.spent_tokens

    async def redirect(self, sink: Sink) -> None:
        with contextlib.suppress(WorkerLost):  # a successor asks for the collector itself
            await self.attempt(lambda driver: driver.redirect(sink))

    async def play(self, source: Source[T]) -> T | None:
        """A paced source is carried on by a successor. Any other starts again there, with new requests."""
        began_s = self._worker_pool.timeline.clock_s
        while True:
            with contextlib.suppress(WorkerLost):
                return await self.attempt(lambda driver: driver.play(source))  # noqa: B023
            await self.filled()
            if instead := getattr(source, "if_lost", None):
                return instead  # type: ignore[no-any-return]
            if isinstance(source, Paced):
                source = self._carried_on(source, began_s)

    def _carried_on(self, source: P, began_s: float) -> P:
        earlier, handover = source.handover.reached, self._handover
        reached = {at: max(earlier.get(at, 0), handover.reached.get(at, 0)) for at in earlier | handover.reached}
        began_s = began_s if source.began_s is None else source.began_s
        return dataclasses.replace(source, began_s=began_s, handover=replace(handover, reached=reached))

    async def stop(self, *, hang_up: bool) -> None:
        self._stopped = True
        with contextlib.suppress(WorkerLost, TimeoutError):  # one that doesn't hear it stops when its lease lapses
            await asyncio.wait_for(self.attempt(lambda driver: driver.stop(hang_up=hang_up)), LEASE_S)

    async def drain(self) -> None:
        await self.insist(lambda driver: driver.drain())

    async def close(self) -> None:
        """Whatever a driver that is lost now had in flight is stored as lost when the collector closes."""
        self._stopped = True
        with contextlib.suppress(WorkerLost):
            await self.attempt(lambda driver: driver.close())
