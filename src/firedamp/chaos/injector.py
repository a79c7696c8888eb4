"""Carries out a fault plan beside the workload, an act at a time, and journals every step before it is taken."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from firedamp.chaos import schedule
from firedamp.chaos.backends.pods import replicas
from firedamp.chaos.backends.pods.pod_fault import PodFault, ScaleDownFault
from firedamp.chaos.backends.pods.replica_picker import ReplicaPicker
from firedamp.chaos.faults import force_rejections
from firedamp.chaos.faults.cancel_and_retry import CancelAndRetry
from firedamp.chaos.faults.engine_hooks import CallHook
from firedamp.chaos.faults.evict_and_revisit import EvictAndRevisit
from firedamp.chaos.faults.saturate_kv import Saturate
from firedamp.chaos.health import NodeHealth
from firedamp.chaos.in_flight_probes import InFlightProbes
from firedamp.chaos.node_fault import NodeFault
from firedamp.chaos.notifier import Notifier
from firedamp.chaos.recovery import Recovery, recover
from firedamp.chaos.schedule import Due, FaultGroup, ScheduledFault
from firedamp.chaos.sender import FaultContext, Proof
from firedamp.drive.protocols import Source
from firedamp.drive.worker_pool import WorkerPool
from firedamp.record import journal
from firedamp.spec import units

TRAFFIC_FAULTS: dict[str, Callable[[FaultContext], Source[Proof]]] = {
    "saturate-kv": Saturate,
    "force-rejections": force_rejections.ForceRejections,
    "cancel-and-retry": CancelAndRetry,
    "evict-and-revisit": EvictAndRevisit,
    "abort-all": CallHook,
    "flush-cache": CallHook,
}
_POLL_S = 0.05
_CALM_REQUESTS, _CALM_REQUESTS_WITHIN_S = 3, 5.0
_UNTIMED_SPAN_S = 10.0  # what a share is taken of, at the least, where the scenario has no duration


class RunAborted(Exception):
    """The target is in no state for more faults or load. The message says why."""


def require_recovery(recovery: Recovery, journal_path: Path, after: str, within_s: float) -> None:
    """For load that was no fault of a plan's."""
    if recovery.after_s is None:
        detail = f"{recovery.detail} {_too_late(within_s)}"
        if recovery.turned_away:
            raise RunAborted(f"we were turned away: after {after}, {detail}")
        journal.append(journal_path, after, "not_recovered", requests=recovery.requests, detail=detail)
        raise RunAborted("the target did not recover")


def _too_late(within_s: float) -> str:
    return f"when the {within_s:g} s of recover_within were over"


