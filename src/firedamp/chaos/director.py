"""Carries out a fault plan beside the workload, and journals every step."""

import asyncio
import contextlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import aiohttp

from firedamp.chaos import kill, process
from firedamp.drive.crew import Crew
from firedamp.record import journal
from firedamp.spec import units
from firedamp.spec.plan import Fault, Plan
from firedamp.spec.target import Node
from firedamp.wire.client import Client

_POLL_S = 0.05


class Director:
    def __init__(self, plan: Plan, crew: Crew, journal_path: Path) -> None:
        self._faults = {f"{f.kind}-{f.role}-{at}": f for at, f in enumerate(plan.faults, 1)}
        self._crew = crew
        self._journal_path = journal_path
        for name in self._faults:
            self._note(name, "planned")

    def _note(self, fault: str, event: Any, **fields: Any) -> None:
        entry = journal.Entry(
            fault=fault, event=event, at=datetime.now(UTC), at_s=self._crew.timeline.clock_s, **fields
        )
        journal.append(self._journal_path, entry)

    async def _wait(self, span: str, *, from_now: bool) -> None:
        timeline = self._crew.timeline
        value, is_share = units.moment(span)

        def position() -> float:
            return timeline.share_done if is_share else timeline.elapsed_s

        end = value + from_now * position()
        while position() < end and not timeline.over:
            await asyncio.sleep(_POLL_S)

    async def run(self) -> None:
        for name, fault in self._faults.items():
            await self._wait(fault.at, from_now=False)
            while not self._crew.in_flight and not self._crew.timeline.over:
                await self._crew.renew()
                await asyncio.sleep(_POLL_S)
            if not self._crew.timeline.over:
                await self._carry_out(name, fault)

    async def _carry_out(self, name: str, fault: Fault) -> None:
        crew = self._crew
        nodes = kill.victims(fault, crew.manifest.target)
        undo = kill.undo_for(nodes)
        crew.faults[name] = True
        await crew.renew()
        self._note(name, "injecting", undo=undo)
        try:
            gone = await kill.inject(undo)
            detail = f"killed {', '.join(gone) or 'no node'} with {crew.in_flight} requests in flight"
            self._note(name, "injected", took_effect=len(gone) == len(nodes) and crew.in_flight > 0, detail=detail)
            await self._wait(fault.lasts, from_now=True)
        finally:
            for step in undo:
                process.restore(step)
            self._note(name, "undone")
        try:
            async with asyncio.timeout(crew.manifest.target.recover_within_s):
                for node in nodes:
                    while not await _serves(node):
                        await asyncio.sleep(0.2)
            self._note(name, "recovered")
        except TimeoutError:
            self._note(name, "not_recovered", detail="a node did not come back in time")
        del crew.faults[name]


async def _serves(node: Node) -> bool:
    if not node.url:
        return bool(node.process and process.find(node.process))
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with Client(node.url) as client:
            return (await client.get("/health", key=None))[0] == 200
    return False
