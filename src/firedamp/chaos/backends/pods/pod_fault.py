"""One fault on pods. Its replicas are chosen again as it strikes, since those that were planned may be long gone."""

import asyncio
import contextlib
import functools
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from firedamp.chaos import in_flight_probes, nodes
from firedamp.chaos.backends.pods import cluster_journal, processes, removal, replicas, scaling
from firedamp.chaos.backends.pods.api import ClusterError
from firedamp.chaos.backends.pods.replica_picker import ReplicaPicker
from firedamp.chaos.health import NodeHealth
from firedamp.chaos.node_fault import NodeFault, Note
from firedamp.chaos.notifier import Notifier
from firedamp.chaos.schedule import ScheduledFault
from firedamp.chaos.sender import FaultContext, Proof, prompt_tokens
from firedamp.judge.floor import fastest_s
from firedamp.record.journal import Scale, Undo
from firedamp.record.manifest import Manifest
from firedamp.spec.pods import Pod
from firedamp.spec.target import Node

_SHOWS_WITHIN_S = 15.0
_POLL_S = 0.2
_BEAT_EVERY_S = 2.0


async def _soon(condition: Callable[[], Awaitable[bool]], within_s: float) -> bool:
    give_up_at = time.monotonic() + within_s
    while not (holds := await condition()) and time.monotonic() < give_up_at:
        await asyncio.sleep(_POLL_S)
    return holds


class PodFault(NodeFault):
    """Kills or drains. There is nothing to undo: the pods' controller brings others."""

    def __init__(
        self,
        scheduled: ScheduledFault,
        health: NodeHealth,
        note: Note,
        watcher: Notifier,
        manifest: Manifest,
        picker: ReplicaPicker,
        setting: FaultContext,
    ) -> None:
        super().__init__(scheduled, health, note, watcher, manifest)
        self._place, self._pods = picker.place, picker.pods
        self._picker = picker
        self._setting = setting
        self._standing: list[Node] = []
        self._victims: list[Node] = []

    @property
    def names(self) -> list[str]:
        return [f"a {self._pods.role} replica"]

    async def is_back(self, name: str) -> bool:
        return await self._picker.is_whole()

    async def obstacle(self) -> str | None:
        scheduled, planned = self._cue, {node.name for node in self._cue.nodes}
        try:
            self._standing = await self._picker.standing(scheduled.fault.selector)
        except ClusterError as error:
            return str(error)
        able = [node for node in self._standing if nodes.can(node, scheduled.fault)]
        if scheduled.fault.kind != "scale-down" and not scheduled.fault.process:
            able = [node for node in able if node.replica and node.replica.controller]  # or nothing brings it back
        if not scheduled.fault.selector and len(able) < len(planned):
            return f"only {len(able)} {scheduled.fault.role} replica(s) could be struck by then"
        if scheduled.fault.selector and not 0 < len(able) <= len(planned):
            return f"{scheduled.fault.selector!r} matched {len(able)} Ready replica(s) by then, not {len(planned)}"
        self._victims = sorted(able, key=lambda node: node.name not in planned)[: len(planned)]
        return self._beyond_radius(len(self._standing), len(self._victims))

    async def inject(self, in_flight: int, calm_period: int) -> Proof:
        try:
            async with self._picker.striking:
                if obstacle := await self.obstacle():
                    return Proof(False, obstacle)
                work = await asyncio.gather(*map(self._health.work_on, self._victims))
                await self._node_fault(calm_period)
            return await self._prove(in_flight, work)
        except ClusterError as error:
            return Proof(False, str(error))

    async def _node_fault(self, calm_period: int) -> None:
        fault, pods = self._cue.fault, replicas.pods_of(self._victims)
        self._note(self._cue.name, "injecting", calm_period=calm_period, detail=", ".join(pod.name for pod in pods))
        await self._picker.note_strike(self._standing)
        subjects = [replicas.pods_of([node]) for node in self._victims] if fault.process else [[pod] for pod in pods]
        failures = await self._to_the_end(self._hit, subjects)
        if any(failures):
            struck = [each[0].name for each, failure in zip(subjects, failures, strict=True) if not failure]
            raise ClusterError("; ".join(filter(None, failures)) + f"; only {', '.join(struck)} went" * bool(struck))

    def _hit(self, pods: list[Pod]) -> str | None:
        """Why it missed, if it did."""
        fault = self._cue.fault
        try:
            if fault.process:
                wound = processes.kill(self._place, pods, fault.process)
                self._picker.wounds.append(wound)
            elif remove := {"kill": removal.delete, "drain": removal.evict}.get(fault.kind):
                remove(self._place, *pods)
            else:
                return f"{fault.kind!r} is not a fault that a pod can have"
        except ClusterError as error:
            return str(error)
        return None

    async def _await_gone(self) -> None:
        """A pod that is terminating may go on serving for all of its grace."""
        pods = replicas.pods_of(self._victims)

        async def gone() -> bool:
            there = [await asyncio.to_thread(replicas.still_there, self._place, pod) for pod in pods]
            return not any(there) and not any([await self._answers(node) for node in self._victims])

        within_s = _SHOWS_WITHIN_S + max(pod.grace_s for pod in pods) * (self._cue.fault.kind != "kill")
        if not await _soon(gone, within_s):
            raise ClusterError(f"{', '.join(pod.name for pod in pods)} had not gone after {within_s:g} s")

    async def _prove(self, in_flight: int, work: list[int | None]) -> Proof:
        fault, pods = self._cue.fault, replicas.pods_of(self._victims)
        names = ", ".join(pod.name for pod in pods)
        if fault.process:  # whether the rest of the engine notices is part of what is tested
            return self._proof(f"{fault.process} in {names}", in_flight, work)
        await self._await_gone()
        proof = self._proof(names, in_flight, work)
        return proof._replace(not_covered=proof.not_covered + self._spared())

    def _spared(self) -> tuple[str, ...]:
        """An engine that drains on SIGTERM can finish a quick prefill in the grace that every deleted pod gets."""
        fault, calibration = self._cue.fault, self._setting.calibration
        if fault.kind != "kill" or fault.role not in ("prefill", "engine"):
            return ()
        tokens = prompt_tokens(fault, self._manifest, in_flight_probes.PROMPT_SHARE)
        if fastest_s(calibration, tokens) * (1 - in_flight_probes.PREFILL_SHARE) > removal.KUBELET_GRACE_S:
            return ()
        return (
            f"a prefill cut off part-way (one of {tokens:,} tokens may end in the {removal.KUBELET_GRACE_S:g} s that "
            "even a deleted pod gets; raise the fault's prompt_tokens, or name a process)",
        )


