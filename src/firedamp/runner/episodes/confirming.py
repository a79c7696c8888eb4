"""Replays a suspect episode with fresh marks, beside its controls, until it is confirmed or dismissed."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from msgspec.structs import replace

from firedamp.judge.checks.episodes import case_name
from firedamp.judge.symptoms import NEED_A_CONTROL, chance, standing
from firedamp.record.hunt import Rate, Rates
from firedamp.runner.episodes.player import Play, Player
from firedamp.spec.episode import WRONG_ANSWER, Episode

_MOST_SLIPS = 0.2  # that a whole play may be expected to have, for any of its requests to count
_RARE_SLIPS = 0.06  # and for hits that fall on other requests each time to be worth a test
_TRIAGE_HITS = 3
_RARE_SHARE = 0.02
_MANY_HITS, _TIMES_CHANCE = 8, 3
# After so many replays, a test goes on only if the chance of what they have shown is under this.
_LOOKS = {5: 0.51, 10: 0.25, 20: 0.06, 40: 0.006, 60: 0.002, 100: 0.0}
_PATIENT_LOOKS = {20: 0.51, 40: 0.13, 80: 0.01, 150: 0.0}
_PROOF_HITS, _PROOF_PLAYS, _PLAYS_FOR_A_FIRST_HIT = 4, 40, 12


@dataclass
class Replays:
    """Counts the plays of all the forms of one suspect."""

    hits: int = 0
    by_chance: float = 0.0  # how many a sound target would have given

    @property
    def are_beyond_chance(self) -> bool:
        return self.hits >= max(_MANY_HITS, _TIMES_CHANCE * self.by_chance)


@dataclass
class Suspect:
    """An episode, and the symptom that is looked for in it."""

    player: Player
    episode: Episode
    symptom: str
    last_hit: Play | None = None
    watched: tuple[str, ...] = ()  # the requests in which it counts, if not all
    lane: int = 0
    takes_proof: bool = True  # a replay that gives proof of a fault makes that the symptom
    replays: Replays = dataclasses.field(default_factory=Replays)

    @classmethod
    def of(cls, player: Player, play: Play, symptom: str) -> Self:
        """Where the model often slips, only the requests that went wrong are watched, or each play would be a hit."""
        suspect = cls(player, play.episode, symptom, play)
        if suspect.by_chance > _MOST_SLIPS:
            suspect.watched = tuple(play.symptoms[symptom])
        return suspect

    @property
    def is_proof(self) -> bool:
        return self.symptom not in NEED_A_CONTROL

    @property
    def is_rare(self) -> bool:
        """Whether the symptom is unlike a model's slips, and so is worth more replays."""
        return self.symptom != WRONG_ANSWER and self.player.usual_share(self.symptom) < _RARE_SHARE

    @property
    def by_chance(self) -> float:
        """About how often a play would be a hit on a sound target."""
        return self.player.usual_share(self.symptom) * len(self.watched or self.episode.sends)

    def in_episode(self, episode: Episode) -> Self:
        return dataclasses.replace(self, episode=episode, last_hit=None, takes_proof=False)

    def victims(self, play: Play) -> list[str]:
        return [name for name in play.symptoms.get(self.symptom, ()) if not self.watched or name in self.watched]

    @property
    def involved(self) -> list[str]:
        """The last victim, and any request of its play whose text it got."""
        if not (play := self.last_hit):
            return []
        victim = self.victims(play)[0]
        sources = {mark.source_request for mark in play.records[victim].marks if not mark.in_prompt}
        return [victim, *(name for name, record in play.records.items() if record.request_id in sources)]

    async def _replay(self, episode: Episode, **how: Any) -> Play:
        play = await self.player.play(
            episode, self.lane, expects_silence=self.symptom == "hang", watched=self.watched, **how
        )
        if episode is self.episode and self.takes_proof and (proof := play.proof) and not self.is_proof:
            self.symptom, self.watched = proof, ()
        if episode is self.episode and self.victims(play):
            self.last_hit = play
        await self.player.await_service([play])
        return play

    async def shows(self, case: str | None = None) -> bool:
        is_hit = bool(self.victims(await self._replay(self.episode, case=case)))
        self.replays.hits += is_hit
        self.replays.by_chance += self.by_chance
        return is_hit

    async def shows_within(self, plays: int) -> bool:
        for _ in range(plays):
            if await self.shows():
                return True
        return False

    async def shows_in_both_controls(self) -> bool:
        return bool((await self.with_controls(Rates())).unshared.hits)

    async def with_controls(self, rates: Rates, case: str | None = None) -> Rates:
        """Adds a play of the first control and, if the symptom shows there too, one of the second."""
        control = self.episode.one_at_a_time(self.watched)
        in_turn = bool(self.victims(await self._replay(control, arm="control", case=case)))
        rates = replace(rates, one_at_a_time=rates.one_at_a_time.plus(in_turn))
        if not in_turn:
            return rates
        unshared = bool(self.victims(await self._replay(control.unshared(), arm="cold", case=case)))
        return replace(rates, unshared=rates.unshared.plus(unshared))


