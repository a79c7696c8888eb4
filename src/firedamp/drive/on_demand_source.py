"""Sends the workload a request at a time, for clients that set their own pace."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from firedamp.drive.driver import Driver
from firedamp.drive.sources import BACK_OFF_S, asked_wait_s, back_off_s, follow_up_to
from firedamp.drive.timeline import Timeline
from firedamp.record.rows import Recipe
from firedamp.spec.scenario import Phase


class ClientFollowUp(NamedTuple):
    """What a client does next: it waits, and then retries, takes its next turn, or else starts afresh."""

    wait_s: float
    follow_up: "OnDemandRequest | None"


@dataclass
class OnDemandRequest:
    phase: int
    request: int | Recipe  # an index into the phase, or a follow-up's own recipe

    @property
    def if_lost(self) -> ClientFollowUp:
        """The result if the driver is lost. The request may have been sent, so no other driver plays it again."""
        return ClientFollowUp(BACK_OFF_S, None)

    async def play(self, driver: Driver) -> ClientFollowUp:
        recipe = driver.recipes.workload(self.phase, self.request) if isinstance(self.request, int) else self.request
        record = await driver.send(recipe)
        if follow_up := follow_up_to(driver, self.phase, recipe, record):
            return ClientFollowUp(follow_up.after_s, OnDemandRequest(self.phase, follow_up.recipe))
        return ClientFollowUp(max(asked_wait_s(record), back_off_s(record)), None)


class PhaseCycle:
    """Gives out requests from each phase in turn, for its duration or count, then from all but the warm-ups again.

    The timeline follows the first round, which begins with the first request. No phase is left before it has given
    one, or busy clients could miss the very phase that has the long prompts.
    """

    def __init__(self, phases: list[Phase], timeline: Timeline) -> None:
        self._phases = phases
        self._timeline = timeline
        every = range(len(phases))
        again = [at for at in every if not phases[at].warm_up]
        self._upcoming = itertools.chain(every, itertools.cycle(again or every))
        self._given: Counter[int] = Counter()  # by phase, over all rounds
        self._at = 0
        self._given_here = 0
        self._began_s = 0.0

    @property
    def phase(self) -> Phase | None:
        return self._phases[self._at] if self._given else None

    def deal(self) -> OnDemandRequest:
        if not self._given:
            self._begin_next()
        on_demand = OnDemandRequest(self._at, self._given[self._at])
        self._given[self._at] += 1
        self._given_here += 1
        return on_demand

    def move_on(self) -> None:
        """Begins the next phase if this one has had its duration or its count."""
        phase, elapsed_s = self._phases[self._at], self._timeline.clock_s - self._began_s
        by_count = phase.requests and self._given_here >= phase.requests
        if self._given_here and (by_count or (phase.duration_s and elapsed_s >= phase.duration_s)):
            self._begin_next()

    def _begin_next(self) -> None:
        timeline = self._timeline
        self._at, self._given_here, self._began_s = next(self._upcoming), 0, timeline.clock_s
        if len(timeline.phase_began_s) < len(self._phases):
            timeline.begin_next_phase()
        else:
            timeline.over = True
