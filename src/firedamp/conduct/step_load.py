"""The body of one capacity step: it warms up, measures, stops early when overloaded, and leaves the target calm."""

import asyncio
import contextlib

from firedamp.chaos.director import require_recovery
from firedamp.chaos.holding import Holder
from firedamp.chaos.recovery import recover
from firedamp.chaos.sender import Setting
from firedamp.chaos.sight import Sight
from firedamp.chaos.stopping import Overload
from firedamp.conduct.interrupts import Interrupts
from firedamp.conduct.load import Load
from firedamp.conduct.preparing import Prepared
from firedamp.conduct.stepping import StepTrace
from firedamp.drive.collector import Progress
from firedamp.drive.crew import Crew
from firedamp.drive.replay import replay
from firedamp.drive.stride import Stride
from firedamp.record.folder import RunFolder
from firedamp.report.progress import Watcher
from firedamp.report.text import amount
from firedamp.spec.plan import Fault

_LEAST_PATIENCE_S = 15.0


class StepLoad(Load):
    def __init__(
        self,
        crew: Crew,
        folder: RunFolder,
        watcher: Watcher,
        interrupts: Interrupts,
        prepared: Prepared,
        *,
        first_index: int,
        is_first: bool,
        may_stop_early: bool,
    ) -> None:
        super().__init__(crew, folder, watcher, interrupts, prepared)
        self._first_index, self._is_first, self._may_stop_early = first_index, is_first, may_stop_early
        self._overload: Overload | None = None  # while the measured phase is being sent
        self._holder: Holder | None = None
        self.stopped_early = False

    async def _steps(self) -> None:
        crew, manifest = self._crew, self._crew.manifest
        if manifest.plan:
            self._holder = Holder(crew, self._folder.journal, self._watcher, Sight(manifest.target, self._keys))
        if self._is_first and manifest.floor == "calibrated":
            await self._calibrate()
        await self._reuse.run(lambda audit: audit.condition == "calm")
        if self._holder:
            await self._holder.prepare()
            self._step = "striking"
            await self._holder.around(self._play_under_faults)
        else:
            await self._play()
            await crew.drain()
            await self._await_calm()
        await crew.drain()
        await self._finish()

    async def _play(self) -> None:
        crew = self._crew
        crew.overtime = True
        await crew.renew()
        for at, phase in enumerate(crew.manifest.scenario.phases):
            self._step = "warming up" if phase.warm_up else f"at {amount(phase.rate or 0)}/s"
            crew.timeline.begin_next_phase()
            self._overload = Overload(phase) if self._may_stop_early and not phase.warm_up else None
            if self._trace and not phase.warm_up:
                await replay(crew, self._trace)
            elif crew.overtime:
                await asyncio.gather(*(driver.play(Stride(at, self._first_index)) for driver in crew.drivers))
        self._overload, self._step, crew.overtime, crew.timeline.over = None, "draining", False, True

    async def _play_under_faults(self) -> None:
        if self._holder and self._holder.only_on_nodes:
            await self._drain_within_reason()  # the long prompts that the fault struck
        await self._play()
        await self._drain_within_reason()
        self._step = "healing"

    async def _drain_within_reason(self) -> None:
        """Deadlines stand still under a fault, so a request to a frozen node ends only with the undo."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(_LEAST_PATIENCE_S, self._crew.manifest.scenario.duration_s or 0.0)):
                while True:
                    await self._crew.renew()
                    if not self._crew.in_flight:
                        return
                    await asyncio.sleep(0.1)

    async def _await_calm(self) -> None:
        """Overload is excused, and staying down after it is not."""
        crew, within_s = self._crew, self._crew.manifest.target.recover_within_s
        progress, name = await self._look(up_to_date=True), f"the load of {crew.manifest.scenario.phases[-1].rate:g}/s"
        setting = Setting("calm-again", Fault("saturate-kv"), 0.0, progress.calibration, progress.slowest_calm_s)
        recovery = await crew.play(recover(setting, within_s, progress, crew.manifest))
        require_recovery(recovery, self._folder.journal, name, within_s)

    async def _look(self, *, up_to_date: bool = False) -> Progress:
        crew, progress = self._crew, await super()._look(up_to_date=up_to_date)
        refused = progress.outcomes["refused"]
        if self._overload and self._overload.seen(crew.timeline.clock_s, crew.timeline.sent, crew.in_flight + refused):
            self._overload, self.stopped_early, crew.overtime = None, True, False
            if isinstance(self._trace, StepTrace):
                self._trace.wanted = False
        return progress
