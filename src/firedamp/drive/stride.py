"""The source of a capacity step."""

import asyncio
import time
from dataclasses import dataclass

from firedamp.drive.driver import Driver
from firedamp.drive.sources import launch_when_due
from firedamp.traffic import arrivals


@dataclass
class Stride:
    """This driver's share of an open-loop phase, for as long as the lease's `overtime` asks for load.

    Conversations go on to the end of the last phase, or the measured window would begin with none under way.
    """

    phase: int
    first_index: int

    async def play(self, driver: Driver) -> None:
        phases, began_at = driver.manifest.scenario.phases[self.phase :], time.monotonic()
        ends_at = began_at + sum(phase.duration_s or 0.0 for phase in phases)
        for index, due_s in arrivals.schedule(phases[0], driver.manifest.seed, driver.share):
            if not driver.lease.overtime:
                return
            recipe = driver.recipes.workload(self.phase, self.first_index + index, due_s)
            await launch_when_due(driver, self.phase, recipe, began_at + due_s, ends_at)
        await asyncio.sleep(began_at + (phases[0].duration_s or 0.0) - time.monotonic())
