"""Holds a plan's faults for as long as some work takes, in place of the plan's own times."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec.structs import replace

from firedamp.chaos.fault import NodeFaultKind, Notifier, ScheduledFault, kind_named
from firedamp.chaos.health import NodeHealth
from firedamp.chaos.injector import Injector
from firedamp.chaos.sender import FaultContext, Proof
from firedamp.drive.worker_pool import WorkerPool
from firedamp.spec.errors import InputError
from firedamp.spec.plan import Plan
from firedamp.spec.target import Target

_SPARE_S = 2.0


def steady_plan(plan: Plan, target: Target, seconds: float) -> Plan:
    """Returns the plan with its faults together from the start. Only those made of traffic go by `seconds`."""
    if any(fault.every for fault in plan.faults) or not all(fault.overlap for fault in plan.faults[1:]):
        raise InputError(
            f"capacity holds a plan's faults through each step, and those of {plan.name} come one after another; "
            "give a plan with one fault, like prefill-down, or with faults that overlap"
        )
    for fault in plan.faults:
        on_pods = target.kubernetes and target.kubernetes.of(fault.role)
        if on_pods and not kind_named(fault.kind, NodeFaultKind).stays_down_on_pods:
            raise InputError(
                f"capacity holds a fault through each step, and Kubernetes would undo a {fault.kind} of pods at once; "
                "give a plan that scales down, like scale-down-prefill"
            )
    lasts = f"{seconds + _SPARE_S:.3f}s"
    return replace(plan, faults=[replace(fault, at="0s", lasts=lasts, phase=None) for fault in plan.faults])


class SteadyInjector(Injector):
    def __init__(self, worker_pool: WorkerPool, journal_path: Path, notifier: Notifier, health: NodeHealth) -> None:
        super().__init__(worker_pool, journal_path, notifier, health)
        (self._group,) = self._groups
        self._in_place = {scheduled.name: asyncio.Event() for scheduled in self._group.members}
        self._released = asyncio.Event()

    @property
    def only_on_nodes(self) -> bool:
        return all(scheduled.fault.on_nodes for scheduled in self._group.members)

    async def around(self, work: Callable[[], Awaitable[None]]) -> None:
        """Does the work under the faults, and waits for recovery. However this ends, each fault is undone."""
        await self._run_and_recover(self._group, self._inject_around(work))

    async def _inject_around(self, work: Callable[[], Awaitable[None]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._inject_group(self._group))
            for event in self._in_place.values():
                await event.wait()
            await work()
            self._released.set()

    async def _tell_drivers(self, scheduled: ScheduledFault) -> None:
        await super()._tell_drivers(scheduled)
        if not scheduled.fault.on_nodes:
            self._in_place[scheduled.name].set()

    def _record_proof(self, scheduled: ScheduledFault, proof: Proof) -> None:
        super()._record_proof(scheduled, proof)
        self._in_place[scheduled.name].set()

    async def _keep_down(self, context: FaultContext) -> None:
        await self._released.wait()
