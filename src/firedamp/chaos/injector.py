"""Carries out a fault plan beside the workload, a group at a time, and journals every step before it is taken."""

import asyncio
import itertools
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

from firedamp.chaos import nodes, schedule
from firedamp.chaos.backends.pods import replicas
from firedamp.chaos.fault import Notifier, ScheduledFault, TrafficFault, TrafficFaultSource, kinds_of
from firedamp.chaos.health import NodeHealth
from firedamp.chaos.in_flight_probes import InFlightProbes
from firedamp.chaos.nodes import NodeFault, NodeFaultServices
from firedamp.chaos.recovery import Recovery, recover
from firedamp.chaos.schedule import Due, FaultGroup
from firedamp.chaos.sender import FaultContext, Proof
from firedamp.drive.worker_pool import WorkerPool
from firedamp.record import journal
from firedamp.spec import units
from firedamp.spec.target import Node

_POLL_S = 0.05
_CALM_REQUESTS, _CALM_REQUESTS_WITHIN_S = 3, 5.0
_UNTIMED_SPAN_S = 10.0  # what a share is taken of, at the least, where the scenario has no duration


class RunAborted(Exception):
    """The target is in no state for more faults or load. The message says why."""


def require_recovery(recovery: Recovery, journal_path: Path, after: str, within_s: float) -> None:
    """Raises RunAborted unless the target recovered from load that was not a plan's fault."""
    if recovery.after_s is None:
        detail = f"{recovery.detail} {_too_late(within_s)}"
        if recovery.turned_away:
            raise RunAborted(f"we were turned away: after {after}, {detail}")
        journal.append(journal_path, after, "not_recovered", requests=recovery.requests, detail=detail)
        raise RunAborted("the target did not recover")


def _too_late(within_s: float) -> str:
    return f"when the {within_s:g} s of recover_within were over"


