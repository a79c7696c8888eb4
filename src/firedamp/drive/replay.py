"""Replays a trace. The run reads the file and hands its rows out a little early, since workers share no disk."""

import asyncio
import itertools
import math
from dataclasses import dataclass

from firedamp.drive.crew import Crew
from firedamp.drive.driver import Driver
from firedamp.drive.sources import launch_when_due
from firedamp.traffic import traces
from firedamp.traffic.trace_files import Row

_BATCH_ROWS = 256
_START_IN_S = 0.2
_AHEAD_S = 2.0


@dataclass
class Replay:
    rows: list[tuple[int, Row]]
    began_s: float  # on the run's clock
    speed: float

    async def play(self, driver: Driver) -> None:
        for index, row in self.rows:
            recipe = traces.recipe(driver.recipes, index, row, self.speed, driver.serial())
            await launch_when_due(
                driver, 0, recipe, driver.monotonic_at(self.began_s + row.at_s / self.speed), math.inf
            )


async def replay(crew: Crew, trace: traces.TraceFile) -> None:
    assert crew.manifest.scenario.trace
    speed, rows = crew.manifest.scenario.trace.speed, enumerate(trace.rows())
    began_s, workers = crew.timeline.clock_s + _START_IN_S, len(crew.drivers)
    async with asyncio.TaskGroup() as group:
        while batch := await asyncio.to_thread(lambda: list(itertools.islice(rows, _BATCH_ROWS))):
            await asyncio.sleep(began_s + batch[0][1].at_s / speed - _AHEAD_S - crew.timeline.clock_s)
            for at, driver in enumerate(crew.drivers):
                group.create_task(driver.play(Replay(batch[at::workers], began_s, speed)))
    await crew.renew()
