"""Holds a plan's faults for as long as some work takes, in place of the plan's own times."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec.structs import replace

from firedamp.chaos.health import NodeHealth
from firedamp.chaos.injector import Injector
from firedamp.chaos.notifier import Notifier
from firedamp.chaos.schedule import ScheduledFault
from firedamp.chaos.sender import FaultContext, Proof
from firedamp.drive.worker_pool import WorkerPool
from firedamp.spec.errors import InputError
from firedamp.spec.plan import Plan
from firedamp.spec.target import Target

_SPARE_S = 2.0


def held(plan: Plan, target: Target, seconds: float) -> Plan:
    """The plan, with its faults together from the start. Only those made of traffic go by `seconds`."""
    if any(fault.every for fault in plan.faults) or not all(fault.overlap for fault in plan.faults[1:]):
        raise InputError(
            f"capacity holds a plan's faults through each step, and those of {plan.name} come one after another; "
            "give a plan with one fault, like prefill-down, or with faults that overlap"
        )
    for fault in plan.faults:
        if fault.kind != "scale-down" and target.kubernetes and target.kubernetes.of(fault.role):
            raise InputError(
                f"capacity holds a fault through each step, and Kubernetes would undo a {fault.kind} of pods at once; "
                "give a plan that scales down, like scale-down-prefill"
            )
    lasts = f"{seconds + _SPARE_S:.3f}s"
    return replace(plan, faults=[replace(fault, at="0s", lasts=lasts, phase=None) for fault in plan.faults])


class SteadyInjector(Injector):
    def __init__(self, worker_pool: WorkerPool, journal_path: Path, watcher: Notifier, health: NodeHealth) -> None:
        super().__init__(worker_pool, journal_path, watcher, health)
        (self._act,) = self._acts
        self._in_place = {scheduled.name: asyncio.Event() for scheduled in self._act.members}
        self._released = asyncio.Event()

    @property
    def only_on_nodes(self) -> bool:
        return all(scheduled.fault.on_nodes for scheduled in self._act.members)

    async def around(self, work: Callable[[], Awaitable[None]]) -> None:
        """Returns once the target has recovered. However this ends, each fault is undone as it unwinds."""
        await self._see_through(self._act, self._perform_around(work))

    async def _perform_around(self, work: Callable[[], Awaitable[None]]) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._perform(self._act))
            for event in self._in_place.values():
                await event.wait()
            await work()
            self._released.set()

    async def _announce(self, scheduled: ScheduledFault) -> None:
        await super()._announce(scheduled)
        if not scheduled.fault.on_nodes:
            self._in_place[scheduled.name].set()

    def _prove(self, scheduled: ScheduledFault, proof: Proof) -> None:
        super()._prove(scheduled, proof)
        self._in_place[scheduled.name].set()

    async def _keep_down(self, setting: FaultContext) -> None:
        await self._released.wait()
