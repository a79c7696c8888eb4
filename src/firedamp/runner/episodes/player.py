"""Plays episodes on a run's drivers, judges each play at once, and sees that the target still serves afterwards."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Self

import numpy as np

from firedamp.chaos.episode_injector import EpisodeInjector
from firedamp.chaos.injector import RunAborted, require_recovery
from firedamp.chaos.recovery import recover
from firedamp.chaos.sender import FaultContext
from firedamp.drive.episode_source import EpisodeSource
from firedamp.drive.protocols import Stopped
from firedamp.judge.columns import Columns
from firedamp.judge.outcomes import judge, with_floor
from firedamp.judge.symptoms import NEED_A_CONTROL, judged_answers, symptoms
from firedamp.record.hunt import Geometry
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Record, to_table
from firedamp.runner.episodes.geometry import MeasureGeometry
from firedamp.runner.load import Load
from firedamp.spec.episode import ERROR, WRONG_ANSWER, Episode
from firedamp.spec.plan import Fault

_QUEUE_MARGIN = 4
_JUST_BEFORE_S = 0.5
_KEPT_PLAYS = 12  # for each that is played at once
_PRIOR_SLIPS, _PRIOR_RARITIES, _PRIOR_ANSWERS = 1.0, 0.1, 50


class Play(NamedTuple):
    episode: Episode
    records: dict[str, Record]  # by the name of each request
    symptoms: dict[str, list[str]]  # the requests that showed each, the proofs first

    @property
    def proof(self) -> str | None:
        return next((symptom for symptom in self.symptoms if symptom not in NEED_A_CONTROL), None)

    @property
    def unserved(self) -> list[str]:
        """The requests that met silence or an error."""
        silent = [name for name, record in self.records.items() if record.ending == "deadline"]
        return silent + self.symptoms.get(ERROR, [])

    @property
    def span_s(self) -> tuple[float, float]:
        records = self.records.values()
        return min(each.sent_s for each in records), max(each.ended_s for each in records)

    def is_near(self, other: "Play") -> bool:
        """Whether it was under way during the other, or just before."""
        return self.span_s[0] <= other.span_s[1] and self.span_s[1] >= other.span_s[0] - _JUST_BEFORE_S


def queue_s(episode: Episode, geometry: Geometry) -> float:
    """Returns the longest that its own requests may keep one waiting: far longer than they take in turn when idle."""
    return _QUEUE_MARGIN * sum(map(geometry.work_s, episode.requests.values()))


class Player:
    def __init__(self, load: Load, geometry: Geometry) -> None:
        self.load, self.geometry = load, geometry
        pool = self._pool = load.worker_pool
        self._injector = pool.manifest.plan and EpisodeInjector(
            pool, load.folder.journal, load.watcher, load.node_health()
        )
        self._seen: Counter[str] = Counter()  # of bystanders and controls: the answers, and those with each symptom
        self._recovering = asyncio.Lock()
        self.sent_tokens = 0
        self.latest = deque[Play](maxlen=_KEPT_PLAYS * self.lanes)  # replays too, since any may harm another
        self.on_wedge: Callable[[Play], Awaitable[None]] | None = None  # hears of the play that the target died in

    @classmethod
    async def on(cls, load: Load, geometry: Geometry | None = None) -> Self:
        pool = load.worker_pool
        if not geometry:
            load.show("measuring")
            geometry = await pool.play(MeasureGeometry(max(pool.manifest.calibration.fastest_s, default=0)))
        player = cls(load, geometry)
        if player._injector:
            await player._injector.prepare()
        return player

    @property
    def manifest(self) -> Manifest:
        return self._pool.manifest

    @property
    def clock_s(self) -> float:
        return self._pool.timeline.clock_s

    def usual_share(self, symptom: str) -> float:
        """Returns the share of plain answers that have this symptom, which for a weak model is large."""
        if symptom not in NEED_A_CONTROL:
            return 0.0
        prior = _PRIOR_SLIPS if symptom == WRONG_ANSWER else _PRIOR_RARITIES
        return (self._seen[symptom] + prior) / (self._seen["answers"] + _PRIOR_ANSWERS)

    @property
    def lanes(self) -> int:
        """How many episodes may be played at once."""
        return self.manifest.workers * self.geometry.at_once

    async def play(self, episode: Episode, lane: int = 0, **how: Any) -> Play:
        """`lane` chooses the driver, and `how` has the other fields of the `EpisodeSource`."""
        source = EpisodeSource(episode, self.geometry, self.lanes * queue_s(episode, self.geometry), **how)

        async def play() -> Play:
            if isinstance(records := await self._pool.drivers[lane % len(self._pool.drivers)].play(source), Stopped):
                raise Stopped
            self.latest.append(played := self._judged(source, records))
            return played

        return await (self._injector.during(episode.fault, play) if self._injector and episode.fault else play())

    def _judged(self, source: EpisodeSource, records: dict[str, Record]) -> Play:
        manifest, names = self.manifest, np.array(list(records))
        rows = Columns(judge(with_floor(to_table(list(records.values())), manifest), manifest).rows, manifest)
        masks = symptoms(rows)
        shown = {symptom: names[found].tolist() for symptom, found in masks.items() if found.any()}
        self.sent_tokens += sum(record.prompt_tokens for record in records.values())
        # A fault must not make its own symptom seem usual.
        is_plain = rows.ordinary | rows.among("arm", "control", "cold")
        self._seen.update({symptom: int((found & is_plain).sum()) for symptom, found in masks.items()})
        self._seen["answers"] += int(((judged_answers(rows) | masks[ERROR]) & is_plain).sum())
        return Play(source.episode, records, shown)

    async def await_service(self, plays: list[Play]) -> None:
        """After silence or an error, waits until the target serves again.

        One that stays wedged fails the run. Its nodes are then restarted if the plan may kill them, or else this
        raises RunAborted.
        """
        if first := next((play for play in plays if play.unserved), None):
            async with self._recovering:
                await self._recover(first)

    async def _recover(self, after: Play) -> None:
        step, within_s = self.load.step, self.manifest.target.recover_within_s
        self.load.show("recovering")
        progress = await self._pool.collector.progress()
        context = FaultContext("recovery", Fault("force-rejections"), 0, progress.calibration, progress.slowest_calm_s)
        recovery = await self._pool.play(recover(context, within_s, progress, self.manifest))
        try:
            require_recovery(recovery, self.load.folder.journal, "an episode", within_s)
        except RunAborted:
            if self.on_wedge and not recovery.turned_away:
                await self.on_wedge(after)
            if recovery.turned_away or not (self._injector and await self._injector.restart_nodes()):
                raise
        self.load.show(step)
