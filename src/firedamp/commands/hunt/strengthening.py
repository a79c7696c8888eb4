"""Looks for a form of an episode in which a rare symptom comes back often.

A first sighting may owe much to luck: a window that was hit by a queue's delay, or a request of the episode beside it.
Confirming and shrinking cost many plays for each hit, so it pays to try a few variations first.
"""

import itertools
from collections.abc import Iterator

from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.pairing import JUST_BEFORE_S, pairs, retimed_pair
from firedamp.commands.hunt.recorded import episode_of
from firedamp.commands.hunt.shrinking import Shrinker
from firedamp.commands.hunt.simplifying import without
from firedamp.commands.hunt.varying import Sighting, varied
from firedamp.record.hunt import Rate, Rates
from firedamp.runner.episodes.confirming import Suspect
from firedamp.runner.episodes.player import Play
from firedamp.spec.episode import Episode

_STRONG_HITS, _LEAST_HITS, _MOST_MISSES = 5, 2, 3
_FEW_EVENTS, _MORE_PAIRS = 6, 40
_MOST_CUTTING_S = 45.0


def _as_sighted(suspect: Suspect, around: list[Play]) -> Iterator[Sighting]:
    """Yields the episode up to its victim's end, then all that was in flight with it."""
    assert suspect.last_hit
    play, name, player = suspect.last_hit, suspect.victims(suspect.last_hit)[0], suspect.player
    victim = play.records[name]
    later = [other for other, record in play.records.items() if record.sent_s > victim.ended_s]
    later = [other for other in later if other not in suspect.involved]
    yield Sighting(without(play.episode, later, player.geometry) or play.episode, play.records, suspect.involved)
    sources = {mark.source_request for mark in victim.marks if not mark.in_prompt}
    beside = [
        record
        for other in [play, *(each for each in around if each is not play)]
        for record in other.records.values()
        if record.sent_s <= victim.ended_s
        and (other is play or record.request_id in sources or record.ended_s >= victim.sent_s - JUST_BEFORE_S)
    ]
    known = [record.request_id for record in beside if record.request_id in sources]
    if any(record.episode != victim.episode for record in beside) and not play.episode.fault:
        episode = episode_of(beside, player.manifest, player.geometry)
        yield Sighting(episode, {record.request_id: record for record in beside}, [victim.request_id, *known])


async def _screen(candidate: Suspect, tries: int, until_s: float) -> Rate:
    rate = Rate()
    while rate.hits < _STRONG_HITS and rate.plays - rate.hits < (_MOST_MISSES if rate.hits else tries):
        if candidate.player.clock_s >= until_s:
            break
        rate = rate.plus(await candidate.shows())
    return rate


class _Forms:
    """Proposes episodes to screen, and keeps the best so far."""

    def __init__(self, suspect: Suspect, around: list[Play]) -> None:
        self._player, self._sighted = suspect.player, list(_as_sighted(suspect, around))
        self._dice = Dice(self._player.manifest.seed, "variations", round(self._player.clock_s))
        self.best: Suspect | None = None
        self.best_rate = Rate()

    def note(self, candidate: Suspect, rate: Rate) -> None:
        is_smaller = self.best and candidate.episode.size < self.best.episode.size
        if rate.hits > self.best_rate.hits or (rate.hits == self.best_rate.hits and is_smaller):
            self.best, self.best_rate = candidate, rate

    def proposals(self, variations: int) -> Iterator[tuple[Episode, int]]:
        """Yields each with the plays that it gets for a first hit. A symptom that has come back gets more pairs."""
        yield from itertools.takewhile(lambda _: self.best_rate.hits < _STRONG_HITS, self._while_weak(variations))
        for _ in range(_MORE_PAIRS * (self.best_rate.hits >= _LEAST_HITS)):
            if self.best and (self.best.episode.size > _FEW_EVENTS or self.best_rate.hits < _STRONG_HITS):
                yield from self._a_pair()

    def _while_weak(self, variations: int) -> Iterator[tuple[Episode, int]]:
        yield from ((each.episode, 2) for each in self._sighted)
        widest = self._sighted[-1]
        yield from ((pair, 1) for pair in pairs(widest.episode, widest.records, widest.involved[0]))
        for _ in range(variations):
            yield from self._a_pair()
            yield varied(self._a_sighting(), self._player.manifest, self._player.geometry, self._dice), 1

    def _a_pair(self) -> Iterator[tuple[Episode, int]]:
        episode, records, involved = self._a_sighting()
        if pair := retimed_pair(episode, records, involved[0], self._dice):
            yield pair, 1

    def _a_sighting(self) -> Sighting:
        if (best := self.best) and best.last_hit and self._dice.chance(0.6):
            return Sighting(best.episode, best.last_hit.records, best.involved)
        return self._dice.one_of(self._sighted)


async def strengthened(suspect: Suspect, around: list[Play], variations: int, until_s: float) -> list[Suspect]:
    """Returns the form that showed the symptom most often, if any did. `around` are the plays beside the first.

    One that is to be tested beside controls is cut down first, since those send its requests in turn. The whole form
    then follows it, since a few lucky plays may have cut too much.
    """
    forms = _Forms(suspect, around)
    for episode, tries in forms.proposals(variations):
        candidate = Suspect(suspect.player, episode, suspect.symptom, replays=suspect.replays)
        rate = await _screen(candidate, tries, until_s)
        if candidate.symptom != suspect.symptom:  # a replay has given proof
            return await strengthened(candidate, [], variations, until_s) or [candidate]
        forms.note(candidate, rate)
        if suspect.player.clock_s >= until_s:
            break
    best, best_rate = forms.best, forms.best_rate
    if not best or best.is_proof:
        return [best] if best else []
    if best_rate.hits < _LEAST_HITS or await best.shows_in_both_controls():
        return []
    cut_by_s = min(until_s, suspect.player.clock_s + _MOST_CUTTING_S)
    fewer = await Shrinker(best, Rates(best_rate), cut_by_s).with_fewer_events()
    return [best] if fewer is best else [fewer, best]
