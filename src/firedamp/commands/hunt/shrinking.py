"""Shrinks a confirmed episode, for as long as its symptom keeps its rate.

One play proves nothing about a race. A simpler episode is played until a sequential test (Wald's) tells whether its
rate is about that of the first or far lower. The first stays the standard, or a higher one that other waits give, so
the rate can't drift down step by step.
"""

import math
import string
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from firedamp.commands.hunt.pairing import pairs
from firedamp.commands.hunt.retiming import retimed
from firedamp.commands.hunt.simplifying import Simpler, Step
from firedamp.judge.stats.wilson import wilson
from firedamp.record.hunt import Rate, Rates
from firedamp.runner.episodes.confirming import Suspect

_KEPT_SHARE, _LOST_SHARE = 0.75, 0.15  # of the first rate
_LEAST_SHARE = 0.3  # of it, that the result must have when it is measured
_TO_ACCEPT, _TO_REJECT = 4.2, -2.6  # log-likelihood ratios
_HIGH_RATE, _FEW_EVENTS, _RETIMING_SHARE = 0.8, 10, 0.3
_MOST_PLAYS, _PAIR_PLAYS = 40, 2
_MEASURED_HITS, _LATE_HITS, _CONTROLS = 10, 4, 5


class Shrunk(NamedTuple):
    suspect: Suspect
    rates: Rates
    is_minimal: bool


def _renamed(suspect: Suspect) -> Suspect:
    """Calls the requests a, b, c, if they are few."""
    if len(sends := suspect.episode.sends) > len(string.ascii_lowercase):
        return suspect.in_episode(suspect.episode)
    names = dict(zip(sends, string.ascii_lowercase, strict=False))
    events = (
        replace(event, **{key: names.get(getattr(event, key)) for key in ("send", "cancel", "after", "retry_of")})
        for event in suspect.episode.events
    )
    renamed = suspect.in_episode(suspect.episode.with_events(events))
    renamed.watched = tuple(names[name] for name in suspect.watched if name in names)
    return renamed


class Shrinker:
    def __init__(self, suspect: Suspect, first: Rates, until_s: float) -> None:
        self._accepted, self._first, self._until_s = [suspect], first, until_s
        suspect.takes_proof = False
        self._hold_to(first.played)
        self._is_retimed = False
        self._tried: set[bytes] = set()
        self._simpler = Simpler(suspect.player.manifest, suspect.player.geometry)

    def _hold_to(self, standard: Rate) -> None:
        self._rate = rate = (standard.hits + 1) / (standard.plays + 2)
        self._kept, self._least = _KEPT_SHARE * rate, _LEAST_SHARE * rate
        self._lost = min(max(_LOST_SHARE * rate, self._best.by_chance), self._kept / 2)

    @property
    def _best(self) -> Suspect:
        return self._accepted[-1]

    @property
    def _has_time(self) -> bool:
        return self._best.player.clock_s < self._until_s

    async def with_fewer_events(self) -> Suspect:
        await self._try_pairs(self._best)
        await self._try(self._simpler.removals(self._best.episode, self._best.involved))
        return self._best

    async def shrink(self) -> Shrunk:
        simpler, steps_taken = self._simpler, 0
        while steps_taken < (steps_taken := len(self._accepted)) and self._has_time:
            await self.with_fewer_events()
            if not self._is_retimed:
                await self._retime(self._rate, _RETIMING_SHARE)
            for steps_for in simpler.options, simpler.lengths, simpler.orders:
                await self._try(steps_for(self._best.episode))
        is_minimal = self._has_time
        self._accepted.append(_renamed(self._best))
        while len(self._accepted) > 1:
            rate = await self._measure()
            # At a rate that has sunk, steps that took nothing away may have been rejected.
            is_minimal &= wilson(rate.hits, rate.plays)[1] >= self._kept
            if await self._retime(rate.hits / rate.plays, 1.0):  # its steps may have led to the edge of a window
                rate = await self._measure()
            if rate.hits > max(self._least, self._best.by_chance) * rate.plays:
                return Shrunk(self._best, await self._with_controls(Rates(rate)), is_minimal)
            del self._accepted[(len(self._accepted) + 1) // 2 :]  # flukes have let its rate sink
            is_minimal = False
        return Shrunk(self._best, await self._with_controls(self._first), is_minimal)

    async def _retime(self, rate: float, share: float) -> bool:
        """Returns whether a low rate was raised, within that share of the time that is left."""
        best, now_s = self._best, self._best.player.clock_s
        if rate >= _HIGH_RATE or not 1 < len(best.episode.events) <= _FEW_EVENTS:
            return False
        self._is_retimed = True
        if found := await retimed(best, now_s + share * (self._until_s - now_s)):
            self._accepted.append(found[0])
            self._hold_to(found[1])
        return bool(found)

    async def _try_pairs(self, crowded: Suspect) -> None:
        """The right pair shows the symptom nearly every time, so the others get few plays."""
        for pair in pairs(crowded.episode, crowded.last_hit.records, crowded.involved[0]) if crowded.last_hit else ():
            if pair.size >= crowded.episode.size or not self._has_time:
                continue
            if await (candidate := crowded.in_episode(pair)).shows_within(_PAIR_PLAYS):
                await self._test(candidate)
            if self._best is candidate:
                return

    async def _test(self, candidate: Suspect) -> None:
        if await self._keeps_its_rate(candidate):
            self._accepted.append(candidate)
            load = candidate.player.load
            load.show(f"{load.step.partition(',')[0]}, {candidate.episode.size} events")

    async def _try(self, steps: Iterable[Step]) -> None:
        for step in steps:
            best, episode = self._best, step(self._best.episode)
            key = msgspec.json.encode(episode)
            loses_its_victims = best.watched and not set(best.watched) & episode.sends.keys()
            if episode == best.episode or loses_its_victims or key in self._tried:
                continue
            self._tried |= {key, msgspec.json.encode(best.episode)}
            await self._test(best.in_episode(episode))

    async def _keeps_its_rate(self, candidate: Suspect) -> bool:
        hit, miss = math.log(self._kept / self._lost), math.log((1 - self._kept) / (1 - self._lost))
        evidence = 0.0
        for _ in range(_MOST_PLAYS):
            if not (_TO_REJECT < evidence < _TO_ACCEPT and self._has_time):
                break
            evidence += hit if await candidate.shows() else miss
        return evidence >= _TO_ACCEPT

    async def _measure(self) -> Rate:
        """Plays it afresh, since the plays that had it accepted were chosen for their hits. Late, it plays fewer."""
        rate = Rate()
        while rate.hits < (_MEASURED_HITS if self._has_time else _LATE_HITS) and rate.plays < _MOST_PLAYS:
            rate = rate.plus(await self._best.shows())
        return rate

    async def _with_controls(self, rates: Rates) -> Rates:
        while rates.one_at_a_time.plays < (_CONTROLS if self._has_time else 1):
            rates = await self._best.with_controls(rates)
        return rates
