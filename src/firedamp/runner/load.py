"""Plays a command's steps under a heartbeat, which renews the drivers' leases and shows findings as they come."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
from msgspec.structs import replace

from firedamp.chaos.access import AccessChanger
from firedamp.chaos.health import NodeHealth
from firedamp.chaos.injector import RunAborted
from firedamp.chaos.stop_conditions import StopConditions
from firedamp.drive.collector import Progress
from firedamp.drive.protocols import Stopped, TesterOverloaded
from firedamp.drive.worker_pool import WorkerPool
from firedamp.experiments.check_parts import CheckParts
from firedamp.experiments.experiment import ExperimentContext, Experiments
from firedamp.judge.columns import Columns
from firedamp.judge.floor import withdrawable
from firedamp.record.folder import RunFolder
from firedamp.record.folder_lock import LockLost
from firedamp.record.manifest import Manifest
from firedamp.record.store import describe_os_error
from firedamp.record.summary import Finding
from firedamp.runner.calibration import calibrate
from firedamp.runner.events import RunStatus, Watcher
from firedamp.runner.finding_keeper import FindingKeeper
from firedamp.runner.interrupts import Interrupts
from firedamp.runner.preparation import Prepared
from firedamp.runner.scraper import Scraper
from firedamp.spec.plan import StopWhen

HEARTBEAT_S = 0.25
_PLAIN_EVERY_BEATS = 4


Steps = Callable[[], Awaitable[None]]


class Load:
    """Starts the workers, plays a command's steps beside the heartbeat, and keeps whatever was finished."""

    def __init__(
        self,
        worker_pool: WorkerPool,
        folder: RunFolder,
        watcher: Watcher,
        interrupts: Interrupts,
        prepared: Prepared,
        probes: pa.Table,
    ) -> None:
        self.keys, self.trace = prepared.keys, prepared.trace
        self.access = AccessChanger(worker_pool, prepared.keys, folder.journal, watcher)
        self.worker_pool = worker_pool
        self.folder = folder
        self.watcher = watcher
        self._step = "starting"
        self.budget_flag = "--max-total-tokens"
        self.on_progress: list[Callable[[Progress], None]] = []  # each hears of every reading of the collector
        self.on_heartbeat: list[Callable[[], Awaitable[None]]] = []  # these are never cancelled part-way
        self.scraper = Scraper(worker_pool.manifest, prepared.keys, folder.path, worker_pool.timeline)
        self._interrupts = interrupts
        self._probes = probes
        self._is_resumed = any(gap.part == "run" for gap in worker_pool.gaps)
        self._stopped = worker_pool.manifest.stopped  # by the first probes, if the target answered none
        self.shown: set[tuple[str, str]] = set()
        self._keeper = FindingKeeper(folder, worker_pool.manifest.nonce)
        self._has_failed = False  # so some rows may never be stored
        self._conditions = StopConditions(
            worker_pool.manifest.plan.stop_when if worker_pool.manifest.plan else StopWhen()
        )
        self._gaps_shown = len(worker_pool.gaps)
        self._behind_shown = 0
        self.longest_timed = 0
        self._lets_finish = False
        self._saver = ThreadPoolExecutor(1)  # the heartbeat must never wait for the store
        self._saves: list[asyncio.Future[None]] = []
        self._parts: CheckParts | None = None
        self._over = False  # all that was planned has been done

    async def run(self, steps: Steps) -> Manifest:
        """Returns the manifest as the run has left it. Whatever goes wrong, what was finished is kept."""
        worker_pool, scraping = self.worker_pool, asyncio.create_task(self.scraper.run())
        try:
            self.watcher.began(worker_pool.manifest, self.folder.path)
            self._show_findings(await self._keeper.reserve())
            await worker_pool.start()
            await (
                worker_pool.collector.mark_all_lost()
                if self._is_resumed
                else worker_pool.collector.accept(self._probes)
            )
            await self._beside_heartbeat(steps)
        except Exception as error:
            self.fail(error)
            await self._salvage()  # at once, since closing may wait minutes for a collector
        for failure in await worker_pool.close_drivers():
            self.fail(failure)
        try:
            self.access.undo()
        except OSError as error:
            self.fail(error)
        scraping.cancel()
        await asyncio.wait([scraping])
        try:
            with contextlib.suppress(OSError):
                self.folder.check_held()  # closing would drop the segments of a run that has taken the folder over
            worker_pool.manifest = replace(worker_pool.manifest, calibration=await worker_pool.collector.close())
            await self.look()
        except Exception as error:
            self.fail(error)
        if self._has_failed:
            await self._salvage()
        for failure in filter(None, await asyncio.gather(*self._saves, self._keeper.close(), return_exceptions=True)):
            self.fail(failure)
        self._saver.shutdown()
        return replace(self._manifest(), stopped=self._stopped)

    async def _salvage(self) -> None:
        """Stops the load, and keeps and shows the failures among the rows that may never be stored."""
        await asyncio.gather(self.worker_pool.stop(hang_up=True), return_exceptions=True)
        try:
            findings, rows = await self.worker_pool.salvage(self.shown, self._probes)
            await self._keep_and_show(findings)
            self._show_findings(await self._keeper.keep_rows(rows, self.worker_pool.manifest))
        except Exception as error:
            self.fail(error)

    async def _keep_and_show(self, findings: list[Finding]) -> None:
        await self._keeper.keep(findings)
        self._show_findings(findings)

    def _show_findings(self, findings: list[Finding]) -> None:
        for finding in [found for found in findings if (found.kind, found.severity) not in self.shown]:
            self.shown.add((finding.kind, finding.severity))
            self.watcher.found(finding)

    def _manifest(self) -> Manifest:
        worker_pool = self.worker_pool
        held_back_s = worker_pool.manifest.held_back_s + worker_pool.held_back_s
        return replace(
            worker_pool.manifest, images=self.scraper.images, gaps=list(worker_pool.gaps), held_back_s=held_back_s
        )

    def save_manifest(self) -> None:
        loop = asyncio.get_running_loop()
        self._saves.append(loop.run_in_executor(self._saver, self.folder.write_manifest, self._manifest()))

    def fail(self, error: BaseException) -> None:
        self._has_failed = True
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        error = getattr(error, "cause", None) or error  # Ray wraps an actor's error in its traceback
        first_line = self.keys.redact(str(error)).strip().partition("\n")[0]
        words = f"the tester failed ({type(error).__name__}: {first_line[:200]})"
        if isinstance(error, OSError) and error.filename:
            words = f"it could not use {describe_os_error(error)}"
        self._stopped = self._stopped or (
            str(error) if isinstance(error, RunAborted | TesterOverloaded | LockLost) else words
        )

    async def _beside_heartbeat(self, given: Steps) -> None:
        steps = asyncio.create_task(self._play(given))
        try:
            while not steps.done() and not self._stopped:
                await self.worker_pool.renew()
                await self.look()
                self.folder.check_held()
                for _ in range(_PLAIN_EVERY_BEATS if self.worker_pool.manifest.is_plain_load else 1):
                    if (await asyncio.wait([steps], timeout=HEARTBEAT_S))[0] or self._interrupts.reason:
                        break
        finally:
            steps.cancel()  # a fault under way is undone as it unwinds
            with contextlib.suppress(asyncio.CancelledError):
                try:
                    await steps
                except* Stopped:
                    pass
        await self.look()
        if not self._over:
            self._stopped = self._stopped or "a driver stopped"
        self.show("draining")
        while self._lets_finish and self.worker_pool.in_flight and not self._interrupts.reason:
            await self.worker_pool.renew()
            await self.look()
            await asyncio.sleep(HEARTBEAT_S)

    async def look(self, *, up_to_date: bool = False) -> Progress:
        """Reads the collector, shows what is new, and stops the load if there is a reason to."""
        worker_pool = self.worker_pool
        progress = await worker_pool.collector.progress(self.shown, up_to_date=up_to_date)
        await self._keep_and_show(progress.findings)
        self.folder.rows_written = max(self.folder.rows_written, progress.outcomes.total())
        for gap in worker_pool.gaps[self._gaps_shown :]:
            self._gaps_shown += 1
            self.watcher.say(f"Warning: the tester lost its {gap.part}, and replaced it after {gap.seconds:.1f} s.")
            self.save_manifest()
        if (behind := progress.live["behind",]) > 10 * self._behind_shown:
            self._behind_shown = behind
            self.watcher.say(
                f"Warning: the tester fell behind on {behind:,} request(s); give it more CPU or --workers."
            )
        if self._parts:
            self.watcher.expects(self._parts.left_s())
        self.watcher.update(
            self.step, worker_pool.timeline.clock_s, progress.outcomes, worker_pool.in_flight, list(worker_pool.faults)
        )
        self.watcher.pulse(
            RunStatus(
                progress.live,
                worker_pool.in_flight,
                list(worker_pool.faults),
                self.scraper.kv_use,
                worker_pool.unstored_rows,
            )
        )
        spent = f"its token budget ({self.budget_flag}) was spent" if progress.budget_spent else None
        reason = self._interrupts.reason or self._conditions.reason(progress) or spent
        if reason and not self._stopped and not self._over:
            # What the budget has paid for may finish. In the other cases the target is left alone at once.
            self._stopped, self._lets_finish = reason, reason == spent
            await worker_pool.stop(hang_up=not self._lets_finish)
        for listener in self.on_progress:
            listener(progress)
        for beat in () if up_to_date else self.on_heartbeat:
            await beat()
        return progress

    @property
    def step(self) -> str:
        return self._step

    def show(self, step: str) -> None:
        """Names the step on the progress line."""
        self._step = step

    def node_health(self) -> NodeHealth:
        return NodeHealth(self.worker_pool.manifest.target, self.keys)

    def experiments(
        self, sent_before: Mapping[str, float] | None = None, only: Collection[str] | None = None
    ) -> Experiments:
        context = ExperimentContext(self.worker_pool, self.folder.journal, self.show, self.calibrate, sent_before or {})
        if self.worker_pool.manifest.audit:
            self._parts = CheckParts(context, Columns(self._probes, self.worker_pool.manifest))
        return self._parts or Experiments(context, only)

    async def calibrate(self, longest: int = 0) -> None:
        self.show("calibrating")
        self.longest_timed = max(longest, self.longest_timed)
        await calibrate(self.worker_pool, self.longest_timed)
        self.save_manifest()
        await asyncio.shield(self._saves[-1])

    async def _play(self, steps: Steps) -> None:
        await steps()
        progress = await self.look(up_to_date=True)
        failing = {*progress.failing, *self._keeper.unstored_kinds}
        if failing and failing <= withdrawable(self.worker_pool.manifest):
            # A busy service calibrates slow. The stored rows are judged again by the floor that results.
            await self.calibrate()
        self._over = True
