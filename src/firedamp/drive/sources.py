"""The sources that every run uses: a phase of the workload, and a list of recipes."""

import asyncio
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from firedamp.drive.driver import Driver
from firedamp.record.rows import Recipe, Record
from firedamp.traffic import arrivals

BACK_OFF_S = 0.1  # keeps a closed loop from spinning against a target that fails at once


@dataclass
class Workload:
    """This driver's share of one phase. An open loop leaves its last requests in flight; a closed one awaits them."""

    phase: int

    async def play(self, driver: Driver) -> None:
        phase = driver.manifest.scenario.phases[self.phase]
        began_at = time.monotonic()
        ends_at = began_at + (phase.duration_s or math.inf)
        if phase.concurrency:
            slots, indices = arrivals.turns(phase, driver.share)
            await asyncio.gather(*(self._slot(driver, indices, ends_at) for _ in range(slots)))
            return
        for index, due_s in arrivals.schedule(phase, driver.manifest.seed, driver.share):
            recipe = driver.recipes.workload(self.phase, index, due_s)
            await asyncio.sleep(began_at + due_s - time.monotonic())
            driver.launch(recipe, began_at + due_s)
        if phase.duration_s and not phase.requests:
            await asyncio.sleep(ends_at - time.monotonic())

    async def _slot(self, driver: Driver, indices: Iterator[int], ends_at: float) -> None:
        while time.monotonic() < ends_at and (index := next(indices, None)) is not None:
            record = await driver.send(driver.recipes.workload(self.phase, index))
            if not record.answer_chars:
                await asyncio.sleep(BACK_OFF_S - (record.total_s or 0))


@dataclass
class Batch:
    """Sends these recipes in order, so many at a time, and returns their records.

    It gives up at the first that meets silence, since each of the rest would wait out its deadline too.
    """

    recipes: list[Recipe]
    concurrency: int = 1
    records: list[Record] = field(default_factory=list)  # as they are launched; each is filled in when it ends

    async def play(self, driver: Driver) -> list[Record]:
        waiting = iter(self.recipes)

        async def slot() -> None:
            for recipe in waiting:
                await driver.until_leased()
                flight = driver.launch(recipe)
                self.records.append(flight.record)
                await asyncio.shield(flight.done)
                if any(record.ending == "deadline" for record in self.records):
                    return

        await asyncio.gather(*(slot() for _ in range(self.concurrency)))
        return self.records
