"""The common sources: a phase of the workload, a step of a capacity search, and a list of recipes."""

import asyncio
import functools
import math
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from firedamp.drive.additions import NOTHING_MORE, Additions
from firedamp.drive.driver import Driver
from firedamp.drive.exchange import Exchange
from firedamp.drive.protocols import Handover
from firedamp.drive.retries import repeat_of
from firedamp.drive.session_client import new_session, play_session
from firedamp.drive.session_pool import OpenPhase
from firedamp.record.rows import Recipe, Record, RequestRole
from firedamp.spec.scenario import Phase
from firedamp.traffic import arrivals, follow_ups

BACK_OFF_S = 0.1  # keeps a closed loop from spinning against a target that fails at once
MOST_RETRY_AFTER_S = 30.0
RESENDS = 3
_FIRST_RESEND_S = 0.25  # where the target names no time; it doubles
_BATCH_MOST_WAIT_S = 120.0
_LONGEST_WAIT_S = 1e8  # that an event loop is sure to take
_SETTLING_STEP_S = 1.0
_POLL_EVERY_S = 0.25  # how often a slot that honours Retry-After checks whether any request is left


def asked_wait_s(record: Record) -> float:
    """Returns the wait that a refusal's Retry-After asked for, up to a limit."""
    return min(record.retry_after_s or 0.0, MOST_RETRY_AFTER_S) if record.refusal else 0.0


def back_off_s(record: Record) -> float:
    return 0.0 if record.answer_chars else max(0.0, BACK_OFF_S - (record.total_s or 0))


def follow_up_to(driver: Driver, phase: int, sent: Recipe, record: Record) -> follow_ups.FollowUp | None:
    if (repeat := repeat_of(driver, sent, record)) or record.refusal or not record.finish_reason:
        return repeat
    return follow_ups.next_turn(driver.recipes, phase, sent, driver.serial)


async def _follow_ups(driver: Driver, phase: int, sent: Recipe, exchange: Exchange, ends_at: float) -> None:
    """Sends one client's retries and later turns. No turn is taken after the phase's end."""
    while sent.phase is not None:
        if not (follow_up := follow_up_to(driver, phase, sent, await asyncio.shield(exchange.done))):
            return
        due_at, sent = time.monotonic() + follow_up.after_s, follow_up.recipe
        if sent.attempt == 1 and due_at >= ends_at:
            return
        await asyncio.sleep(follow_up.after_s)
        exchange = driver.launch(sent, due_at)


async def _until_done(exchange: Exchange) -> None:
    await asyncio.wait([exchange.done])


async def _until_ended(sessions: Collection[asyncio.Task[None]], ends_at: float) -> None:
    if sessions and (left_s := ends_at - time.monotonic()) > 0:
        await asyncio.wait(sessions, timeout=left_s if left_s < _LONGEST_WAIT_S else None)


@dataclass(kw_only=True)
class Paced:
    """A source whose requests are numbered and planned, so that another driver can carry it on."""

    began_s: float | None = None  # on the run's clock, unless it begins now
    handover: Handover = field(default_factory=Handover)

    def began_at(self, driver: Driver) -> float:
        return time.monotonic() if self.began_s is None else driver.monotonic_at(self.began_s)

    def has_row(self, stream: int, index: int) -> bool:
        return index < self.handover.reached.get(stream, 0)

    async def launch_when_due(
        self, driver: Driver, stream: int, index: int, recipe: Recipe, due_at: float, ends_at: float
    ) -> None:
        """Launches a request when it is due, or records it as missed. `stream` is the phase, or -1 for a trace."""
        await asyncio.sleep(due_at - time.monotonic())
        scenario = driver.manifest.scenario
        if due_at < driver.monotonic_at(self.handover.until_s):
            was_leased = due_at < driver.monotonic_at(self.handover.leased_until_s)
            driver.record_missed(recipe, due_at, "lost" if was_leased else "unsent")
        elif scenario.sessions and recipe.phase:
            session = new_session(driver, stream, recipe)
            driver.sessions.start(play_session(driver, session, driver.launch(session.recipe, due_at)))
        else:
            exchange = driver.launch(recipe, due_at)
            if scenario.retries or scenario.conversations or driver.manifest.reasoning_allowance:
                driver.follow(_follow_ups(driver, max(stream, 0), recipe, exchange, ends_at))
        driver.outbox.reach(stream, index)


