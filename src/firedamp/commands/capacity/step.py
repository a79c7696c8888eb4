"""The body of one capacity step: it warms up, measures, stops early when overloaded, and leaves the target calm."""

import asyncio
import contextlib

from firedamp.chaos.health import NodeHealth
from firedamp.chaos.injector import require_recovery
from firedamp.chaos.recovery import recover
from firedamp.chaos.sender import FaultContext
from firedamp.chaos.steady_injector import SteadyInjector
from firedamp.chaos.stop_conditions import Overload
from firedamp.commands.capacity.step_plan import StepTrace
from firedamp.drive.collector import Progress
from firedamp.drive.replay import replay
from firedamp.drive.step_source import StepSource
from firedamp.drive.worker_pool import WorkerPool
from firedamp.record.folder import RunFolder
from firedamp.runner.events import Watcher
from firedamp.runner.interrupts import Interrupts
from firedamp.runner.load import Load
from firedamp.runner.preparation import Prepared
from firedamp.spec.plan import Fault
from firedamp.spec.text import amount

_LEAST_PATIENCE_S = 15.0


class StepLoad(Load):
    def __init__(
        self,
        worker_pool: WorkerPool,
        folder: RunFolder,
        watcher: Watcher,
        interrupts: Interrupts,
        prepared: Prepared,
        *,
        first_index: int,
        is_first: bool,
        may_stop_early: bool,
    ) -> None:
        super().__init__(worker_pool, folder, watcher, interrupts, prepared)
        self._first_index, self._is_first, self._may_stop_early = first_index, is_first, may_stop_early
        self._overload: Overload | None = None  # while the measured phase is being sent
        self._injector: SteadyInjector | None = None
        self.stopped_early = False

    async def _steps(self) -> None:
        worker_pool, manifest = self._worker_pool, self._worker_pool.manifest
        if manifest.plan:
            self._injector = SteadyInjector(
                worker_pool, self._folder.journal, self._watcher, NodeHealth(manifest.target, self._keys)
            )
        if self._is_first and manifest.floor == "calibrated":
            await self._calibrate()
        await self._reuse.run(lambda audit: audit.condition == "calm")
        if self._injector:
            await self._injector.prepare()
            self._step = "striking"
            await self._injector.around(self._play_under_faults)
        else:
            await self._play()
            await worker_pool.drain()
            await self._await_calm()
        await worker_pool.drain()
        await self._finish()

    async def _play(self) -> None:
        worker_pool = self._worker_pool
        worker_pool.overtime = True
        await worker_pool.renew()
        for at, phase in enumerate(worker_pool.manifest.scenario.phases):
            self._step = "warming up" if phase.warm_up else f"at {amount(phase.rate or 0)}/s"
            worker_pool.timeline.begin_next_phase()
            self._overload = Overload(phase) if self._may_stop_early and not phase.warm_up else None
            if self._trace and not phase.warm_up:
                await replay(worker_pool, self._trace)
            elif worker_pool.overtime:
                await asyncio.gather(
                    *(driver.play(StepSource(at, self._first_index)) for driver in worker_pool.drivers)
                )
        self._overload, self._step, worker_pool.overtime, worker_pool.timeline.over = None, "draining", False, True

    async def _play_under_faults(self) -> None:
        if self._injector and self._injector.only_on_nodes:
            await self._drain_within_reason()  # the long prompts that the fault struck
        await self._play()
        await self._drain_within_reason()
        self._step = "healing"

    async def _drain_within_reason(self) -> None:
        """Deadlines stand still under a fault, so a request to a frozen node ends only with the undo."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(_LEAST_PATIENCE_S, self._worker_pool.manifest.scenario.duration_s or 0.0)):
                while True:
                    await self._worker_pool.renew()
                    if not self._worker_pool.in_flight:
                        return
                    await asyncio.sleep(0.1)

    async def _await_calm(self) -> None:
        """Overload is excused, and staying down after it is not."""
        worker_pool, within_s = self._worker_pool, self._worker_pool.manifest.target.recover_within_s
        progress, name = (
            await self._look(up_to_date=True),
            f"the load of {worker_pool.manifest.scenario.phases[-1].rate:g}/s",
        )
        setting = FaultContext("calm-again", Fault("saturate-kv"), 0.0, progress.calibration, progress.slowest_calm_s)
        recovery = await worker_pool.play(recover(setting, within_s, progress, worker_pool.manifest))
        require_recovery(recovery, self._folder.journal, name, within_s)

    async def _look(self, *, up_to_date: bool = False) -> Progress:
        worker_pool, progress = self._worker_pool, await super()._look(up_to_date=up_to_date)
        refused = progress.outcomes["refused"]
        if self._overload and self._overload.seen(
            worker_pool.timeline.clock_s, worker_pool.timeline.sent, worker_pool.in_flight + refused
        ):
            self._overload, self.stopped_early, worker_pool.overtime = None, True, False
            if isinstance(self._trace, StepTrace):
                self._trace.wanted = False
        return progress
