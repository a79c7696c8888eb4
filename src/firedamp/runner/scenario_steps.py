"""The steps of `run` and `check`: a scenario's phases under its faults, with the experiments around them."""

import asyncio

from msgspec.structs import replace

from firedamp.chaos.injector import Injector
from firedamp.drive.protocols import Handover
from firedamp.drive.replay import replay
from firedamp.drive.sources import Workload
from firedamp.judge import floor
from firedamp.runner.episodes.player import Player
from firedamp.runner.episodes.regression import play_regression
from firedamp.runner.idle_kv import IdleUse
from firedamp.runner.load import Load
from firedamp.runner.resume_point import ResumePoint


async def play_scenario(load: Load, resumed: ResumePoint | None = None) -> None:
    """A resumed run leaves out what its rows show to be done."""
    pool, manifest = load.worker_pool, load.worker_pool.manifest
    experiments = load.experiments(resumed.audits if resumed else {})
    is_scheduled = manifest.plan and not manifest.plays_episodes
    injector = is_scheduled and Injector(pool, load.folder.journal, load.watcher, load.node_health())
    has_begun = resumed is not None and resumed.phase is not None
    if manifest.floor == "calibrated" and not (has_begun or (resumed and floor.succeeded(manifest.calibration))):
        await load.calibrate()
    if injector:
        await injector.prepare()
    if not has_begun:
        await experiments.before_load()
    idle = manifest.scenario.drift and IdleUse(manifest.target, load.keys, manifest.scenario.drift.idle_kv)
    if idle:
        await idle.read_before()
    async with asyncio.TaskGroup() as group:
        if injector:
            group.create_task(injector.run())
        for at, phase in enumerate(manifest.scenario.phases):
            if phase.change:
                await load.access.make(at)
            await (_resume_phase(load, at, resumed) if resumed else _play_phase(load, at))
            if phase.change:
                await load.access.confirm(at)
                await experiments.after_change(at)
        pool.timeline.over = True
        if pool.needs_more_load:
            load.show("overtime")
            await pool.extend_workload("fault")
        load.show("draining")
    await pool.drain()
    if injector:
        await injector.await_nodes()
    if idle:
        pool.manifest = replace(pool.manifest, idle_kv=await idle.before_and_after())
    await experiments.after_load()
    if episode := manifest.scenario.episode:
        await play_regression(await Player.on(load), episode)


async def _play_phase(load: Load, at: int) -> None:
    pool = load.worker_pool
    load.show(pool.manifest.scenario.phases[at].name)
    pool.timeline.begin_next_phase()
    await (replay(pool, load.trace) if load.trace else pool.play_phase(at))


async def _resume_phase(load: Load, at: int, resumed: ResumePoint) -> None:
    pool, phase = load.worker_pool, load.worker_pool.manifest.scenario.phases[at]
    open_s, due_s = resumed.clock_s - resumed.first_sent_s.get(at, resumed.clock_s), resumed.last_due_s.get(at)
    if at < (resumed.phase or 0):
        pool.timeline.begin_next_phase(open_s)
        return
    load.show(phase.name)
    pool.timeline.begin_next_phase(open_s if phase.concurrency else due_s or 0.0, resumed.requests[at])
    if load.trace:
        await replay(pool, load.trace, due_s)
        return
    first_index = next(gap.first_index for gap in reversed(pool.manifest.gaps) if gap.part == "run")
    taken = [first_index + resumed.taken.get((at, worker), 0) for worker in range(len(pool.drivers))]
    began_s = pool.timeline.phase_began_s[at]
    await pool.play_phase(at, [Workload(at, first_index, began_s=began_s, handover=Handover({at: n})) for n in taken])
