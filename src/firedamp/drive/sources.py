"""The common sources: a phase of the workload, a step of a capacity search, and a list of recipes."""

import asyncio
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from firedamp.drive.driver import Driver
from firedamp.drive.exchange import Exchange
from firedamp.drive.protocols import Handover
from firedamp.record.rows import Recipe, Record, RequestRole
from firedamp.spec.scenario import Phase
from firedamp.traffic import arrivals, follow_ups

BACK_OFF_S = 0.1  # keeps a closed loop from spinning against a target that fails at once
MOST_RETRY_AFTER_S = 30.0
RESENDS = 3
_FIRST_RESEND_S = 0.25  # where the target names no time; it doubles
_BATCH_MOST_WAIT_S = 120.0
_POLL_EVERY_S = 0.25  # how often a slot that honours Retry-After checks whether any request is left


def asked_wait_s(record: Record) -> float:
    """Returns the wait that a refusal's Retry-After asked for, up to a limit."""
    return min(record.retry_after_s or 0.0, MOST_RETRY_AFTER_S) if record.refusal else 0.0


def back_off_s(record: Record) -> float:
    return 0.0 if record.answer_chars else max(0.0, BACK_OFF_S - (record.total_s or 0))


def follow_up_to(driver: Driver, phase: int, sent: Recipe, record: Record) -> follow_ups.FollowUp | None:
    if driver.reasoning.should_ask_again(sent, record):
        again = driver.recipes.anew(sent, driver.serial())
        return follow_ups.FollowUp(0.0, replace(again, attempt=sent.attempt + 1, due_s=None))
    if record.finish_reason and not record.refusal:
        return follow_ups.next_turn(driver.recipes, phase, sent, driver.serial)
    return follow_ups.retry(driver.recipes, sent, record, driver.serial)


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

    An open loop leaves its last requests in flight; a closed one awaits them.
    """

    phase: int
    first_index: int = 0

    async def play(self, driver: Driver) -> int:
        await self._pace(driver, driver.manifest.scenario.phases[self.phase])
        return await self._ended(driver)

    async def _ended(self, driver: Driver) -> int:
        await driver.outbox.deliver()  # a successor looks for missing rows only in the source under way
        return driver.outbox.reached.get(self.phase, 0)

    def _recipe(self, driver: Driver, index: int, due_s: float | None) -> Recipe:
        return driver.recipes.workload(self.phase, index, due_s)

    async def _pace(self, driver: Driver, phase: Phase) -> None:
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
            await asyncio.gather(*(self._slot(driver, indices, phase.concurrency, ends_at) for _ in range(slots)))
            return
        for at, due_s in arrivals.schedule(phase, driver.manifest.seed, driver.share):
            if not self.has_row(self.phase, index := self.first_index + at):
                recipe = self._recipe(driver, index, due_s)
                await self.launch_when_due(driver, self.phase, index, recipe, began_at + due_s, ends_at)
        if phase.duration_s and not phase.requests:
            await asyncio.sleep(ends_at - time.monotonic())

    async def _slot(self, driver: Driver, indices: _Indices, concurrency: int, ends_at: float) -> None:
        resume_at = 0.0
        while time.monotonic() < ends_at and (index := indices.next) is not None:
            if resume_at > time.monotonic():
                await asyncio.sleep(min(resume_at, ends_at, time.monotonic() + _POLL_EVERY_S) - time.monotonic())
                continue
            if not (driver.leased and driver.outbox.allows(self.phase, index)):
                await driver.until_leased()
                await driver.outbox.until_allowed(self.phase, index, concurrency)
                continue
            exchange = driver.launch(recipe := self._recipe(driver, index, None))
            driver.outbox.reach(self.phase, index)
            indices.take()
            record = await asyncio.shield(exchange.done)
            resume_at = time.monotonic() + asked_wait_s(record)
            await _follow_ups(driver, self.phase, recipe, exchange, ends_at)
            if wait_s := back_off_s(record):
                await asyncio.sleep(wait_s)


@dataclass
class ExtendedWorkload(Workload):
    """Sends a phase at its mean pace for as long as the run asks: under faults that ran late, an audit, or a watch."""

    role: RequestRole = "fault"

    def _recipe(self, driver: Driver, index: int, due_s: float | None) -> Recipe:
        recipe = driver.recipes.workload(self.phase, index, due_s, access=len(driver.manifest.scenario.phases) - 1)
        return replace(recipe, role=self.role, phase="overtime") if recipe.phase and self.role != "workload" else recipe

    async def play(self, driver: Driver) -> int:
        phase = driver.manifest.scenario.phases[self.phase]
        endless = replace(phase, duration_s=sys.float_info.max, requests=None, rate=phase.mean_rate, ramp_to=None)
        pacing = asyncio.create_task(self._pace(driver, endless))
        try:
            while driver.lease.needs_more_load and not pacing.done():
                await asyncio.wait([pacing], timeout=0.1)
        finally:
            if not pacing.cancel():
                pacing.result()
        return await self._ended(driver)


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


@dataclass
class Batch:
    """Sends these recipes in order, so many at a time, and returns their records.

    It gives up at the first that times out, since each of the rest would wait out its deadline too. It
    honours Retry-After, and sends the like of a rate-limited request again, until its waits add up to two minutes.
    It asks again, with a larger budget, where reasoning used one up. So there may be more records than recipes.
    """

    recipes: list[Recipe]
    concurrency: int = 1
    records: list[Record] = field(default_factory=list)  # as they are launched; each is filled in when it ends
    latest: dict[int, Record] = field(default_factory=dict)  # by the number of each recipe: its last attempt
    _resume_at: float = field(default=0.0, init=False)
    _wait_left_s: float = field(default=_BATCH_MOST_WAIT_S, init=False)

    async def play(self, driver: Driver) -> list[Record]:
        waiting = iter(self.recipes)

        async def slot() -> None:
            for recipe in waiting:
                await self._send_until_settled(driver, recipe)
                if any(record.ending == "deadline" for record in self.records):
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
            exchange = driver.launch(recipe if is_first else driver.recipes.anew(recipe, driver.serial()))
            self.records.append(exchange.record)
            self.latest[recipe.number] = exchange.record
            record = await asyncio.shield(exchange.done)
            if driver.reasoning.should_ask_again(recipe, record):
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
