"""The body of a run: calibration, the phases and their faults, under a heartbeat that renews the drivers' leases."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
from msgspec.structs import replace

from firedamp.chaos.access import Changer
from firedamp.chaos.director import Abandoned, Director
from firedamp.chaos.sight import Sight
from firedamp.chaos.stopping import StopConditions
from firedamp.conduct.auditing import Auditor
from firedamp.conduct.calibrating import calibrate
from firedamp.conduct.idle import IdleUse
from firedamp.conduct.interrupts import Interrupts
from firedamp.conduct.keeping import Keeper
from firedamp.conduct.preparing import Prepared
from firedamp.conduct.reuse import ReuseAuditor
from firedamp.conduct.scraping import Scraper
from firedamp.drive.collector import Progress
from firedamp.drive.crew import Crew
from firedamp.drive.replay import replay
from firedamp.drive.seams import Overwhelmed, Stopped
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest, ReuseAudit
from firedamp.record.store import trouble
from firedamp.record.summary import Finding
from firedamp.record.tenure import Ousted
from firedamp.report.progress import Pulse, Watcher
from firedamp.spec.plan import StopWhen

HEARTBEAT_S = 0.25


class Load:
    budget_flag = "--max-total-tokens"

    def __init__(
        self, crew: Crew, folder: RunFolder, watcher: Watcher, interrupts: Interrupts, prepared: Prepared
    ) -> None:
        self._keys, self._trace = prepared.keys, prepared.trace
        self._changer = Changer(crew, prepared.keys, folder.journal, watcher)
        self._scraper = Scraper(crew.manifest, prepared.keys, folder.path, crew.timeline)
        self._reuse = ReuseAuditor(crew, self._show)
        self._crew = crew
        self._folder = folder
        self._watcher = watcher
        self._interrupts = interrupts
        self._step = "starting"
        self._stopped = crew.manifest.stopped  # by the first probes, if the target answered none
        self._shown: set[tuple[str, str]] = set()
        self._keeper = Keeper(folder, crew.manifest.nonce)
        self._has_failed = False  # so some rows may never be stored
        self._conditions = StopConditions(crew.manifest.plan.stop_when if crew.manifest.plan else StopWhen())
        self._gaps_shown = len(crew.gaps)
        self._behind_shown = 0
        self._longest_timed = 0
        self._lets_finish = False
        self._saver = ThreadPoolExecutor(1)  # the heartbeat must never wait for the store
        self._saves: list[asyncio.Future[None]] = []
        self._over = False  # all that was planned has been done

    async def run(self, probes: pa.Table) -> Manifest:
        """Returns the manifest as the run has left it. Whatever goes wrong, what was finished is kept."""
        crew, scraping = self._crew, asyncio.create_task(self._scraper.run())
        try:
            self._watcher.began(crew.manifest, self._folder.path)
            self._show_findings(await self._keeper.reserve())
            await crew.start()
            await self._take_over(probes)
            await self._beside_heartbeat()
        except Exception as error:
            self._fail(error)
            await self._salvage(probes)  # at once, since closing may wait minutes for a collector
        for failure in await crew.close_drivers():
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
            crew.manifest = replace(crew.manifest, calibration=await crew.collector.close())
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
        await asyncio.gather(self._crew.stop(hang_up=True), return_exceptions=True)
        try:
            findings, rows = await self._crew.salvage(self._shown, probes)
            await self._keep_and_show(findings)
            self._show_findings(await self._keeper.keep_rows(rows, self._crew.manifest))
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
        await self._crew.collector.accept(probes)

    def _needs_calibration(self) -> bool:
        return self._crew.manifest.floor == "calibrated"

    def _is_to_come(self, audit: ReuseAudit) -> bool:
        return True

    def _manifest(self) -> Manifest:
        crew = self._crew
        held_back_s = crew.manifest.held_back_s + crew.held_back_s
        return replace(crew.manifest, images=self._scraper.images, gaps=list(crew.gaps), held_back_s=held_back_s)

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
        self._stopped = self._stopped or (str(error) if isinstance(error, Abandoned | Overwhelmed | Ousted) else words)

    async def _beside_heartbeat(self) -> None:
        steps = asyncio.create_task(self._steps())
        try:
            while not steps.done() and not self._stopped:
                await self._crew.renew()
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
        while self._lets_finish and self._crew.in_flight and not self._interrupts.reason:
            await self._crew.renew()
            await self._look()
            await asyncio.sleep(HEARTBEAT_S)

    async def _look(self, *, up_to_date: bool = False) -> Progress:
        crew = self._crew
        progress = await crew.collector.progress(self._shown, up_to_date=up_to_date)
        await self._keep_and_show(progress.findings)
        self._folder.rows_written = max(self._folder.rows_written, progress.outcomes.total())
        for gap in crew.gaps[self._gaps_shown :]:
            self._gaps_shown += 1
            self._watcher.say(f"Warning: the tester lost its {gap.part}, and replaced it after {gap.seconds:.1f} s.")
            self._save_manifest()
        if (behind := progress.live["behind",]) > 10 * self._behind_shown:
            self._behind_shown = behind
            self._watcher.say(
                f"Warning: the tester fell behind on {behind:,} request(s); give it more CPU or --workers."
            )
        self._watcher.update(self._step, crew.timeline.clock_s, progress.outcomes, crew.in_flight, list(crew.faults))
        self._watcher.pulse(
            Pulse(progress.live, crew.in_flight, list(crew.faults), self._scraper.kv_use, crew.unstored_rows)
        )
        spent = f"its token budget ({self.budget_flag}) was spent" if progress.budget_spent else None
        reason = self._interrupts.reason or self._conditions.reason(progress) or spent
        if reason and not self._stopped and not self._over:
            # What the budget has paid for may finish. In the other cases the target is left alone at once.
            self._stopped, self._lets_finish = reason, reason == spent
            await crew.stop(hang_up=not self._lets_finish)
        return progress

    def _show(self, step: str) -> None:
        self._step = step

    async def _calibrate(self, longest: int = 0) -> None:
        self._step, self._longest_timed = "calibrating", max(longest, self._longest_timed)
        await calibrate(self._crew, self._longest_timed)
        self._save_manifest()
        await asyncio.shield(self._saves[-1])

    async def _play_phase(self, at: int) -> None:
        crew, phase = self._crew, self._crew.manifest.scenario.phases[at]
        if phase.change:
            await self._changer.make(at)
        self._step = phase.name
        crew.timeline.begin_next_phase()
        await (replay(crew, self._trace) if self._trace else crew.play_phase(at))
        if phase.change:
            await self._changer.confirm(at)
            await self._reuse.run(lambda audit: audit.condition == "change" and audit.phase == at)

    async def _steps(self) -> None:
        crew, manifest = self._crew, self._crew.manifest
        director = manifest.plan and Director(
            crew, self._folder.journal, self._watcher, Sight(manifest.target, self._keys)
        )
        if self._needs_calibration():
            await self._calibrate()
        if director:
            await director.prepare()
        auditor = manifest.audit and Auditor(crew, self._folder.journal, self._show, self._calibrate)
        if auditor:
            await auditor.run()
        await self._reuse.run(lambda audit: audit.condition == "calm" and self._is_to_come(audit))
        idle = manifest.scenario.drift and IdleUse(manifest.target, self._keys, manifest.scenario.drift.idle_kv)
        if idle:
            await idle.read_before()
        async with asyncio.TaskGroup() as group:
            if director:
                group.create_task(director.run())
            for at in range(len(manifest.scenario.phases)):
                await self._play_phase(at)
            crew.timeline.over = True
            if crew.overtime:
                self._step = "overtime"
                await crew.play_overtime("fault")
            self._step = "draining"
        await crew.drain()
        if director:
            await director.await_nodes()
        if idle:
            crew.manifest = replace(crew.manifest, idle_kv=await idle.before_and_after())
        await self._reuse.run(lambda audit: audit.condition not in ("calm", "change") and self._is_to_come(audit))
        await crew.drain()
        if auditor:
            await auditor.confirm_recall()
            await auditor.confirm_recovery("the audit", long=True)
            await crew.drain()
        await self._finish()

    async def _finish(self) -> None:
        progress = await self._look(up_to_date=True)
        failing = {*progress.failing, *self._keeper.unstored_kinds}
        if failing == {"too_fast"} and self._crew.manifest.floor in ("calibrated", "saved"):
            # A busy service calibrates slow. The stored rows are judged again by the floor that results.
            await self._calibrate()
        self._over = True