class Injector:
    """Injects each group of faults when it is due, and waits for the target to recover."""

    def __init__(self, worker_pool: WorkerPool, journal_path: Path, notifier: Notifier, health: NodeHealth) -> None:
        assert worker_pool.manifest.plan
        self._plan = worker_pool.manifest.plan
        self._worker_pool = worker_pool
        self._journal_path = journal_path
        self._notifier = notifier
        self._health = health
        services = NodeFaultServices(worker_pool.manifest, health, self._note, notifier)
        self._factories = {backend: backend.fault_factory(services) for backend in nodes.backends()}
        self._taken_down: dict[str, tuple[ScheduledFault, NodeFault]] = {}
        self._up_at_first: list[Node] = []
        self._groups = self._schedule(journal.read(journal_path))

    def _schedule(self, earlier: list[journal.Entry]) -> list[FaultGroup]:
        """Journals the groups that are still to come. A run that is resumed has `earlier` entries."""
        over = {entry.fault for entry in earlier if entry.event in ("recovered", "not_recovered", "skipped")}
        groups = [
            group
            for group in schedule.fault_groups(self._worker_pool.manifest)
            if not any(scheduled.name in over for scheduled in group.members)
        ]
        self._worker_pool.needs_more_load = True
        for group in groups:
            for scheduled in group.members:
                self._note(scheduled.name, "planned")
        return groups

    def _note(self, fault: str, event: journal.Event, **fields: Any) -> None:
        journal.append(self._journal_path, fault, event, at_s=self._worker_pool.timeline.clock_s, **fields)

    def _record_proof(self, scheduled: ScheduledFault, proof: Proof) -> None:
        self._note(scheduled.name, "injected", **proof._asdict())
        self._notifier.say(f"{scheduled.name}{'' if proof.took_effect else ' had no effect'}: {proof.detail}")

    async def prepare(self) -> None:
        """Lets each kind of fault learn, once, how the target behaves before any fault."""
        stated = self._worker_pool.manifest.target.stated_nodes  # pods come and go by themselves
        down = await self._down(stated)
        self._up_at_first = [node for node in stated if node not in down]
        unprepared = kinds_of(TrafficFault)
        for scheduled in (scheduled for group in self._groups for scheduled in group.members):
            kind = unprepared.get(scheduled.fault.kind)
            if kind and kind.needs_preparation(scheduled.fault, self._worker_pool.manifest):
                del unprepared[kind.name]
                await self._worker_pool.play(TrafficFaultSource(await self._context(scheduled), only_prepares=True))

    async def run(self) -> None:
        worker_pool, done = self._worker_pool, set()
        for group, following in itertools.zip_longest(self._groups, self._groups[1:]):
            while not self._is_due(group.due):
                await asyncio.sleep(_POLL_S)
            # A repeat is not worth making the run longer.
            if worker_pool.timeline.over and id(group.members[0].fault) in done:
                for scheduled in group.members:
                    self._note(scheduled.name, "skipped")
                continue
            done.add(id(group.members[0].fault))
            await self._run_and_recover(group, self._inject_group(group))
            await self._rest(following.due.share - group.due.share if following and not following.due.seconds else 1.0)
        worker_pool.needs_more_load = False

    async def _run_and_recover(self, group: FaultGroup, injection: Awaitable[None]) -> None:
        """Awaits the injection and then the target's recovery, and begins the next calm period."""
        worker_pool = self._worker_pool
        try:
            await injection
            if worker_pool.faults:
                await self._recover(group)
        finally:
            worker_pool.faults.clear()
        worker_pool.calm_period += 1
        await worker_pool.renew()

    async def _rest(self, gap: float) -> None:
        """Waits for at most half the planned gap to the next fault, yet long enough to show how requests now fare."""
        timeline = self._worker_pool.timeline
        sent, give_up_s = timeline.sent, timeline.clock_s + _CALM_REQUESTS_WITHIN_S
        await asyncio.sleep(min(self._seconds(self._plan.rest), self._seconds(f"{50 * max(gap, 0):f}%")))
        while timeline.sent < sent + _CALM_REQUESTS and timeline.clock_s < give_up_s:
            await asyncio.sleep(_POLL_S)

    def _is_due(self, due: Due) -> bool:
        timeline = self._worker_pool.timeline
        begun = timeline.phase_began_s[due.phase :]
        return timeline.over or bool(
            begun and timeline.share_done >= due.share and timeline.clock_s >= begun[0] + due.seconds
        )

    def _seconds(self, span: str) -> float:
        value, is_share = units.moment(span)
        timeline = self._worker_pool.timeline
        so_far_s = 0.0 if timeline.over else timeline.elapsed_s / max(timeline.share_done, 0.05)
        whole_s = self._worker_pool.manifest.scenario.duration_s or max(_UNTIMED_SPAN_S, so_far_s)
        return value * whole_s if is_share else value

    async def _context(self, scheduled: ScheduledFault) -> FaultContext:
        progress = await self._worker_pool.collector.progress()
        current = await asyncio.to_thread(replicas.current, self._worker_pool.manifest.target)
        hold_s = self._seconds(scheduled.fault.lasts)
        return FaultContext(
            scheduled.name, scheduled.fault, hold_s, progress.calibration, progress.slowest_calm_s, current
        )

    async def _inject_group(self, group: FaultGroup) -> None:
        first, *overlapping = group.members
        in_place = asyncio.Event()

        async def join(scheduled: ScheduledFault) -> None:
            await in_place.wait()
            await asyncio.sleep(self._seconds(scheduled.fault.at))
            await self._inject(scheduled, asyncio.Event())

        async with asyncio.TaskGroup() as tasks:
            for scheduled in overlapping:
                tasks.create_task(join(scheduled))
            await self._inject(first, in_place)
            in_place.set()

    async def _tell_drivers(self, scheduled: ScheduledFault) -> None:
        self._worker_pool.faults[scheduled.name] = scheduled.fault.on_nodes
        await self._worker_pool.renew()

    async def _inject(self, scheduled: ScheduledFault, in_place: asyncio.Event) -> None:
        context = await self._context(scheduled)
        if scheduled.fault.on_nodes:
            await self._take_down(scheduled, context, in_place)
        else:
            await self._tell_drivers(scheduled)
            self._note(scheduled.name, "injecting", calm_period=self._worker_pool.calm_period)
            in_place.set()
            proof = await self._worker_pool.play(TrafficFaultSource(context))
            self._record_proof(scheduled, proof)
        self._note(scheduled.name, "ended")

    async def _take_down(self, scheduled: ScheduledFault, context: FaultContext, in_place: asyncio.Event) -> None:
        worker_pool, backend = self._worker_pool, nodes.backend_for(scheduled.nodes[0], scheduled.fault.kind)
        node_fault = self._factories[backend](scheduled, context)
        if obstacle := await node_fault.obstacle():
            self._record_proof(scheduled, Proof(False, obstacle))
            return
        await worker_pool.play(InFlightProbes(context))
        await self._tell_drivers(scheduled)
        self._taken_down |= dict.fromkeys(node_fault.names, (scheduled, node_fault))
        try:
            proof = await node_fault.inject(worker_pool.in_flight, worker_pool.calm_period)
            self._record_proof(scheduled, proof)
            in_place.set()
            await self._keep_down(context)
            if proof.took_effect and (why := await node_fault.ended_early()):
                self._record_proof(scheduled, Proof(False, why))
        finally:
            undone = await node_fault.undo()
        if not undone:
            raise RunAborted(f"{scheduled.name} could not be undone")

    async def _keep_down(self, context: FaultContext) -> None:
        await asyncio.sleep(context.hold_s)

    async def await_nodes(self) -> None:
        """Waits until every node that was ever taken down serves. One may come back, then die loading its model."""
        timeline, within_s = self._worker_pool.timeline, self._worker_pool.manifest.target.recover_within_s
        give_up_s, down = timeline.clock_s + within_s, self._taken_down
        while down := {name: each for name, each in down.items() if not await each[1].is_back(name)}:
            if timeline.clock_s >= give_up_s:
                for name, (scheduled, node_fault) in down.items():
                    node_fault.leave_outstanding(name, "it did not come back up")
                    self._not_recovered(scheduled, f"{name} was still down", [])
                raise RunAborted("the target did not recover")
            await asyncio.sleep(4 * _POLL_S)

    def _not_recovered(self, scheduled: ScheduledFault, why: str, requests: list[str]) -> None:
        detail = f"{why} {_too_late(self._worker_pool.manifest.target.recover_within_s)}"
        self._note(scheduled.name, "not_recovered", requests=requests, detail=detail)

    async def _down(self, asked: list[Node]) -> list[Node]:
        ups = await asyncio.gather(*map(self._health.serves, asked))
        return [node for node, is_up in zip(asked, ups, strict=True) if not is_up]

    async def _with_every_node(self, recovery: Recovery, probed_s: float, left_s: float) -> Recovery:
        """A fault may bring down a node that it never touched, which a router then hides from the probes."""
        timeline, down = self._worker_pool.timeline, self._up_at_first
        while recovery.after_s is not None and (down := await self._down(down)):
            if (after_s := timeline.clock_s - probed_s) >= left_s:
                return Recovery(None, [], f"{', '.join(node.name for node in down)} had gone down, and was not back")
            recovery = recovery._replace(after_s=after_s)
            await asyncio.sleep(4 * _POLL_S)
        return recovery

    async def _recover(self, group: FaultGroup) -> None:
        worker_pool, began_s = self._worker_pool, self._worker_pool.timeline.clock_s
        await self.await_nodes()
        waited_s = worker_pool.timeline.clock_s - began_s
        progress = await worker_pool.collector.progress()
        left_s = worker_pool.manifest.target.recover_within_s - waited_s
        recovery = await worker_pool.play(
            recover(await self._context(group.members[0]), left_s, progress, worker_pool.manifest)
        )
        recovery = await self._with_every_node(recovery, began_s + waited_s, left_s)
        if recovery.turned_away:
            raise RunAborted(f"we were turned away: after {' and '.join(worker_pool.faults)}, {recovery.detail}")
        for scheduled in (scheduled for scheduled in group.members if scheduled.name in worker_pool.faults):
            if recovery.after_s is None:
                self._not_recovered(scheduled, recovery.detail, recovery.requests)
            else:
                self._recovered(scheduled, waited_s + recovery.after_s)
        if recovery.after_s is None:
            raise RunAborted("the target did not recover")

    def _recovered(self, scheduled: ScheduledFault, after_s: float) -> None:
        """Journals a recovery, with no time if one of the fault's nodes may still be starting."""
        unwatched = {name for each, fault in self._taken_down.values() if each is scheduled for name in fault.unwatched}
        gaps = [f"the return of {name} to service (it has no url)" for name in sorted(unwatched)]
        self._note(scheduled.name, "recovered", recovery_s=None if gaps else after_s, not_covered=gaps)
