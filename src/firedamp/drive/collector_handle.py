"""The run's hold on its collector. One that is lost comes back from its segments and the drivers' unstored rows."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from datetime import datetime
from typing import TYPE_CHECKING

import pyarrow as pa
from msgspec.structs import replace

from firedamp.drive.budget import Budget
from firedamp.drive.collector import Collector, Progress
from firedamp.drive.hosts import Host
from firedamp.drive.outbox import UNSTORED_FOR_S
from firedamp.drive.protocols import Claim, TesterOverloaded, WorkerLost
from firedamp.drive.supervisor import START_WITHIN_S, Supervisor
from firedamp.record.manifest import Calibration, Gap, Manifest
from firedamp.record.rows import SCHEMA
from firedamp.record.store import Location

if TYPE_CHECKING:
    from firedamp.drive.worker_pool import WorkerPool

_RUNS_OWN = -1  # stands for a worker, in the claim of rows that the run made itself
_ANSWER_WITHIN_S = 1.0
# A silent collector is not replaced, since it might wake and write beside its successor. The run ends instead.
_MOST_UNANSWERED = round(UNSTORED_FOR_S / _ANSWER_WITHIN_S)


class CollectorHandle(Supervisor[Collector]):
    name = "the collector"

    def __init__(self, worker_pool: WorkerPool, host: Host, path: Location, budget: Budget) -> None:
        super().__init__(host, host.collector(path, worker_pool.manifest, budget))
        self._worker_pool, self._path = worker_pool, path
        self._budget = copy.copy(budget)  # as it stood at the start
        self._latest: Progress | None = None
        self._unanswered = 0
        self._has_every_row = False

    async def _replace(self) -> None:
        worker_pool, budget = self._worker_pool, copy.copy(self._budget)
        budget.spent += sum(await asyncio.gather(*(driver.spent_tokens() for driver in worker_pool.drivers)))
        self.worker = self._host.collector(self._path, worker_pool.manifest, budget)
        await asyncio.wait_for(self.worker.start(), START_WITHIN_S)
        if not self._has_every_row:  # the claims go with the last segment, so a batch sent again would be taken again
            await asyncio.gather(*(driver.redirect(self.worker) for driver in worker_pool.drivers))

    def _note_gap(self, began_at: datetime, seconds: float) -> None:
        self._worker_pool.gaps.append(Gap("collector", began_at, seconds, self._worker_pool.timeline.clock_s - seconds))

    async def start(self) -> None:
        with contextlib.suppress(WorkerLost):
            await self.attempt(lambda collector: collector.start())
        await self.progress(up_to_date=True)

    async def accept(self, rows: pa.Table) -> None:
        """Returns once they are stored."""

        async def store(collector: Collector) -> None:
            await collector.accept(rows, Claim(_RUNS_OWN, batch=1))
            await collector.progress(up_to_date=True)

        if len(rows):
            await self.insist(store)

    async def dismiss(self, worker: int) -> Claim:
        return await self.insist(lambda collector: collector.dismiss(worker))

    async def clear_up(self) -> None:
        await self.insist(lambda collector: collector.clear_up())

    async def adopt(self, manifest: Manifest) -> None:
        await self.insist(lambda collector: collector.adopt(manifest))
        await self.progress(up_to_date=True)

    async def progress(self, shown: set[tuple[str, str]] | None = None, *, up_to_date: bool = False) -> Progress:
        """Unless it must be up to date, it never waits long, since the drivers' leases wait too."""
        if up_to_date:
            self._latest = await self.insist(lambda collector: collector.progress(shown, up_to_date=True))
            assert self._latest
            return self._latest
        assert self._latest
        fresh, patience = None, asyncio.timeout(_ANSWER_WITHIN_S)
        with contextlib.suppress(WorkerLost, TimeoutError):
            async with patience:
                fresh = await self.attempt(lambda collector: collector.progress(shown))
        self._unanswered = self._unanswered + 1 if patience.expired() else 0
        if self._unanswered >= _MOST_UNANSWERED:
            raise TesterOverloaded(f"the collector did not answer for {UNSTORED_FOR_S:.0f} s")
        self._latest = fresh or replace(self._latest, findings=[])
        return self._latest

    @property
    def calibration(self) -> Calibration:
        """The latest that the collector has told of."""
        return self._latest.calibration if self._latest else self._worker_pool.manifest.calibration

    async def news(self) -> pa.Table:
        try:
            return await self.attempt(lambda collector: collector.news())
        except WorkerLost:
            return SCHEMA.empty_table()

    async def close(self) -> Calibration:
        """Once the drivers have closed."""
        closing = asyncio.create_task(self._close())
        try:
            while not (await asyncio.wait([closing], timeout=_ANSWER_WITHIN_S))[0]:
                await self.progress()
            return closing.result()
        finally:
            closing.cancel()

    async def _close(self) -> Calibration:
        await self.progress(up_to_date=True)
        self._has_every_row = True
        return await self.insist(lambda collector: collector.close())
