"""Injects a plan's faults when episodes ask for them, in place of the plan's own times."""

import asyncio
import dataclasses
import itertools
from collections.abc import Callable, Coroutine
from typing import TypeVar

from msgspec.structs import replace

from firedamp.chaos import nodes, schedule
from firedamp.chaos.engine_hooks import EngineHookFault
from firedamp.chaos.fault import ScheduledFault, kinds_of
from firedamp.chaos.injector import Injector
from firedamp.chaos.schedule import Due, FaultGroup
from firedamp.chaos.sender import FaultContext
from firedamp.record.journal import Entry
from firedamp.spec.episode import Episode, EpisodeFault
from firedamp.spec.errors import InputError
from firedamp.spec.plan import Fault, Plan

T = TypeVar("T")

_LASTS = "1s"


def as_asked_for(fault: Fault) -> EpisodeFault:
    return EpisodeFault(fault.kind, fault.role)


def episode_plan(plan: Plan | None, episode: Episode | None) -> Plan | None:
    """Returns one of each of a plan's faults that an episode can have. Those made of traffic are what episodes are."""
    faults = {
        as_asked_for(fault): replace(fault, at="0s", lasts=_LASTS, phase=None, every=None, overlap=False)
        for fault in (plan.faults if plan else [])
        if fault.on_nodes or fault.kind in kinds_of(EngineHookFault)
    }
    if episode and episode.fault and replace(episode.fault, at_s=0.0) not in faults:
        raise InputError(f"the episode has the fault {episode.fault}; give --chaos a plan that has it too")
    if plan and not faults:
        raise InputError(
            f"the faults of {plan.name} are made of traffic, as episodes are; give a plan with faults on nodes, like "
            "kill-prefill, or with an engine's hooks"
        )
    return plan and replace(plan, faults=list(faults.values()))


class EpisodeInjector(Injector):
    def _schedule(self, earlier: list[Entry]) -> list[FaultGroup]:
        self._numbers = itertools.count(1 + len({entry.fault for entry in earlier}))
        return []

    async def _context(self, scheduled: ScheduledFault) -> FaultContext:
        return dataclasses.replace(await super()._context(scheduled), has_traffic=True)

    async def during(self, asked: EpisodeFault, play: Callable[[], Coroutine[None, None, T]]) -> T:
        """Injects a fault into a play, and returns the play's result once the target has recovered."""
        fault = next(each for each in self._plan.faults if as_asked_for(each) == replace(asked, at_s=0.0))
        group = FaultGroup(Due(0.0), schedule.choose_nodes([fault], self._worker_pool.manifest, self._numbers))
        playing = asyncio.create_task(play())

        async def inject() -> None:
            await asyncio.sleep(asked.at_s)
            await self._inject_group(group)

        try:
            await self._run_and_recover(group, inject())
            return await playing
        finally:
            playing.cancel()

    async def restart_nodes(self) -> bool:
        """Kills and starts each node that the plan may kill, one at a time, and waits for the target to recover.

        Returns whether any was restarted. As in any fault, a node that is down already is left alone.
        """
        kills = {fault.role: fault for fault in self._plan.faults if fault.kind == "kill"}
        members = [
            ScheduledFault(f"restart-{node.role}-{next(self._numbers)}", kills[node.role], [node])
            for node in self._worker_pool.manifest.target.nodes
            if node.role in kills and nodes.can_inject(node, kills[node.role])
        ]

        restarted: list[str] = []

        async def restart_each() -> None:
            for scheduled in members:
                await self._inject_group(FaultGroup(Due(0.0), [scheduled]))
                await self.await_nodes()
            restarted.extend(self._worker_pool.faults)

        if members:
            await self._run_and_recover(FaultGroup(Due(0.0), members), restart_each())
        return bool(restarted)