async def is_worth_a_test(suspect: Suspect) -> bool:
    """Most suspects are a model's slips, which a few plays dismiss. These count for nothing in the test itself."""
    hits, misses = [suspect.last_hit] if suspect.last_hit else [], 0
    while len(hits) <= _TRIAGE_HITS and not suspect.is_proof:
        if misses > len(hits):
            return False
        if not (await suspect.shows() and suspect.last_hit):
            misses += 1
            continue
        hits.append(suspect.last_hit)
        # A control is one at a time only where no other episode is under way.
        if len(hits) == _TRIAGE_HITS and suspect.player.lanes == 1 and await suspect.shows_in_both_controls():
            return False
    if suspect.is_proof or suspect.by_chance <= _RARE_SLIPS:
        return True
    # A race has its victims, and slips fall anywhere. Watching fewer requests makes the test far shorter.
    victims = Counter(name for play in hits for name in suspect.victims(play))
    if not (again := tuple(name for name, times in victims.items() if times > 1)):
        return False
    suspect.watched = again
    suspect.last_hit = next(play for play in hits if suspect.victims(play))
    return True


async def confirm(suspect: Suspect, until_s: float, *, is_patient: bool = False) -> Rates | None:
    """Returns the rates of a symptom that comes back, and is not the model's doing.

    A search has other suspects to turn to, and soon gives up on a low rate. A regression is patient, and so is
    the test of a symptom that has already come back.
    """
    looks = _PATIENT_LOOKS if is_patient else _LOOKS
    rates = None if suspect.is_proof else await _beats_its_controls(suspect, until_s, looks)
    return await _comes_back(suspect, until_s) if suspect.is_proof else rates  # a replay may have given proof


async def _comes_back(suspect: Suspect, until_s: float) -> Rates | None:
    rate = Rate()
    while rate.hits < _PROOF_HITS and rate.plays < (_PROOF_PLAYS if rate.hits else _PLAYS_FOR_A_FIRST_HIT):
        if suspect.player.clock_s >= until_s:
            break
        rate = rate.plus(await suspect.shows())
    return Rates(rate) if rate.hits else None


async def _beats_its_controls(suspect: Suspect, until_s: float, looks: dict[int, float]) -> Rates | None:
    """Plays episode and control by turns, so that whatever else changes meanwhile does so for both."""
    rates, case = Rates(), case_name(suspect.symptom, round(1000 * suspect.player.clock_s))
    while chance(rates) <= looks.get(rates.played.plays, 1.0) and suspect.player.clock_s < until_s:
        rates = await suspect.with_controls(replace(rates, played=rates.played.plus(await suspect.shows(case))), case)
        if standing(rates) == "confirmed" or suspect.is_proof:
            return rates
    return None
