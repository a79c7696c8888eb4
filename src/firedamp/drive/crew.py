"""A run's drivers and collector, wherever they are hosted."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from firedamp.drive.collector import Collector
from firedamp.drive.driver import Driver
from firedamp.drive.seams import Lease, Source, Stopped
from firedamp.drive.sources import Workload
from firedamp.drive.timeline import Serials, Timeline
from firedamp.record.manifest import Manifest

T = TypeVar("T")


@dataclass
class Host:
    """Makes drivers and collectors: in this process, or as stand-ins for actors whose methods are awaited alike."""

    collector: Callable[..., Collector] = Collector
    driver: Callable[..., Driver] = Driver


class Crew:
    def __init__(
        self, manifest: Manifest, collector: Collector, drivers: list[Driver], timeline: Timeline, serials: Serials
    ) -> None:
        self.manifest = manifest
        self.collector = collector
        self.drivers = drivers
        self.timeline = timeline
        self.serials = serials
        self.in_flight = 0
        self.faults: dict[str, bool] = {}  # those under way, and whether each is a node fault

    async def start(self) -> None:
        await asyncio.gather(self.collector.start(), *(driver.start() for driver in self.drivers))
        await self.renew()

    async def renew(self) -> None:
        """Renews every driver's lease. Once this returns, they all know of the faults under way."""
        excused_s = self.manifest.target.recover_within_s if self.faults else 0.0
        lease = Lease(self.timeline.clock_s, list(self.faults), any(self.faults.values()), excused_s)
        counts = await asyncio.gather(*(driver.renew(lease) for driver in self.drivers))
        self.in_flight, self.timeline.sent = map(sum, zip(*counts, strict=True))

    async def play(self, source: Source[T]) -> T:
        """Plays a source on one driver. It must return something other than None."""
        if (result := await self.drivers[0].play(source)) is None:
            raise Stopped
        return result

    async def play_phase(self, phase: int) -> None:
        await asyncio.gather(*(driver.play(Workload(phase)) for driver in self.drivers))
        await self.renew()

    async def drain(self) -> None:
        await asyncio.gather(*(driver.drain() for driver in self.drivers))

    async def stop(self, *, hang_up: bool) -> None:
        await asyncio.gather(*(driver.stop(hang_up=hang_up) for driver in self.drivers))
