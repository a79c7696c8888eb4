"""The body of a Locust session: its users ask for requests, and its statistics follow the stored rows.

A user hears only that its request has ended. The judgement reaches Locust apart from that, once it is on disk, so a
request counts whether or not its user is still there. Locust is the last to leave, for the same reason.
"""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Callable

from firedamp.chaos.injector import Injector, RunAborted
from firedamp.chaos.schedule import Due
from firedamp.commands.locust.link import Link, started
from firedamp.drive.on_demand_source import OnDemandRequest, PhaseCycle
from firedamp.drive.protocols import Stopped
from firedamp.record.manifest import Manifest
from firedamp.record.store import write_whole
from firedamp.report.monitoring.locust_entries import UNCONFIRMED, Entries
from firedamp.runner.interrupts import Interrupts
from firedamp.runner.load import Load
from firedamp.spec.command_options import LocustOptions

STATISTICS_FILE = "locust.csv"
_POLL_S = 0.05
_START_WITHIN_S = 120.0
_STATISTICS_WITHIN_S = 20.0
_SAME_SIGNAL_S = 0.5  # wrappers such as `timeout` signal both the process and its group


class SessionInterrupts(Interrupts):
    """Handles signals for a session whose normal end is Ctrl-C.

    Once it is `expected`, the first signal only sets `left`, and it takes another to cut the run short.
    """

    def __init__(self) -> None:
        super().__init__()
        self.expected = False
        self.left = False
        self._left_at = 0.0

    def _note(self, number: int, frame: object) -> None:
        if self.expected and not self.left:
            self.left, self._left_at = True, time.monotonic()
        elif not self.left or time.monotonic() - self._left_at > _SAME_SIGNAL_S:
            super()._note(number, frame)


class _InjectorUnderLoad(Injector):
    """Whoever has pressed Stop expects nothing more to be broken, so faults wait for users."""

    def __init__(self, load: Load, loaded: Callable[[], bool]) -> None:
        super().__init__(load.worker_pool, load.folder.journal, load.watcher, load.node_health())
        self._loaded = loaded

    def _is_due(self, due: Due) -> bool:
        return self._loaded() and super()._is_due(due)


