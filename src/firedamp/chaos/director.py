"""Carries out a fault plan beside the workload, an act at a time, and journals every step before it is taken."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from firedamp.chaos import rejections, schedule
from firedamp.chaos.cancel import CancelAndRetry
from firedamp.chaos.evict import EvictAndRevisit
from firedamp.chaos.hooks import CallHook
from firedamp.chaos.pods import replicas
from firedamp.chaos.pods.roster import Roster
from firedamp.chaos.pods.strike import PodStrike, ScaleStrike
from firedamp.chaos.recovery import Recovery, recover
from firedamp.chaos.saturate import Saturate
from firedamp.chaos.schedule import Act, Cue, Due
from firedamp.chaos.sender import Proof, Setting
from firedamp.chaos.sight import Sight
from firedamp.chaos.strike import Strike
from firedamp.chaos.witnesses import Witnesses
from firedamp.drive.crew import Crew
from firedamp.drive.seams import Source
from firedamp.record import journal
from firedamp.report.progress import Watcher
from firedamp.spec import units

TRAFFIC_FAULTS: dict[str, Callable[[Setting], Source[Proof]]] = {
    "saturate-kv": Saturate,
    "force-rejections": rejections.ForceRejections,
    "cancel-and-retry": CancelAndRetry,
    "evict-and-revisit": EvictAndRevisit,
    "abort-all": CallHook,
    "flush-cache": CallHook,
}
_POLL_S = 0.05
_CALM_REQUESTS, _CALM_REQUESTS_WITHIN_S = 3, 5.0
_UNTIMED_SPAN_S = 10.0  # what a share is taken of, at the least, where the scenario has no duration


class Abandoned(Exception):
    """The target is in no state for more faults or load. The message says why."""


def require_recovery(recovery: Recovery, journal_path: Path, after: str, within_s: float) -> None:
    """For load that was no fault of a plan's."""
    if recovery.after_s is None:
        detail = f"{recovery.detail} {_too_late(within_s)}"
        if recovery.turned_away:
            raise Abandoned(f"we were turned away: after {after}, {detail}")
        journal.append(journal_path, after, "not_recovered", requests=recovery.requests, detail=detail)
        raise Abandoned("the target did not recover")


def _too_late(within_s: float) -> str:
    return f"when the {within_s:g} s of recover_within were over"