class _Indices:
    """Holds a closed loop's indices and shows the next, since a slot takes none until it can send."""

    def __init__(self, indices: Iterator[int]) -> None:
        self._indices = indices
        self.next = next(indices, None)

    def take(self) -> None:
        self.next = next(self._indices, None)


@dataclass
class Workload(Paced):
    """Sends this driver's share of one phase, and returns an index above all that it has used.

    An open loop leaves its last requests in flight; a closed one awaits them. Sessions go on into the next phase.
    """

    phase: int
    first_index: int = 0
    # Where this is set, the phase lasts until so long after every session that started part-way had its first answer.
    settling_s: float | None = field(default=None, kw_only=True)
    hands_on: bool = field(default=False, kw_only=True)  # its closed loop leaves its last requests to the next phase

    async def play(self, driver: Driver) -> int:
        await self._pace(driver, driver.manifest.scenario.phases[self.phase])
        return await self._ended(driver)

    async def _ended(self, driver: Driver) -> int:
        await driver.outbox.deliver()  # a successor looks for missing rows only in the source under way
        return driver.outbox.reached.get(self.phase, 0)

    def _recipe(self, driver: Driver, index: int, due_s: float | None) -> Recipe:
        return driver.recipes.workload(self.phase, index, due_s)

    def _stamped(self, driver: Driver, recipe: Recipe) -> Recipe:
        """Makes a request one of this source's, though its session may have begun under another."""
        return replace(recipe, role="workload", phase=driver.manifest.scenario.phases[self.phase].name)

    async def _pace(self, driver: Driver, phase: Phase) -> None:
        if phase.change:  # their groups and keys may be out of date
            driver.sessions.keep(0)
        with driver.sessions.opened(OpenPhase(self.phase, functools.partial(self._stamped, driver))):
            await self._send(driver, phase)

    async def _send(self, driver: Driver, phase: Phase) -> None:
        began_at = self.began_at(driver)
        ends_at = began_at + (phase.duration_s or math.inf)
        if phase.concurrency:
            slots, own = arrivals.closed_loop(phase, driver.share)
            shifted = (self.first_index + at for at in own)
            indices = _Indices(index for index in shifted if not self.has_row(self.phase, index))
            while indices.next is not None and indices.next < self.handover.allowed.get(self.phase, 0):
                driver.record_missed(self._recipe(driver, indices.next, None), time.monotonic(), "lost")
                driver.outbox.reach(self.phase, indices.next)
                indices.take()
            await self._closed_loop(driver, phase, slots, indices, ends_at)
            return
        for at, due_s in arrivals.schedule(phase, driver.manifest.seed, driver.share):
            if not self.has_row(self.phase, index := self.first_index + at):
                recipe = self._recipe(driver, index, due_s)
                await self.launch_when_due(driver, self.phase, index, recipe, began_at + due_s, ends_at)
        if phase.duration_s and not phase.requests:
            await asyncio.sleep(ends_at - time.monotonic())
        await _until_ended(driver.sessions.tasks, ends_at)

    async def _closed_loop(self, driver: Driver, phase: Phase, slots: int, indices: _Indices, ends_at: float) -> None:
        concurrency, part_way = phase.concurrency or 0, list[Exchange]()
        kept = [] if phase.change else driver.sessions.keep(slots)
        firsts: list[asyncio.Task[None] | float] = [*kept, *self._staggered_s(driver, phase, slots - len(kept))]
        await asyncio.gather(*(self._slot(driver, indices, concurrency, ends_at, each, part_way) for each in firsts))
        while self.settling_s is not None and part_way and driver.lease.needs_more_load:
            now = time.monotonic()
            answered_at = max(e.launched_at + (e.record.total_s or 0.0) if e.done.done() else now for e in part_way)
            if (ends_at := min(answered_at + self.settling_s, now + _SETTLING_STEP_S)) <= now:
                return
            kept = driver.sessions.keep(slots)
            firsts = [*kept, *[0.0] * (slots - len(kept))]
            busy = (self._slot(driver, indices, concurrency, ends_at, each, None) for each in firsts)
            await asyncio.gather(asyncio.sleep(ends_at - now), *busy)

    def _staggered_s(self, driver: Driver, phase: Phase, slots: int) -> list[float]:
        """Returns when each new slot starts. Sessions do so over one think time, as they would be found."""
        sessions = driver.manifest.scenario.sessions
        over_s = min(sessions.think_time_s, (phase.duration_s or math.inf) / 2) if sessions else 0.0
        return [over_s * at / slots for at in range(slots)]

    async def _slot(
        self,
        driver: Driver,
        indices: _Indices,
        concurrency: int,
        ends_at: float,
        first: asyncio.Task[None] | float,
        part_way: list[Exchange] | None,
    ) -> None:
        """Keeps one client busy. `first` is a session that it takes over, or else how long it waits to start.

        A session that starts part-way adds its first request to `part_way`. With no such list, none starts so.
        """
        stated, resume_at = driver.manifest.scenario.sessions, 0.0
        is_part_way = bool(stated and stated.start_part_way and isinstance(first, float) and part_way is not None)
        if isinstance(first, float):
            resume_at = first and time.monotonic() + first
        else:
            await _until_ended([first], ends_at)
            if not first.done():  # the loop's timer may fire just ahead of the clock
                return
        while time.monotonic() < ends_at and (index := indices.next) is not None:
            if resume_at > time.monotonic():
                await asyncio.sleep(min(resume_at, ends_at, time.monotonic() + _POLL_EVERY_S) - time.monotonic())
                continue
            if not (driver.leased and driver.outbox.allows(self.phase, index)):
                await driver.until_leased()
                await driver.outbox.until_allowed(self.phase, index, concurrency)
                continue
            recipe = self._recipe(driver, index, None)
            session = new_session(driver, self.phase, recipe) if stated and recipe.phase else None
            if session and is_part_way:
                session.start_part_way()
                is_part_way = False
            exchange = driver.launch(self._stamped(driver, session.recipe) if session else recipe)
            driver.outbox.reach(self.phase, index)
            indices.take()
            if part_way is not None and exchange.record.session_step == "part_way":
                part_way.append(exchange)
            if session:
                await _until_ended([playing := driver.sessions.start(play_session(driver, session, exchange))], ends_at)
                if not (playing.done() and exchange.done.done()):
                    return
            elif self.hands_on:
                await _until_ended([driver.sessions.start(_until_done(exchange))], ends_at)
                if not exchange.done.done():
                    return
            record = await asyncio.shield(exchange.done)
            resume_at = time.monotonic() + asked_wait_s(record)
            if not session:
                await _follow_ups(driver, self.phase, recipe, exchange, ends_at)
            if wait_s := back_off_s(record):
                await asyncio.sleep(wait_s)


