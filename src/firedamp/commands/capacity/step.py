"""One step of a capacity search, which warms up, measures, stops early when overloaded, and leaves the target calm."""

import asyncio
import contextlib

from firedamp.chaos.injector import require_recovery
from firedamp.chaos.recovery import recover
from firedamp.chaos.sender import FaultContext
from firedamp.chaos.steady_injector import SteadyInjector
from firedamp.chaos.stop_conditions import Overload
from firedamp.commands.capacity.step_plan import StepTrace
from firedamp.drive.collector import Progress
from firedamp.drive.replay import replay
from firedamp.drive.sources import CapacityStepSource, CoolDown, Workload
from firedamp.judge.capacity.step_result import unit_of
from firedamp.runner.load import Load
from firedamp.spec.command_options import load_words
from firedamp.spec.plan import Fault
from firedamp.spec.scenario import Phase

_LEAST_DRAIN_TIMEOUT_S = 15.0


class CapacityStep:
    def __init__(self, load: Load, *, first_index: int, is_first: bool, may_stop_early: bool) -> None:
        self._load, self._worker_pool = load, load.worker_pool
        load.on_progress.append(self._stop_if_overloaded)
        self._first_index, self._is_first, self._may_stop_early = first_index, is_first, may_stop_early
        self._overload: Overload | None = None  # while the measured phase is being sent
        self._injector: SteadyInjector | None = None
        self.stopped_early = False
        phase = load.worker_pool.manifest.scenario.phases[-1]
        self._load_words = load_words(phase.concurrency or phase.rate or 0, unit_of(load.worker_pool.manifest.scenario))

    async def steps(self) -> None:
        worker_pool, manifest = self._worker_pool, self._worker_pool.manifest
        if manifest.plan:
            self._injector = SteadyInjector(
                worker_pool, self._load.folder.journal, self._load.watcher, self._load.node_health()
            )
        if self._is_first and manifest.floor == "calibrated":
            await self._load.calibrate()
        await self._load.experiments().before_load()
        if self._injector:
            await self._injector.prepare()
            self._load.show("injecting")
            await self._injector.around(self._play_under_faults)
        else:
            await self._play()
            await worker_pool.drain()
            await self._await_recovery()
        await worker_pool.drain()

    async def _play(self) -> None:
        worker_pool = self._worker_pool
        worker_pool.needs_more_load = True
        await worker_pool.renew()
        for at, phase in enumerate(worker_pool.manifest.scenario.phases):
            self._load.show("warming up" if phase.warm_up else f"at {self._load_words}")
            worker_pool.timeline.begin_next_phase()
            self._overload = Overload(phase) if self._may_stop_early and phase.rate and not phase.warm_up else None
            if phase.concurrency:
                await self._play_closed_loop(at, phase)
            elif self._load.trace and not phase.warm_up:
                await replay(worker_pool, self._load.trace)
            elif worker_pool.needs_more_load:
                await asyncio.gather(
                    *(driver.play(CapacityStepSource(at, self._first_index)) for driver in worker_pool.drivers)
                )
        self._load.show("draining")
        self._overload, worker_pool.needs_more_load, worker_pool.timeline.over = None, False, True

    async def _play_closed_loop(self, at: int, phase: Phase) -> None:
        pool, has_users = self._worker_pool, not self._worker_pool.manifest.scenario.sessions
        shares = [
            Workload(at, self._first_index, settling_s=phase.settling_s, hands_on=has_users) for _ in pool.drivers
        ]
        await pool.play_phase(at, shares)
        if has_users and not phase.warm_up:
            await pool.play_phase(at, [CoolDown(at, pool.next_indices[at]) for _ in pool.drivers])

    async def _play_under_faults(self) -> None:
        if self._injector and self._injector.only_on_nodes:
            await self._drain_with_timeout()  # the long prompts that the fault hit
        await self._play()
        await self._drain_with_timeout()
        self._load.show("healing")

    async def _drain_with_timeout(self) -> None:
        """Deadlines stand still under a fault, so a request to a frozen node ends only with the undo."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(
                max(_LEAST_DRAIN_TIMEOUT_S, self._worker_pool.manifest.scenario.duration_s or 0.0)
            ):
                while True:
                    await self._worker_pool.renew()
                    if not self._worker_pool.in_flight:
                        return
                    await asyncio.sleep(0.1)

    async def _await_recovery(self) -> None:
        """Overload is excused, and staying down after it is not."""
        worker_pool, within_s = self._worker_pool, self._worker_pool.manifest.target.recover_within_s
        progress = await self._load.look(up_to_date=True)
        name = f"the load of {self._load_words}"
        context = FaultContext("calm-again", Fault("saturate-kv"), 0.0, progress.calibration, progress.slowest_calm_s)
        recovery = await worker_pool.play(recover(context, within_s, progress, worker_pool.manifest))
        require_recovery(recovery, self._load.folder.journal, name, within_s)

    def _stop_if_overloaded(self, progress: Progress) -> None:
        worker_pool = self._worker_pool
        refused = progress.outcomes["refused"]
        if self._overload and self._overload.seen(
            worker_pool.timeline.clock_s, worker_pool.timeline.sent, worker_pool.in_flight + refused
        ):
            self._overload, self.stopped_early, worker_pool.needs_more_load = None, True, False
            if isinstance(self._load.trace, StepTrace):
                self._load.trace.wanted = False