class ScaleDownFault(PodFault):
    """Scales down. For as long as that lasts it beats in the cluster's journal, and looks out for a revert."""

    _keeping: asyncio.Task[None] | None = None
    _reverted: str | None = None

    async def _node_fault(self, calm_period: int) -> None:
        scheduled, place = self._cue, self._place
        workload = await asyncio.to_thread(scaling.workload_behind, place, self._pods, self._victims[0])
        size = await asyncio.to_thread(scaling.size_to_shrink, place, self._pods, workload, scheduled.fault.count)
        await asyncio.to_thread(cluster_journal.check_free, place, workload)
        before, by = size.spec.replicas, f"{scheduled.name} ({secrets.token_hex(4)})"
        self._scale = Scale(workload, size.metadata.uid, before, before - scheduled.fault.count, by)
        where = socket.gethostname(), str(Path.cwd())
        self._undos = [Undo(str(workload), scheduled.fault.kind, *where, place=place, scale=self._scale)]
        self._note(scheduled.name, "injecting", undo=self._undos, calm_period=calm_period)
        await self._picker.note_strike(self._standing)
        await self._to_the_end(functools.partial(scaling.shrink, place), [self._scale])
        self._keeping = asyncio.create_task(self._keep_down())
        # A StatefulSet removes its pods one after another.
        in_turn_s = (scheduled.fault.count - 1) * max(pod.grace_s for pod in replicas.pods_of(self._standing))
        if not await _soon(self._has_shrunk, _SHOWS_WITHIN_S + in_turn_s) or self._reverted:
            went = f"{len(self._victims)} Ready replica(s) went, not {scheduled.fault.count}"
            raise ClusterError(self._reverted or f"{workload} was scaled to {self._scale.down}, and {went}")

    async def _has_shrunk(self) -> bool:
        left = {node.name for node in await self._picker.standing()}
        self._victims = [node for node in self._standing if node.name not in left]
        return bool(self._reverted) or len(self._victims) >= self._cue.fault.count

    async def _prove(self, in_flight: int, work: list[int | None]) -> Proof:
        await self._await_gone()
        scale, names = self._scale, ", ".join(pod.name for pod in replicas.pods_of(self._victims))
        return Proof(True, f"scaled {scale.workload} from {scale.before} to {scale.down}, which removed {names}")

    async def _keep_down(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_EVERY_S)
            with contextlib.suppress(ClusterError):
                await asyncio.to_thread(cluster_journal.beat, self._place, self._scale)
                await self._look()

    async def _look(self) -> None:
        scale = self._scale
        if (now := (await asyncio.to_thread(scaling.size, self._place, scale.workload)).spec.replicas) > scale.down:
            self._reverted = f"{scale.workload} was scaled to {scale.down}, and something else set it back to {now}"
        elif await asyncio.to_thread(cluster_journal.is_struck_out, self._place, scale):
            self._reverted = self._reverted or f"a guardian restored {scale.workload} before the fault was over"

    async def lapse(self) -> str | None:
        try:
            await self._look()
        except ClusterError as error:
            return self._reverted or f"{self._scale.workload} is not known to have stayed down: {error}"
        return self._reverted

    async def undo(self) -> bool:
        if self._keeping:
            self._keeping.cancel()
        return await super().undo()
