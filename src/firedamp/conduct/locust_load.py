"""The body of a Locust session: its users ask for requests, and its statistics follow the stored rows.

A user hears only that its request has ended. The judgement reaches Locust apart from that, once it is on disk, so a
request counts whether or not its user is still there. Locust is the last to leave, for the same reason.
"""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from firedamp.chaos.director import Abandoned, Director
from firedamp.chaos.schedule import Due
from firedamp.chaos.sight import Sight
from firedamp.conduct import locust_link
from firedamp.conduct.leaving import Leaving
from firedamp.conduct.load import Load
from firedamp.conduct.locust_link import Link
from firedamp.conduct.preparing import Prepared
from firedamp.drive.collector import Progress
from firedamp.drive.crew import Crew
from firedamp.drive.errands import Errand, Rounds
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest
from firedamp.record.store import write_whole
from firedamp.report.locust_entries import UNCONFIRMED, Entries
from firedamp.report.progress import Watcher
from firedamp.spec.swarm import Swarm

STATISTICS_FILE = "locust.csv"
_POLL_S = 0.05
_START_WITHIN_S = 120.0
_STATISTICS_WITHIN_S = 20.0


class _PatientDirector(Director):
    """Whoever has pressed Stop expects nothing more to be broken, so faults wait for users."""

    def __init__(self, crew: Crew, journal: Path, watcher: Watcher, sight: Sight, loaded: Callable[[], bool]) -> None:
        super().__init__(crew, journal, watcher, sight)
        self._loaded = loaded

    def _is_due(self, due: Due) -> bool:
        return self._loaded() and super()._is_due(due)


class LocustLoad(Load):
    def __init__(
        self,
        crew: Crew,
        folder: RunFolder,
        watcher: Watcher,
        interrupts: Leaving,
        prepared: Prepared,
        *,
        swarm: Swarm,
        endless: bool,
    ) -> None:
        super().__init__(crew, folder, watcher, interrupts, prepared)
        self._leaving, self._swarm, self._endless = interrupts, swarm, endless
        self._rounds = Rounds(crew.manifest.scenario.phases, crew.timeline)
        self._drivers = itertools.cycle(crew.drivers)
        self._users: dict[int, Errand | None] = {}  # each with its sequel
        self._entries = Entries()
        self._stack = contextlib.AsyncExitStack()
        self._link: Link | None = None
        self._locust_quit = False

    async def run(self, probes: pa.Table) -> Manifest:
        async with self._stack:
            try:
                await self._crew.collector.news()  # from here on they are kept, the probes' too
            except Exception as error:
                self._fail(error)
            manifest = await super().run(probes)
            try:
                if self._link:
                    await self._settle(self._link, manifest)
            except (Abandoned, OSError) as error:  # the verdict rests on the run folder alone
                self._watcher.say(f"Warning: Locust's statistics are missing: {str(error) or 'it did not answer'}.")
        return manifest

    async def _steps(self) -> None:
        crew, manifest = self._crew, self._crew.manifest
        journal, sight = self._folder.journal, Sight(manifest.target, self._keys)
        director = _PatientDirector(crew, journal, self._watcher, sight, self._is_loaded) if manifest.plan else None
        if manifest.floor == "calibrated":
            await self._calibrate()
        if director:
            await director.prepare()
        await self._reuse.run(lambda audit: audit.condition == "calm")
        await self._serve(await self._start_locust(), director)
        await crew.drain()
        if director:
            await director.await_nodes()
        if self._rounds.phase:
            await self._reuse.run(lambda audit: audit.condition != "calm")
            await crew.drain()
        await self._finish()

    async def _start_locust(self) -> Link:
        swarm, manifest = self._swarm, self._crew.manifest
        self._step = "starting"
        users = manifest.scenario.phases[0].concurrency or 1
        link = await self._stack.enter_async_context(locust_link.started(swarm, users, manifest.target.shown_url))
        try:
            ready = await asyncio.wait_for(link.hear(), _START_WITHIN_S)
        except TimeoutError:
            raise Abandoned(f"Locust did not start within {_START_WITHIN_S:g} s") from None
        self._link, self._leaving.expected = link, not swarm.headless
        if not swarm.headless:
            host = f"[{swarm.web_host}]" if ":" in swarm.web_host else swarm.web_host
            self._watcher.say(f"Locust is at http://{host}:{ready.port}/ (Ctrl-C here ends the session).")
        return link

    async def _serve(self, link: Link, director: Director | None) -> None:
        crew = self._crew
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._listen(link, group))]
            tasks += [group.create_task(director.run())] if director else []
            while not self._is_over():
                self._step = self._rounds.phase.name if self._rounds.phase and self._users else "no users"
                await asyncio.sleep(_POLL_S)
            link.tell("stop")
            if crew.faults:  # its undo must not wait, so nobody will know whether the target recovered
                raise Abandoned(f"the session ended during {' and '.join(crew.faults)}")
            for task in tasks:
                task.cancel()
            self._step, crew.overtime = "draining", False
            if self._has_left():
                self._watcher.say("Finishing what is in flight, for a verdict. Ctrl-C again cuts the run short.")

    def _has_left(self) -> bool:
        return self._locust_quit or self._leaving.left

    def _is_loaded(self) -> bool:
        return bool(self._users) and not self._has_left()

    def _is_over(self) -> bool:
        """Faults that run late keep the session open, for as long as they have users or are under way."""
        crew, timeline = self._crew, self._crew.timeline
        self._rounds.move_on()
        if self._has_left() or self._endless:
            return self._has_left()
        if self._users:
            return timeline.over and not crew.overtime
        time_is_up = timeline.elapsed_s >= (crew.manifest.scenario.duration_s or math.inf)
        return (timeline.over or time_is_up) and not crew.faults

    async def _listen(self, link: Link, group: asyncio.TaskGroup) -> None:
        while True:
            message = await link.hear()
            if message.kind == "left":
                self._users.pop(message.user, None)
            elif message.kind == "quit":
                if self._swarm.headless:
                    raise Abandoned("Locust was told to quit")
                self._locust_quit = True
            elif message.kind == "ask" and not self._is_over():
                errand, self._users[message.user] = self._users.get(message.user) or self._rounds.deal(), None
                group.create_task(self._run_errand(link, message.user, errand))

    async def _run_errand(self, link: Link, user: int, errand: Errand) -> None:
        afterwards = await next(self._drivers).play(errand)
        if afterwards and user in self._users:
            self._users[user] = afterwards.sequel
            link.tell("done", user=user, wait_s=afterwards.wait_s)

    async def _look(self, *, up_to_date: bool = False) -> Progress:
        crew, progress = self._crew, await super()._look(up_to_date=up_to_date)
        if self._link and not up_to_date:  # on the heartbeat alone, which is never cancelled with rows in hand
            rows = await crew.collector.news()
            self._link.tell(
                "progress",
                entries=self._entries.of(rows, crew.manifest) if len(rows) else [],
                findings=[f"{kind} ({severity})" for kind, severity in sorted(self._shown)],
                step=self._step,
                faults=list(crew.faults),
            )
        return progress

    async def _settle(self, link: Link, manifest: Manifest) -> None:
        link.tell("settle", replaces=UNCONFIRMED, entries=self._entries.settled(manifest))
        async with asyncio.timeout(_STATISTICS_WITHIN_S):
            while (message := await link.hear()).kind != "statistics":
                continue
        write_whole(self._folder.path / STATISTICS_FILE, message.csv.encode())
        for line in message.table:
            self._watcher.say(line)
