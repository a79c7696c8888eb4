"""A run's drivers and collector, wherever they are hosted."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from firedamp.drive.collector import Collector
from firedamp.drive.driver import Driver
from firedamp.drive.seams import Lease, Source, Stopped
from firedamp.drive.sources import Overtime, Workload
from firedamp.drive.timeline import Timeline
from firedamp.record.manifest import Manifest
from firedamp.record.rows import RequestRole

T = TypeVar("T")


@dataclass
class Host:
    """Makes drivers and collectors: in this process, or as stand-ins for actors whose methods are awaited alike."""

    collector: Callable[..., Collector] = Collector
    driver: Callable[..., Driver] = Driver


class Crew:
    def __init__(self, manifest: Manifest, collector: Collector, drivers: list[Driver], timeline: Timeline) -> None:
        self.manifest = manifest
        self.collector = collector
        self.drivers = drivers
        self.timeline = timeline
        self.in_flight = 0
        self.faults: dict[str, bool] = {}  # those under way, and whether each is a node fault
        self.calm_period = 0
        self.overtime = False
        self.grace_ends_s: dict[str, float] = {}  # by the tenant whose key was revoked, on the run's clock
        self.next_indices: dict[int, int] = {}  # by phase

    async def start(self) -> None:
        await asyncio.gather(self.collector.start(), *(driver.start() for driver in self.drivers))
        await self.renew()

    async def renew(self) -> None:
        """Renews every driver's lease. Once this returns, they all know of the faults under way."""
        excused_s = self.manifest.target.recover_within_s if self.faults else 0.0
        lease = Lease(
            self.timeline.clock_s,
            list(self.faults),
            any(self.faults.values()),
            excused_s,
            self.calm_period,
            self.overtime,
            [tenant for tenant, ends_s in self.grace_ends_s.items() if ends_s <= self.timeline.clock_s],
        )
        counts = await asyncio.gather(*(driver.renew(lease) for driver in self.drivers))
        self.in_flight, self.timeline.sent = map(sum, zip(*counts, strict=True))

    async def play(self, source: Source[T]) -> T:
        """Plays a source on one driver. It must return something other than None."""
        if (result := await self.drivers[0].play(source)) is None:
            raise Stopped
        return result

    async def play_phase(self, phase: int) -> None:
        await self._play_on_all(Workload(phase))
        await self.renew()

    async def play_overtime(self, role: RequestRole) -> None:
        """Carries on with the scenario's main phase for as long as `overtime` is set."""
        main = self.manifest.scenario.main_phase
        await self.renew()
        await self._play_on_all(Overtime(main, self.next_indices.get(main, 0), role))

    async def _play_on_all(self, source: Workload) -> None:
        reached = await asyncio.gather(*(driver.play(replace(source)) for driver in self.drivers))
        self.next_indices[source.phase] = max(source.first_index, *(index or 0 for index in reached))

    async def drain(self) -> None:
        await asyncio.gather(*(driver.drain() for driver in self.drivers))

    async def stop(self, *, hang_up: bool) -> None:
        await asyncio.gather(*(driver.stop(hang_up=hang_up) for driver in self.drivers))
