"""The body of a run: calibration, the phases and their faults, under a heartbeat that renews the drivers' leases."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
from msgspec.structs import replace

from firedamp.chaos.access import AccessChanger
from firedamp.chaos.health import NodeHealth
from firedamp.chaos.injector import Injector, RunAborted
from firedamp.chaos.stop_conditions import StopConditions
from firedamp.commands.check.edge_search import Auditor
from firedamp.drive.collector import Progress
from firedamp.drive.protocols import Stopped, TesterOverloaded
from firedamp.drive.replay import replay
from firedamp.drive.worker_pool import WorkerPool
from firedamp.experiments.reuse import ReuseAuditor
from firedamp.record.folder import RunFolder
from firedamp.record.folder_lock import LockLost
from firedamp.record.manifest import Manifest, ReuseAudit
from firedamp.record.store import trouble
from firedamp.record.summary import Finding
from firedamp.runner.calibration import calibrate
from firedamp.runner.events import RunStatus, Watcher
from firedamp.runner.finding_keeper import FindingKeeper
from firedamp.runner.idle_kv import IdleUse
from firedamp.runner.interrupts import Interrupts
from firedamp.runner.preparation import Prepared
from firedamp.runner.scraper import Scraper
from firedamp.spec.plan import StopWhen

HEARTBEAT_S = 0.25


class Load:
    budget_flag = "--max-total-tokens"

    def __init__(
        self, worker_pool: WorkerPool, folder: RunFolder, watcher: Watcher, interrupts: Interrupts, prepared: Prepared
    ) -> None:
        self._keys, self._trace = prepared.keys, prepared.trace
        self._changer = AccessChanger(worker_pool, prepared.keys, folder.journal, watcher)
        self._scraper = Scraper(worker_pool.manifest, prepared.keys, folder.path, worker_pool.timeline)
        self._reuse = ReuseAuditor(worker_pool, self._show)
        self._worker_pool = worker_pool
        self._folder = folder
        self._watcher = watcher
        self._interrupts = interrupts
        self._step = "starting"
        self._stopped = worker_pool.manifest.stopped  # by the first probes, if the target answered none
        self._shown: set[tuple[str, str]] = set()
        self._keeper = FindingKeeper(folder, worker_pool.manifest.nonce)
        self._has_failed = False  # so some rows may never be stored
        self._conditions = StopConditions(
            worker_pool.manifest.plan.stop_when if worker_pool.manifest.plan else StopWhen()
        )
        self._gaps_shown = len(worker_pool.gaps)
        self._behind_shown = 0
        self._longest_timed = 0
        self._lets_finish = False
        self._saver = ThreadPoolExecutor(1)  # the heartbeat must never wait for the store
        self._saves: list[asyncio.Future[None]] = []
        self._over = False  # all that was planned has been done

    async def run(self, probes: pa.Table) -> Manifest:
        """Returns the manifest as the run has left it. Whatever goes wrong, what was finished is kept."""
        worker_pool, scraping = self._worker_pool, asyncio.create_task(self._scraper.run())
        try:
            self._watcher.began(worker_pool.manifest, self._folder.path)
            self._show_findings(await self._keeper.reserve())
            await worker_pool.start()
            await self._take_over(probes)
            await self._beside_heartbeat()
        except Exception as error:
            self._fail(error)
            await self._salvage(probes)  # at once, since closing may wait minutes for a collector
        for failure in await worker_pool.close_drivers():
            self._fail(failure)
        try:
            self._changer.undo()
        except OSError as error:
            self._fail(error)
        scraping.cancel()
        await asyncio.wait([scraping])
        try:
            with contextlib.suppress(OSError):
                self._folder.check_held()  # closing would drop the segments of a run that has taken the folder over
            worker_pool.manifest = replace(worker_pool.manifest, calibration=await worker_pool.collector.close())
            await self._look()
        except Exception as error:
            self._fail(error)
        if self._has_failed:
            await self._salvage(probes)
        for failure in filter(None, await asyncio.gather(*self._saves, self._keeper.close(), return_exceptions=True)):
            self._fail(failure)
        self._saver.shutdown()
        return replace(self._manifest(), stopped=self._stopped)

    async def _salvage(self, probes: pa.Table) -> None:
        """Stops the load, and keeps and shows the failures among the rows that may never be stored."""
        await asyncio.gather(self._worker_pool.stop(hang_up=True), return_exceptions=True)
        try:
            findings, rows = await self._worker_pool.salvage(self._shown, probes)
            await self._keep_and_show(findings)
            self._show_findings(await self._keeper.keep_rows(rows, self._worker_pool.manifest))
        except Exception as error:
            self._fail(error)

    async def _keep_and_show(self, findings: list[Finding]) -> None:
        await self._keeper.keep(findings)
        self._show_findings(findings)

    def _show_findings(self, findings: list[Finding]) -> None:
        for finding in [found for found in findings if (found.kind, found.severity) not in self._shown]:
            self._shown.add((finding.kind, finding.severity))
            self._watcher.found(finding)

    async def _take_over(self, probes: pa.Table) -> None:
        await self._worker_pool.collector.accept(probes)

    def _needs_calibration(self) -> bool:
        return self._worker_pool.manifest.floor == "calibrated"

    def _is_to_come(self, audit: ReuseAudit) -> bool:
        return True

    def _manifest(self) -> Manifest:
        worker_pool = self._worker_pool
        held_back_s = worker_pool.manifest.held_back_s + worker_pool.held_back_s
        return replace(
            worker_pool.manifest, images=self._scraper.images, gaps=list(worker_pool.gaps), held_back_s=held_back_s
        )

    def _save_manifest(self) -> None:
        loop = asyncio.get_running_loop()
        self._saves.append(loop.run_in_executor(self._saver, self._folder.write_manifest, self._manifest()))

    def _fail(self, error: BaseException) -> None:
        self._has_failed = True
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        error = getattr(error, "cause", None) or error  # Ray wraps an actor's error in its traceback
        first_line = self._keys.redact(str(error)).strip().partition("\n")[0]
        words = f"the tester failed ({type(error).__name__}: {first_line[:200]})"
        if isinstance(error, OSError) and error.filename:
            words = f"it could not use {trouble(error)}"
        self._stopped = self._stopped or (
            str(error) if isinstance(error, RunAborted | TesterOverloaded | LockLost) else words
        )

    async def _beside_heartbeat(self) -> None:
        steps = asyncio.create_task(self._steps())
        try:
            while not steps.done() and not self._stopped:
                await self._worker_pool.renew()
                await self._look()
                self._folder.check_held()
                await asyncio.wait([steps], timeout=HEARTBEAT_S)
        finally:
            steps.cancel()  # a fault under way is undone as it unwinds
            with contextlib.suppress(asyncio.CancelledError):
                try:
                    await steps
                except* Stopped:
                    pass
        await self._look()
        if not self._over:
            self._stopped = self._stopped or "a driver stopped"
        self._step = "draining"
        while self._lets_finish and self._worker_pool.in_flight and not self._interrupts.reason:
            await self._worker_pool.renew()
            await self._look()
            await asyncio.sleep(HEARTBEAT_S)

    async def _look(self, *, up_to_date: bool = False) -> Progress:
        worker_pool = self._worker_pool
        progress = await worker_pool.collector.progress(self._shown, up_to_date=up_to_date)
        await self._keep_and_show(progress.findings)
        self._folder.rows_written = max(self._folder.rows_written, progress.outcomes.total())
        for gap in worker_pool.gaps[self._gaps_shown :]:
            self._gaps_shown += 1
            self._watcher.say(f"Warning: the tester lost its {gap.part}, and replaced it after {gap.seconds:.1f} s.")
            self._save_manifest()
        if (behind := progress.live["behind",]) > 10 * self._behind_shown:
            self._behind_shown = behind
            self._watcher.say(
                f"Warning: the tester fell behind on {behind:,} request(s); give it more CPU or --workers."
            )
        self._watcher.update(
            self._step, worker_pool.timeline.clock_s, progress.outcomes, worker_pool.in_flight, list(worker_pool.faults)
        )
        self._watcher.pulse(
            RunStatus(
                progress.live,
                worker_pool.in_flight,
                list(worker_pool.faults),
                self._scraper.kv_use,
                worker_pool.unstored_rows,
            )
        )
        spent = f"its token budget ({self.budget_flag}) was spent" if progress.budget_spent else None
        reason = self._interrupts.reason or self._conditions.reason(progress) or spent
        if reason and not self._stopped and not self._over:
            # What the budget has paid for may finish. In the other cases the target is left alone at once.
            self._stopped, self._lets_finish = reason, reason == spent
            await worker_pool.stop(hang_up=not self._lets_finish)
        return progress

    def _show(self, step: str) -> None:
        self._step = step

    async def _calibrate(self, longest: int = 0) -> None:
        self._step, self._longest_timed = "calibrating", max(longest, self._longest_timed)
        await calibrate(self._worker_pool, self._longest_timed)
        self._save_manifest()
        await asyncio.shield(self._saves[-1])

    async def _play_phase(self, at: int) -> None:
        worker_pool, phase = self._worker_pool, self._worker_pool.manifest.scenario.phases[at]
        if phase.change:
            await self._changer.make(at)
        self._step = phase.name
        worker_pool.timeline.begin_next_phase()
        await (replay(worker_pool, self._trace) if self._trace else worker_pool.play_phase(at))
        if phase.change:
            await self._changer.confirm(at)
            await self._reuse.run(lambda audit: audit.condition == "change" and audit.phase == at)

    async def _steps(self) -> None:
        worker_pool, manifest = self._worker_pool, self._worker_pool.manifest
        injector = manifest.plan and Injector(
            worker_pool, self._folder.journal, self._watcher, NodeHealth(manifest.target, self._keys)
        )
        if self._needs_calibration():
            await self._calibrate()
        if injector:
            await injector.prepare()
        auditor = manifest.audit and Auditor(worker_pool, self._folder.journal, self._show, self._calibrate)
        if auditor:
            await auditor.run()
        await self._reuse.run(lambda audit: audit.condition == "calm" and self._is_to_come(audit))
        idle = manifest.scenario.drift and IdleUse(manifest.target, self._keys, manifest.scenario.drift.idle_kv)
        if idle:
            await idle.read_before()
        async with asyncio.TaskGroup() as group:
            if injector:
                group.create_task(injector.run())
            for at in range(len(manifest.scenario.phases)):
                await self._play_phase(at)
            worker_pool.timeline.over = True
            if worker_pool.overtime:
                self._step = "overtime"
                await worker_pool.play_overtime("fault")
            self._step = "draining"
        await worker_pool.drain()
        if injector:
            await injector.await_nodes()
        if idle:
            worker_pool.manifest = replace(worker_pool.manifest, idle_kv=await idle.before_and_after())
        await self._reuse.run(lambda audit: audit.condition not in ("calm", "change") and self._is_to_come(audit))
        await worker_pool.drain()
        if auditor:
            await auditor.confirm_recall()
            await auditor.confirm_recovery("the audit", long=True)
            await worker_pool.drain()
        await self._finish()

    async def _finish(self) -> None:
        progress = await self._look(up_to_date=True)
        failing = {*progress.failing, *self._keeper.unstored_kinds}
        if failing == {"too_fast"} and self._worker_pool.manifest.floor in ("calibrated", "saved"):
            # A busy service calibrates slow. The stored rows are judged again by the floor that results.
            await self._calibrate()
        self._over = True
