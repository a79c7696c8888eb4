"""Sends the load of one step of a capacity search."""

import asyncio
import time
from dataclasses import dataclass

from firedamp.drive.driver import Driver
from firedamp.drive.sources import Paced
from firedamp.traffic import arrivals


@dataclass
class StepSource(Paced):
    """Sends this driver's share of an open-loop phase, for as long as the lease's `needs_more_load` asks for load.

    Conversations go on to the end of the last phase, or the measured window would begin with none under way.
    """

    phase: int
    first_index: int

    async def play(self, driver: Driver) -> None:
        phases, began_at = driver.manifest.scenario.phases[self.phase :], self.began_at(driver)
        ends_at = began_at + sum(phase.duration_s or 0.0 for phase in phases)
        for at, due_s in arrivals.schedule(phases[0], driver.manifest.seed, driver.share):
            if not driver.lease.needs_more_load:
                return
            if not self.has_row(self.phase, index := self.first_index + at):
                recipe = driver.recipes.workload(self.phase, index, due_s)
                await self.launch_when_due(driver, self.phase, index, recipe, began_at + due_s, ends_at)
        await driver.outbox.deliver()
        await asyncio.sleep(began_at + (phases[0].duration_s or 0.0) - time.monotonic())