@dataclass
class ExtendedWorkload(Workload):
    """Sends a phase at its mean pace for as long as the run asks: under faults that ran late, an audit, or a watch."""

    role: RequestRole = "fault"

    def _recipe(self, driver: Driver, index: int, due_s: float | None) -> Recipe:
        recipe = driver.recipes.workload(self.phase, index, due_s, access=len(driver.manifest.scenario.phases) - 1)
        return self._stamped(driver, recipe) if recipe.phase else recipe

    def _stamped(self, driver: Driver, recipe: Recipe) -> Recipe:
        if self.role == "workload":
            return super()._stamped(driver, recipe)
        return replace(recipe, role=self.role, phase="overtime")

    async def play(self, driver: Driver) -> int:
        phase = driver.manifest.scenario.phases[self.phase]
        endless = replace(phase, duration_s=sys.float_info.max, requests=None, rate=phase.mean_rate, ramp_to=None)
        endless = replace(endless, change=None)
        pacing = asyncio.create_task(self._pace(driver, endless))
        try:
            while self._goes_on(driver) and not pacing.done():
                await asyncio.wait([pacing], timeout=0.1)
        finally:
            if not pacing.cancel():
                pacing.result()
        return await self._ended(driver)

    def _goes_on(self, driver: Driver) -> bool:
        return driver.lease.needs_more_load