class LocustSession:
    def __init__(self, load: Load, interrupts: SessionInterrupts, options: LocustOptions, *, endless: bool) -> None:
        self._load = load
        self._worker_pool = worker_pool = load.worker_pool
        load.on_heartbeat.append(self._send_progress)
        self._interrupts, self._options, self._endless = interrupts, options, endless
        self._phase_cycle = PhaseCycle(worker_pool.manifest.scenario.phases, worker_pool.timeline)
        self._drivers = itertools.cycle(worker_pool.drivers)
        self._users: dict[int, OnDemandRequest | None] = {}  # each with its follow-up
        self._entries = Entries()
        self._stack = contextlib.AsyncExitStack()
        self._link: Link | None = None
        self._locust_quit = False

    async def run(self) -> Manifest:
        async with self._stack:
            try:
                await self._worker_pool.collector.new_results()  # from here on they are kept, the probes' too
            except Exception as error:
                self._load.fail(error)
            manifest = await self._load.run(self.steps)
            try:
                if self._link:
                    await self._settle(self._link, manifest)
            except (RunAborted, OSError) as error:  # the verdict rests on the run folder alone
                self._load.watcher.say(
                    f"Warning: Locust's statistics are missing: {str(error) or 'it did not answer'}."
                )
        return manifest

    async def steps(self) -> None:
        worker_pool, manifest = self._worker_pool, self._worker_pool.manifest
        injector = _InjectorUnderLoad(self._load, self._is_loaded) if manifest.plan else None
        if manifest.floor == "calibrated":
            await self._load.calibrate()
        if injector:
            await injector.prepare()
        experiments = self._load.experiments()
        await experiments.before_load()
        await self._serve(await self._start_locust(), injector)
        await worker_pool.drain()
        if injector:
            await injector.await_nodes()
        if self._phase_cycle.phase:
            await experiments.after_load()

    async def _start_locust(self) -> Link:
        options, manifest = self._options, self._worker_pool.manifest
        self._load.show("starting")
        users = manifest.scenario.phases[0].concurrency or 1
        link = await self._stack.enter_async_context(started(options, users, manifest.target.shown_url))
        try:
            ready = await asyncio.wait_for(link.receive(), _START_WITHIN_S)
        except TimeoutError:
            raise RunAborted(f"Locust did not start within {_START_WITHIN_S:g} s") from None
        self._link, self._interrupts.expected = link, not options.headless
        if not options.headless:
            host = f"[{options.web_host}]" if ":" in options.web_host else options.web_host
            self._load.watcher.say(f"Locust is at http://{host}:{ready.port}/ (Ctrl-C here ends the session).")
        return link

    async def _serve(self, link: Link, injector: Injector | None) -> None:
        worker_pool = self._worker_pool
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._listen(link, group))]
            tasks += [group.create_task(injector.run())] if injector else []
            while not self._is_over():
                phase = self._phase_cycle.phase
                self._load.show(phase.name if phase and self._users else "no users")
                await asyncio.sleep(_POLL_S)
            link.send("stop")
            if worker_pool.faults:  # its undo must not wait, so nobody will know whether the target recovered
                raise RunAborted(f"the session ended during {' and '.join(worker_pool.faults)}")
            for task in tasks:
                task.cancel()
            self._load.show("draining")
            worker_pool.needs_more_load = False
            if self._has_left():
                self._load.watcher.say("Finishing what is in flight, for a verdict. Ctrl-C again cuts the run short.")

    def _has_left(self) -> bool:
        return self._locust_quit or self._interrupts.left

    def _is_loaded(self) -> bool:
        return bool(self._users) and not self._has_left()

    def _is_over(self) -> bool:
        """Faults that run late keep the session open, for as long as they have users or are under way."""
        worker_pool, timeline = self._worker_pool, self._worker_pool.timeline
        self._phase_cycle.move_on()
        if self._has_left() or self._endless:
            return self._has_left()
        if self._users:
            return timeline.over and not worker_pool.needs_more_load
        time_is_up = timeline.elapsed_s >= (worker_pool.manifest.scenario.duration_s or math.inf)
        return (timeline.over or time_is_up) and not worker_pool.faults

    async def _listen(self, link: Link, group: asyncio.TaskGroup) -> None:
        while True:
            message = await link.receive()
            if message.kind == "left":
                self._users.pop(message.user, None)
            elif message.kind == "quit":
                if self._options.headless:
                    raise RunAborted("Locust was told to quit")
                self._locust_quit = True
            elif message.kind == "ask" and not self._is_over():
                on_demand, self._users[message.user] = self._users.get(message.user) or self._phase_cycle.deal(), None
                group.create_task(self._send_for_user(link, message.user, on_demand))

    async def _send_for_user(self, link: Link, user: int, on_demand: OnDemandRequest) -> None:
        next_action = await next(self._drivers).play(on_demand)
        if not isinstance(next_action, Stopped) and user in self._users:
            self._users[user] = next_action.follow_up
            link.send("done", user=user, wait_s=next_action.wait_s)

    async def _send_progress(self) -> None:
        worker_pool = self._worker_pool
        if self._link:
            rows = await worker_pool.collector.new_results()
            self._link.send(
                "progress",
                entries=self._entries.of(rows, worker_pool.manifest) if len(rows) else [],
                findings=[f"{kind} ({severity})" for kind, severity in sorted(self._load.shown)],
                step=self._load.step,
                faults=list(worker_pool.faults),
            )

    async def _settle(self, link: Link, manifest: Manifest) -> None:
        link.send("settle", replaces=UNCONFIRMED, entries=self._entries.settled(manifest))
        async with asyncio.timeout(_STATISTICS_WITHIN_S):
            while (message := await link.receive()).kind != "statistics":
                continue
        write_whole(self._load.folder.path / STATISTICS_FILE, message.csv.encode())
        for line in message.table:
            self._load.watcher.say(line)
