"""Carries out a fault plan beside the workload, an act at a time, and journals every step before it is taken."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from firedamp.chaos import nodes, rejections, schedule
from firedamp.chaos.cancel import CancelAndRetry
from firedamp.chaos.evict import EvictAndRevisit
from firedamp.chaos.hooks import CallHook
from firedamp.chaos.recovery import Recover, Recovery
from firedamp.chaos.saturate import Saturate
from firedamp.chaos.schedule import Act, Cue, Due
from firedamp.chaos.sender import Proof, Setting
from firedamp.chaos.witnesses import Witnesses
from firedamp.drive.crew import Crew
from firedamp.drive.seams import Source
from firedamp.record import journal
from firedamp.record.journal import Undo
from firedamp.report.progress import Watcher
from firedamp.spec import units
from firedamp.spec.target import Node
from firedamp.wire import engine
from firedamp.wire.client import Client

T = TypeVar("T")

TRAFFIC_FAULTS: dict[str, Callable[[Setting], Source[Proof]]] = {
    "saturate-kv": Saturate,
    "force-rejections": rejections.ForceRejections,
    "cancel-and-retry": CancelAndRetry,
    "evict-and-revisit": EvictAndRevisit,
    "abort-all": CallHook,
    "flush-cache": CallHook,
}
_DONE = {"kill": "killed", "drain": "drained", "pause": "froze"}
_POLL_S = 0.05
_UNTIMED_SPAN_S = 10.0  # what a share is taken of, at the least, where the scenario has no duration


class Abandoned(Exception):
    """The target is in no state for more faults or load. The message says why."""


class Director:
    def __init__(self, crew: Crew, journal_path: Path, watcher: Watcher) -> None:
        assert crew.manifest.plan
        self._plan = crew.manifest.plan
        self._crew = crew
        self._journal_path = journal_path
        self._watcher = watcher
        self._acts = schedule.acts(crew.manifest)
        crew.overtime = True
        for act in self._acts:
            for cue in act.cues:
                self._note(cue.name, "planned")

    def _note(self, fault: str, event: journal.Event, **fields: Any) -> None:
        journal.append(self._journal_path, fault, event, at_s=self._crew.timeline.clock_s, **fields)

    def _prove(self, cue: Cue, proof: Proof) -> None:
        self._note(cue.name, "injected", **proof._asdict())
        self._watcher.say(f"{cue.name}{'' if proof.took_effect else ' had no effect'}: {proof.detail}")

    async def prepare(self) -> None:
        """What must be learnt while all is calm."""
        for cue in (cue for act in self._acts for cue in act.cues if cue.fault.kind == "force-rejections"):
            if "credentials" in rejections.kinds(cue.fault, self._crew.manifest):
                await self._crew.play(rejections.TryBadKeys(await self._setting(cue)))
                return

    async def run(self) -> None:
        crew = self._crew
        for act in self._acts:
            while not self._is_due(act.due):
                await asyncio.sleep(_POLL_S)
            try:
                await self._perform(act)
                if crew.faults:
                    await self._recover(act)
            finally:
                crew.faults.clear()
            crew.calm_period += 1
            await crew.renew()
            await asyncio.sleep(self._seconds(self._plan.rest))
        crew.overtime = False

    def _is_due(self, due: Due) -> bool:
        timeline = self._crew.timeline
        begun = timeline.phase_began_s[due.phase :]
        return timeline.over or bool(
            begun and timeline.share_done >= due.share and timeline.clock_s >= begun[0] + due.seconds
        )

    def _seconds(self, span: str) -> float:
        value, is_share = units.moment(span)
        timeline = self._crew.timeline
        so_far_s = 0.0 if timeline.over else timeline.elapsed_s / max(timeline.share_done, 0.05)
        return (
            value * (self._crew.manifest.scenario.duration_s or max(_UNTIMED_SPAN_S, so_far_s)) if is_share else value
        )

    async def _setting(self, cue: Cue) -> Setting:
        progress = await self._crew.collector.progress()
        return Setting(
            cue.name, cue.fault, self._seconds(cue.fault.lasts), progress.calibration, progress.slowest_calm_s
        )

    async def _perform(self, act: Act) -> None:
        lead, *joiners = act.cues
        struck = asyncio.Event()

        async def join(cue: Cue) -> None:
            await struck.wait()
            await asyncio.sleep(self._seconds(cue.fault.at))
            await self._inject(cue, asyncio.Event())

        async with asyncio.TaskGroup() as group:
            for cue in joiners:
                group.create_task(join(cue))
            await self._inject(lead, struck)
            struck.set()

    async def _announce(self, cue: Cue) -> None:
        self._crew.faults[cue.name] = cue.fault.on_nodes
        await self._crew.renew()

    async def _inject(self, cue: Cue, struck: asyncio.Event) -> None:
        setting = await self._setting(cue)
        if cue.fault.on_nodes:
            await self._take_down(cue, setting, struck)
        else:
            await self._announce(cue)
            self._note(cue.name, "injecting", calm_period=self._crew.calm_period)
            struck.set()
            proof = await self._crew.play(TRAFFIC_FAULTS[cue.fault.kind](setting))
            self._prove(cue, proof)
        self._note(cue.name, "ended")

    async def _take_down(self, cue: Cue, setting: Setting, struck: asyncio.Event) -> None:
        crew, kind = self._crew, cue.fault.kind
        if obstacle := await self._obstacle(cue):
            self._prove(cue, Proof(False, obstacle))
            return
        undos = [nodes.undo_for(node, kind) for node in cue.nodes]
        await crew.play(Witnesses(setting))
        await self._announce(cue)
        in_flight = crew.in_flight
        self._note(cue.name, "injecting", undo=undos, calm_period=crew.calm_period)
        try:
            failures = await _to_the_end(nodes.inject, undos)
            self._prove(cue, _node_proof(cue, failures, in_flight))
            struck.set()
            await asyncio.sleep(setting.hold_s)
        finally:
            undone = await _to_the_end(lambda undo: self._undo(cue.name, undo), undos)
        if not all(undone):
            raise Abandoned(f"{cue.name} could not be undone")

    async def _obstacle(self, cue: Cue) -> str | None:
        """The blast radius counts the nodes that are up now, not those that the target's file lists."""
        peers = [node for node in self._crew.manifest.target.nodes if node.role == cue.fault.role]
        ups = await asyncio.gather(*(self._serves(node, cue.fault.kind) for node in peers))
        up = [node for node, is_up in zip(peers, ups, strict=True) if is_up]
        if down := [node.name for node in cue.nodes if node not in up]:
            return f"{', '.join(down)} was down already"
        if len(up) - len(cue.nodes) < self._plan.blast_radius.leave_standing:
            return f"only {len(up)} {cue.fault.role} node(s) were up, so it would have gone beyond the blast radius"
        return None

    def _undo(self, fault: str, undo: Undo) -> bool:
        failure = nodes.restore(undo, may_be_draining=False)
        with contextlib.suppress(OSError):  # a full disk must not keep the other nodes down
            self._note(fault, "undo_failed" if failure else "undone", node=undo.node, detail=failure or "")
        if failure:
            self._watcher.alarm(f"UNDO FAILED: {undo.node} is still down after {fault}: {failure}")
        return not failure

    async def _serves(self, node: Node, kind: str) -> bool:
        if not await asyncio.to_thread(nodes.is_up, node, kind):
            return False
        if not node.url:
            return True
        async with Client.to(self._crew.manifest.target, None, node.url) as client:
            return await engine.is_healthy(client, None)

    async def _recover(self, act: Act) -> None:
        crew = self._crew
        within_s, began_s = crew.manifest.target.recover_within_s, crew.timeline.clock_s
        cues = [cue for cue in act.cues if cue.name in crew.faults]
        down = [(node, cue.fault.kind) for cue in cues for node in cue.nodes]
        while (
            down := [pair for pair in down if not await self._serves(*pair)]
        ) and crew.timeline.clock_s < began_s + within_s:
            await asyncio.sleep(4 * _POLL_S)
        waited_s = crew.timeline.clock_s - began_s
        if down:
            recovery = Recovery(None, [], f"{down[0][0].name} was still down")
        else:
            longest = (await crew.collector.progress()).longest_useful_tokens
            long_tokens = min(longest, round(0.9 * (crew.manifest.target.limits.tokens or longest)))
            recovery = await crew.play(Recover(await self._setting(act.cues[0]), within_s - waited_s, long_tokens))
        for cue in cues:
            if recovery.after_s is None:
                detail = f"{recovery.detail} when the {within_s:g} s of recover_within were over"
                self._note(cue.name, "not_recovered", requests=recovery.requests, detail=detail)
            else:
                self._note(cue.name, "recovered", recovery_s=waited_s + recovery.after_s)
        if recovery.after_s is None:
            raise Abandoned("the target did not recover")


def _node_proof(cue: Cue, failures: list[str | None], in_flight: int) -> Proof:
    if problems := [f"{node.name}: {failure}" for node, failure in zip(cue.nodes, failures, strict=True) if failure]:
        return Proof(False, "; ".join(problems))
    detail = f"{_DONE[cue.fault.kind]} {', '.join(node.name for node in cue.nodes)} with {in_flight} requests in flight"
    return Proof(in_flight > 0 or cue.fault.kind != "kill", detail)


async def _to_the_end(step: Callable[[Undo], T], undos: list[Undo]) -> list[T]:
    """Takes a blocking step for each node at once. A cancellation waits, or an undo could overtake its fault."""
    steps = asyncio.gather(*(asyncio.to_thread(step, undo) for undo in undos))
    try:
        return await asyncio.shield(steps)
    except asyncio.CancelledError:
        await steps
        raise