@dataclass
class CoolDown(ExtendedWorkload):
    """Keeps a closed loop full until the phase's own last answers have ended, or those would have the target alone.

    The phase must have handed them on. This lasts no longer than it did.
    """

    async def play(self, driver: Driver) -> int:
        self._awaited = list(driver.sessions.tasks)
        self._ends_at = time.monotonic() + (driver.manifest.scenario.phases[self.phase].duration_s or 0.0)
        return await super().play(driver)

    def _goes_on(self, driver: Driver) -> bool:
        return time.monotonic() < self._ends_at and not all(task.done() for task in self._awaited)


@dataclass
class CapacityStepSource(Paced):
    """Sends this driver's share of one open-loop phase of a capacity step, for as long as the lease asks for load.

    Conversations go on to the end of the last phase, or the measured window would begin with none under way.
    """

    phase: int
    first_index: int

    async def play(self, driver: Driver) -> None:
        phases, began_at = driver.manifest.scenario.phases[self.phase :], self.began_at(driver)
        ends_at = began_at + sum(phase.duration_s or 0.0 for phase in phases)
        for at, due_s in arrivals.schedule(phases[0], driver.manifest.seed, driver.share):
            if not driver.lease.needs_more_load:
                return
            if not self.has_row(self.phase, index := self.first_index + at):
                recipe = driver.recipes.workload(self.phase, index, due_s)
                await self.launch_when_due(driver, self.phase, index, recipe, began_at + due_s, ends_at)
        await driver.outbox.deliver()
        await asyncio.sleep(began_at + (phases[0].duration_s or 0.0) - time.monotonic())


class BreakOff:
    """Ends whatever else a driver is sending."""

    async def play(self, driver: Driver) -> None:
        driver.break_off()


@dataclass
class Batch:
    """Sends these recipes in order, so many at a time, and returns their records.

    It gives up at the first that times out, since each of the rest would wait out its deadline too. It
    honours Retry-After, and sends the like of a rate-limited request again, until its waits add up to two minutes.
    It asks again, with a larger budget, where reasoning used one up. So there may be more records than recipes.
    """

    recipes: list[Recipe]
    concurrency: int = 1
    additions: Additions = NOTHING_MORE
    records: list[Record] = field(default_factory=list)  # as they are launched; each is filled in when it ends
    latest: dict[int, Record] = field(default_factory=dict)  # by the number of each recipe: its last attempt
    exchanges: dict[int, Exchange] = field(default_factory=dict)  # likewise
    _has_timed_out: bool = field(default=False, init=False)
    _resume_at: float = field(default=0.0, init=False)
    _wait_left_s: float = field(default=_BATCH_MOST_WAIT_S, init=False)

    async def play(self, driver: Driver) -> list[Record]:
        waiting = iter(self.recipes)

        async def slot() -> None:
            for recipe in waiting:
                await self._send_until_settled(driver, recipe)
                if self._has_timed_out:
                    return

        await asyncio.gather(*(slot() for _ in range(self.concurrency)))
        return self.records

    async def _send_until_settled(self, driver: Driver, recipe: Recipe) -> None:
        resends = 0
        while True:
            while (wait_s := self._resume_at - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            await driver.until_leased()
            is_first = recipe.number not in self.latest
            sent = recipe if is_first else driver.recipes.anew(recipe, driver.serial())
            exchange = driver.launch(sent, additions=self.additions)
            self.records.append(exchange.record)
            self.latest[recipe.number] = exchange.record
            record = await asyncio.shield(exchange.done)
            self.exchanges[recipe.number] = exchange
            self._has_timed_out |= record.ending == "deadline"
            if driver.should_ask_again(recipe, record):
                continue
            resend = record.refusal == "rate_limit" and resends < RESENDS
            may_wait = self._pause_slots(asked_wait_s(record) or resend * _FIRST_RESEND_S * 2**resends)
            if not (resend and may_wait):
                return
            resends += 1

    def _pause_slots(self, wait_s: float) -> bool:
        """Pauses every slot, unless the batch has waited too long in all. Waits that overlap count once."""
        now = time.monotonic()
        added_s = max(0.0, now + wait_s - max(now, self._resume_at))
        if added_s > self._wait_left_s:
            return False
        self._wait_left_s -= added_s
        self._resume_at = max(self._resume_at, now + wait_s)
        return True