class Injector:
    def __init__(self, worker_pool: WorkerPool, journal_path: Path, watcher: Notifier, health: NodeHealth) -> None:
        assert worker_pool.manifest.plan
        self._plan = worker_pool.manifest.plan
        self._worker_pool = worker_pool
        self._journal_path = journal_path
        self._watcher = watcher
        earlier = journal.read(journal_path)  # of a run that is resumed
        over = {entry.fault for entry in earlier if entry.event in ("recovered", "not_recovered", "skipped")}
        self._acts = [
            act
            for act in schedule.acts(worker_pool.manifest)
            if not any(scheduled.name in over for scheduled in act.members)
        ]
        self._health = health
        target, cluster = worker_pool.manifest.target, worker_pool.manifest.target.kubernetes
        self._pickers = (
            {pods.role: ReplicaPicker(target, cluster.place, pods, health) for pods in cluster.pods} if cluster else {}
        )
        self._struck: dict[str, tuple[ScheduledFault, NodeFault]] = {}
        worker_pool.overtime = True
        for act in self._acts:
            for scheduled in act.members:
                self._note(scheduled.name, "planned")

    def _note(self, fault: str, event: journal.Event, **fields: Any) -> None:
        journal.append(self._journal_path, fault, event, at_s=self._worker_pool.timeline.clock_s, **fields)

    def _prove(self, scheduled: ScheduledFault, proof: Proof) -> None:
        self._note(scheduled.name, "injected", **proof._asdict())
        self._watcher.say(f"{scheduled.name}{'' if proof.took_effect else ' had no effect'}: {proof.detail}")

    async def prepare(self) -> None:
        """What must be learnt while all is calm."""
        for scheduled in (
            scheduled for act in self._acts for scheduled in act.members if scheduled.fault.kind == "force-rejections"
        ):
            if "credentials" in force_rejections.kinds(scheduled.fault, self._worker_pool.manifest):
                await self._worker_pool.play(force_rejections.TryBadKeys(await self._setting(scheduled)))
                return

    async def run(self) -> None:
        worker_pool, done = self._worker_pool, set()
        for act, following in itertools.zip_longest(self._acts, self._acts[1:]):
            while not self._is_due(act.due):
                await asyncio.sleep(_POLL_S)
            if (
                worker_pool.timeline.over and id(act.members[0].fault) in done
            ):  # a repeat is not worth making the run longer
                for scheduled in act.members:
                    self._note(scheduled.name, "skipped")
                continue
            done.add(id(act.members[0].fault))
            await self._see_through(act, self._perform(act))
            await self._rest(following.due.share - act.due.share if following and not following.due.seconds else 1.0)
        worker_pool.overtime = False

    async def _see_through(self, act: FaultGroup, performance: Awaitable[None]) -> None:
        """Returns once the target has recovered, and the next calm period has begun."""
        worker_pool = self._worker_pool
        try:
            await performance
            if worker_pool.faults:
                await self._recover(act)
        finally:
            worker_pool.faults.clear()
        worker_pool.calm_period += 1
        await worker_pool.renew()

    async def _rest(self, gap: float) -> None:
        """Calm for at most half the planned gap to the next fault, yet long enough to show how requests fare after."""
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
        return (
            value * (self._worker_pool.manifest.scenario.duration_s or max(_UNTIMED_SPAN_S, so_far_s))
            if is_share
            else value
        )

    async def _setting(self, scheduled: ScheduledFault) -> FaultContext:
        progress = await self._worker_pool.collector.progress()
        nodes = await asyncio.to_thread(replicas.current, self._worker_pool.manifest.target)
        hold_s = self._seconds(scheduled.fault.lasts)
        return FaultContext(
            scheduled.name, scheduled.fault, hold_s, progress.calibration, progress.slowest_calm_s, nodes
        )

    async def _perform(self, act: FaultGroup) -> None:
        lead, *joiners = act.members
        struck = asyncio.Event()

        async def join(scheduled: ScheduledFault) -> None:
            await struck.wait()
            await asyncio.sleep(self._seconds(scheduled.fault.at))
            await self._inject(scheduled, asyncio.Event())

        async with asyncio.TaskGroup() as group:
            for scheduled in joiners:
                group.create_task(join(scheduled))
            await self._inject(lead, struck)
            struck.set()

    async def _announce(self, scheduled: ScheduledFault) -> None:
        self._worker_pool.faults[scheduled.name] = scheduled.fault.on_nodes
        await self._worker_pool.renew()

    async def _inject(self, scheduled: ScheduledFault, struck: asyncio.Event) -> None:
        setting = await self._setting(scheduled)
        if scheduled.fault.on_nodes:
            await self._take_down(scheduled, setting, struck)
        else:
            await self._announce(scheduled)
            self._note(scheduled.name, "injecting", calm_period=self._worker_pool.calm_period)
            struck.set()
            proof = await self._worker_pool.play(TRAFFIC_FAULTS[scheduled.fault.kind](setting))
            self._prove(scheduled, proof)
        self._note(scheduled.name, "ended")

    def _node_fault(self, scheduled: ScheduledFault, setting: FaultContext) -> NodeFault:
        common = scheduled, self._health, self._note, self._watcher, self._worker_pool.manifest
        if not scheduled.nodes[0].replica:
            return NodeFault(*common)
        return (ScaleDownFault if scheduled.fault.kind == "scale-down" else PodFault)(
            *common, self._pickers[scheduled.nodes[0].role], setting
        )

    async def _take_down(self, scheduled: ScheduledFault, setting: FaultContext, struck: asyncio.Event) -> None:
        worker_pool, node_fault = self._worker_pool, self._node_fault(scheduled, setting)
        if obstacle := await node_fault.obstacle():
            self._prove(scheduled, Proof(False, obstacle))
            return
        await worker_pool.play(InFlightProbes(setting))
        await self._announce(scheduled)
        self._struck |= dict.fromkeys(node_fault.names, (scheduled, node_fault))
        try:
            proof = await node_fault.inject(worker_pool.in_flight, worker_pool.calm_period)
            self._prove(scheduled, proof)
            struck.set()
            await self._keep_down(setting)
            if proof.took_effect and (lapse := await node_fault.lapse()):
                self._prove(scheduled, Proof(False, lapse))
        finally:
            undone = await node_fault.undo()
        if not undone:
            raise RunAborted(f"{scheduled.name} could not be undone")

    async def _keep_down(self, setting: FaultContext) -> None:
        await asyncio.sleep(setting.hold_s)

    async def await_nodes(self) -> None:
        """Every node that was ever struck must serve. One may come back, and then die as it loads its model."""
        timeline, within_s = self._worker_pool.timeline, self._worker_pool.manifest.target.recover_within_s
        give_up_s, down = timeline.clock_s + within_s, self._struck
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

    async def _recover(self, act: FaultGroup) -> None:
        worker_pool, began_s = self._worker_pool, self._worker_pool.timeline.clock_s
        await self.await_nodes()
        waited_s = worker_pool.timeline.clock_s - began_s
        progress, left_s = (
            await worker_pool.collector.progress(),
            worker_pool.manifest.target.recover_within_s - waited_s,
        )
        recovery = await worker_pool.play(
            recover(await self._setting(act.members[0]), left_s, progress, worker_pool.manifest)
        )
        if recovery.turned_away:
            raise RunAborted(f"we were turned away: after {' and '.join(worker_pool.faults)}, {recovery.detail}")
        for scheduled in (scheduled for scheduled in act.members if scheduled.name in worker_pool.faults):
            if recovery.after_s is None:
                self._not_recovered(scheduled, recovery.detail, recovery.requests)
            else:
                self._note(scheduled.name, "recovered", recovery_s=waited_s + recovery.after_s)
        if recovery.after_s is None:
            raise RunAborted("the target did not recover")
