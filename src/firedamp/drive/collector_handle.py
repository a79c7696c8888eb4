"""Supervises the collector. One that is lost is rebuilt from its segments and the drivers' unstored rows."""

import asyncio
import contextlib
import copy
from collections.abc import Sequence
from typing import Protocol

import pyarrow as pa
from msgspec.structs import replace

from firedamp.drive.budget import Budget
from firedamp.drive.collector import Collector, Progress
from firedamp.drive.outbox import UNSTORED_FOR_S
from firedamp.drive.protocols import Checkpoint, Sink, TesterOverloaded, WorkerLost
from firedamp.drive.supervisor import START_WITHIN_S, RunState, Supervisor, WorkerFactory
from firedamp.record.manifest import Calibration, Manifest
from firedamp.record.rows import SCHEMA
from firedamp.record.store import Location

_RUNS_OWN = -1  # stands for a worker, in the checkpoint of rows that the run made itself
_ANSWER_WITHIN_S = 1.0
# A collector that stops answering is not replaced, since it might wake and write beside its successor. The run ends.
_MOST_UNANSWERED = round(UNSTORED_FOR_S / _ANSWER_WITHIN_S)


class _Driver(Protocol):
    async def spent_tokens(self) -> int: ...
    async def redirect(self, sink: Sink) -> None: ...


class CollectorHandle(Supervisor[Collector]):
    part = "collector"
    drivers: Sequence[_Driver] = ()  # set by the worker pool, which makes them after the collector

    def __init__(self, run: RunState, host: WorkerFactory, path: Location, budget: Budget) -> None:
        super().__init__(run, host, host.collector(path, run.manifest, budget))
        self._path = path
        self._budget = copy.copy(budget)  # as it stood at the start
        self._latest: Progress | None = None
        self._unanswered = 0
        self._has_every_row = False

    async def _replace(self) -> None:
        budget = copy.copy(self._budget)
        budget.spent += sum(await asyncio.gather(*(driver.spent_tokens() for driver in self.drivers)))
        self.worker = self._host.collector(self._path, self._run.manifest, budget)
        await asyncio.wait_for(self.worker.start(), START_WITHIN_S)
        if (
            not self._has_every_row
        ):  # the checkpoints go with the last segment, so a batch sent again would be taken again
            await asyncio.gather(*(driver.redirect(self.worker) for driver in self.drivers))

    async def start(self) -> None:
        with contextlib.suppress(WorkerLost):
            await self.call_once(lambda collector: collector.start())
        await self.progress(up_to_date=True)

    async def accept(self, rows: pa.Table) -> None:
        """Stores rows that the run made itself, and returns once they are stored."""

        async def store(collector: Collector) -> None:
            await collector.accept(rows, Checkpoint(_RUNS_OWN, batch=1))
            await collector.progress(up_to_date=True)

        if len(rows):
            await self.call_until_answered(store)

    async def dismiss(self, worker: int) -> Checkpoint:
        return await self.call_until_answered(lambda collector: collector.dismiss(worker))

    async def mark_all_lost(self) -> None:
        await self.call_until_answered(lambda collector: collector.mark_all_lost())

    async def adopt(self, manifest: Manifest) -> None:
        await self.call_until_answered(lambda collector: collector.adopt(manifest))
        await self.progress(up_to_date=True)

    async def progress(self, shown: set[tuple[str, str]] | None = None, *, up_to_date: bool = False) -> Progress:
        """Returns the collector's progress. Unless `up_to_date`, it waits only briefly, since leases wait on it."""
        if up_to_date:
            self._latest = await self.call_until_answered(lambda collector: collector.progress(shown, up_to_date=True))
            assert self._latest
            return self._latest
        assert self._latest
        fresh, timeout = None, asyncio.timeout(_ANSWER_WITHIN_S)
        with contextlib.suppress(WorkerLost, TimeoutError):
            async with timeout:
                fresh = await self.call_once(lambda collector: collector.progress(shown))
        self._unanswered = self._unanswered + 1 if timeout.expired() else 0
        if self._unanswered >= _MOST_UNANSWERED:
            raise TesterOverloaded(f"the collector did not answer for {UNSTORED_FOR_S:.0f} s")
        self._latest = fresh or replace(self._latest, findings=[])
        return self._latest

    @property
    def calibration(self) -> Calibration:
        """The latest calibration that the collector has reported."""
        return self._latest.calibration if self._latest else self._run.manifest.calibration

    async def new_results(self) -> pa.Table:
        try:
            return await self.call_once(lambda collector: collector.new_results())
        except WorkerLost:
            return SCHEMA.empty_table()

    async def close(self) -> Calibration:
        """Closes the collector, once the drivers have closed, and returns the final calibration."""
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
        return await self.call_until_answered(lambda collector: collector.close())
