"""Starts, leases and stops a run's drivers and collector, wherever they are hosted."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable
from typing import TypeVar

import pyarrow as pa
from msgspec.structs import replace

from firedamp.drive.budget import Budget
from firedamp.drive.collector_handle import CollectorHandle
from firedamp.drive.driver import Source
from firedamp.drive.driver_handle import DriverHandle
from firedamp.drive.protocols import Lease, Stopped
from firedamp.drive.sources import ExtendedWorkload, Workload
from firedamp.drive.supervisor import WorkerFactory
from firedamp.drive.timeline import Timeline
from firedamp.drive.unstored import UnstoredFailures, failing_rows
from firedamp.record.manifest import Manifest
from firedamp.record.rows import RequestRole
from firedamp.record.store import Location
from firedamp.record.summary import Finding
from firedamp.spec.keys import Keys
from firedamp.traffic.arrivals import Share

T = TypeVar("T")

_CLOSING_POLL_S = 0.25
_SALVAGE_WITHIN_S = 10.0


async def _if_answered(call: Awaitable[T]) -> T | None:
    with contextlib.suppress(Exception):
        return await asyncio.wait_for(call, _SALVAGE_WITHIN_S)
    return None


class WorkerPool:
    def __init__(
        self,
        host: WorkerFactory,
        manifest: Manifest,
        keys: Keys,
        path: Location,
        budget: Budget,
        timeline: Timeline,
        serial: int,
    ) -> None:
        self.manifest = manifest
        self.timeline = timeline
        self.collector = CollectorHandle(self, host, path, budget)
        shares = [Share(at, manifest.workers) for at in range(manifest.workers)]
        self.drivers = [DriverHandle(self, self.collector, host, keys, share, serial) for share in shares]
        self.collector.drivers = self.drivers
        self.gaps = list(manifest.gaps)
        self.in_flight = self.unstored_rows = 0
        self.faults: dict[str, bool] = {}  # those under way, and whether each is a node fault
        self.calm_period = 0
        self.needs_more_load = False
        self.grace_ends_s: dict[str, float] = {}  # by the tenant whose key was revoked, on the run's clock
        self.next_indices: dict[int, int] = {}  # by phase

    async def start(self) -> None:
        await asyncio.gather(self.collector.start(), *(driver.start() for driver in self.drivers))
        self.timeline.start()
        await self.renew()

    def lease(self) -> Lease:
        return Lease(
            self.timeline.clock_s,
            list(self.faults),
            any(self.faults.values()),
            self.manifest.target.recover_within_s if self.faults else 0.0,
            self.calm_period,
            self.needs_more_load,
            [tenant for tenant, ends_s in self.grace_ends_s.items() if ends_s <= self.timeline.clock_s],
            time.time() - self.timeline.clock_s,
        )

    async def renew(self) -> None:
        """Renews every driver's lease. Once this returns, all that answer promptly know of the faults under way."""
        await asyncio.gather(*(driver.renew() for driver in self.drivers))
        statuses = [driver.status for driver in self.drivers]
        self.in_flight = sum(status.in_flight for status in statuses)
        self.unstored_rows = sum(status.unstored_rows for status in statuses)
        self.timeline.sent = sum(status.sent for status in statuses)

    @property
    def held_back_s(self) -> float:
        return max(driver.status.held_back_s for driver in self.drivers)

    async def play(self, source: Source[T]) -> T:
        """Plays a source on one driver, and returns its result. It raises Stopped if the driver was stopped first."""
        if isinstance(result := await self.drivers[0].play(source), Stopped):
            raise Stopped
        return result

    async def play_phase(self, phase: int, shares: list[Workload] | None = None) -> None:
        await self._play_on_all(shares or [Workload(phase) for _ in self.drivers])
        await self.renew()

    async def extend_workload(self, role: RequestRole) -> None:
        """Carries on with the scenario's main phase for as long as `needs_more_load` is set."""
        main = self.manifest.scenario.main_phase
        await self.renew()
        await self._play_on_all([ExtendedWorkload(main, self.next_indices.get(main, 0), role) for _ in self.drivers])

    async def _play_on_all(self, shares: list[Workload]) -> None:
        reached = await asyncio.gather(
            *(driver.play(share) for driver, share in zip(self.drivers, shares, strict=True))
        )
        phase = shares[0].phase
        self.next_indices[phase] = max(
            self.next_indices.get(phase, 0), *(0 if isinstance(index, Stopped) else index for index in reached)
        )

    async def drain(self) -> None:
        await asyncio.gather(*(driver.drain() for driver in self.drivers))

    async def stop(self, *, hang_up: bool) -> None:
        await asyncio.gather(*(driver.stop(hang_up=hang_up) for driver in self.drivers))

    async def salvage(self, shown: set[tuple[str, str]], own_rows: pa.Table) -> tuple[list[Finding], pa.Table]:
        """Returns the collector's findings that are yet to be shown, and the failing rows that may not be stored.

        It is for a run that has gone wrong, so it passes over any part that doesn't answer, and replaces none.
        `own_rows` are those that the run made itself.
        """
        manifest = replace(self.manifest, calibration=self.collector.calibration)
        calls = [driver.worker.play(UnstoredFailures(manifest)) for driver in self.drivers]
        of_collector, of_drivers = await asyncio.gather(
            _if_answered(self.collector.worker.salvage(shown)), asyncio.gather(*map(_if_answered, calls))
        )
        findings, held_rows = of_collector or ([], None)
        tables = [failing_rows([own_rows], manifest), held_rows, *of_drivers]
        return findings, pa.concat_tables(rows for rows in tables if isinstance(rows, pa.Table))

    async def close_drivers(self) -> list[BaseException]:
        """Closes the drivers and returns their errors. Meanwhile it goes on replacing any worker that is lost."""
        closing = asyncio.gather(*(driver.close() for driver in self.drivers), return_exceptions=True)
        while not (await asyncio.wait([closing], timeout=_CLOSING_POLL_S))[0]:
            await asyncio.gather(self.collector.progress(), self.renew(), return_exceptions=True)
        for driver in self.drivers:
            driver.cancel_replacement()
        return [error for error in closing.result() if error]