class Director:
    def __init__(self, crew: Crew, journal_path: Path, watcher: Watcher, sight: Sight) -> None:
        assert crew.manifest.plan
        self._plan = crew.manifest.plan
        self._crew = crew
        self._journal_path = journal_path
        self._watcher = watcher
        earlier = journal.read(journal_path)  # of a run that is resumed
        over = {entry.fault for entry in earlier if entry.event in ("recovered", "not_recovered", "skipped")}
        self._acts = [act for act in schedule.acts(crew.manifest) if not any(cue.name in over for cue in act.cues)]
        self._sight = sight
        target, cluster = crew.manifest.target, crew.manifest.target.kubernetes
        self._rosters = (
            {pods.role: Roster(target, cluster.place, pods, sight) for pods in cluster.pods} if cluster else {}
        )
        self._struck: dict[str, tuple[Cue, Strike]] = {}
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
        crew, done = self._crew, set()
        for act, following in itertools.zip_longest(self._acts, self._acts[1:]):
            while not self._is_due(act.due):
                await asyncio.sleep(_POLL_S)
            if crew.timeline.over and id(act.cues[0].fault) in done:  # a repeat is not worth making the run longer
                for cue in act.cues:
                    self._note(cue.name, "skipped")
                continue
            done.add(id(act.cues[0].fault))
            await self._see_through(act, self._perform(act))
            await self._rest(following.due.share - act.due.share if following and not following.due.seconds else 1.0)
        crew.overtime = False

    async def _see_through(self, act: Act, performance: Awaitable[None]) -> None:
        """Returns once the target has recovered, and the next calm period has begun."""
        crew = self._crew
        try:
            await performance
            if crew.faults:
                await self._recover(act)
        finally:
            crew.faults.clear()
        crew.calm_period += 1
        await crew.renew()

    async def _rest(self, gap: float) -> None:
        """Calm for at most half the planned gap to the next fault, yet long enough to show how requests fare after."""
        timeline = self._crew.timeline
        sent, give_up_s = timeline.sent, timeline.clock_s + _CALM_REQUESTS_WITHIN_S
        await asyncio.sleep(min(self._seconds(self._plan.rest), self._seconds(f"{50 * max(gap, 0):f}%")))
        while timeline.sent < sent + _CALM_REQUESTS and timeline.clock_s < give_up_s:
            await asyncio.sleep(_POLL_S)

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
        nodes = await asyncio.to_thread(replicas.current, self._crew.manifest.target)
        hold_s = self._seconds(cue.fault.lasts)
        return Setting(cue.name, cue.fault, hold_s, progress.calibration, progress.slowest_calm_s, nodes)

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

    def _strike(self, cue: Cue, setting: Setting) -> Strike:
        common = cue, self._sight, self._note, self._watcher, self._crew.manifest
        if not cue.nodes[0].replica:
            return Strike(*common)
        return (ScaleStrike if cue.fault.kind == "scale-down" else PodStrike)(
            *common, self._rosters[cue.nodes[0].role], setting
        )

    async def _take_down(self, cue: Cue, setting: Setting, struck: asyncio.Event) -> None:
        crew, strike = self._crew, self._strike(cue, setting)
        if obstacle := await strike.obstacle():
            self._prove(cue, Proof(False, obstacle))
            return
        await crew.play(Witnesses(setting))
        await self._announce(cue)
        self._struck |= dict.fromkeys(strike.names, (cue, strike))
        try:
            proof = await strike.inject(crew.in_flight, crew.calm_period)
            self._prove(cue, proof)
            struck.set()
            await self._keep_down(setting)
            if proof.took_effect and (lapse := await strike.lapse()):
                self._prove(cue, Proof(False, lapse))
        finally:
            undone = await strike.undo()
        if not undone:
            raise Abandoned(f"{cue.name} could not be undone")

    async def _keep_down(self, setting: Setting) -> None:
        await asyncio.sleep(setting.hold_s)

    async def await_nodes(self) -> None:
        """Every node that was ever struck must serve. One may come back, and then die as it loads its model."""
        timeline, within_s = self._crew.timeline, self._crew.manifest.target.recover_within_s
        give_up_s, down = timeline.clock_s + within_s, self._struck
        while down := {name: each for name, each in down.items() if not await each[1].is_back(name)}:
            if timeline.clock_s >= give_up_s:
                for name, (cue, strike) in down.items():
                    strike.leave_outstanding(name, "it did not come back up")
                    self._not_recovered(cue, f"{name} was still down", [])
                raise Abandoned("the target did not recover")
            await asyncio.sleep(4 * _POLL_S)

    def _not_recovered(self, cue: Cue, why: str, requests: list[str]) -> None:
        detail = f"{why} {_too_late(self._crew.manifest.target.recover_within_s)}"
        self._note(cue.name, "not_recovered", requests=requests, detail=detail)

    async def _recover(self, act: Act) -> None:
        crew, began_s = self._crew, self._crew.timeline.clock_s
        await self.await_nodes()
        waited_s = crew.timeline.clock_s - began_s
        progress, left_s = await crew.collector.progress(), crew.manifest.target.recover_within_s - waited_s
        recovery = await crew.play(recover(await self._setting(act.cues[0]), left_s, progress, crew.manifest))
        if recovery.turned_away:
            raise Abandoned(f"we were turned away: after {' and '.join(crew.faults)}, {recovery.detail}")
        for cue in (cue for cue in act.cues if cue.name in crew.faults):
            if recovery.after_s is None:
                self._not_recovered(cue, recovery.detail, recovery.requests)
            else:
                self._note(cue.name, "recovered", recovery_s=waited_s + recovery.after_s)
        if recovery.after_s is None:
            raise Abandoned("the target did not recover")
