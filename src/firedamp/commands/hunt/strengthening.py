"""Looks for a form of an episode in which a rare symptom comes back often.

A first sighting may owe much to luck: a window that was hit by a queue's delay, or a request of the episode beside it.
Confirming and shrinking cost many plays for each hit, so it pays to try a few variations first.
"""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.recorded import episode_of
from firedamp.commands.hunt.shrinking import Shrinker
from firedamp.commands.hunt.simplifying import without
from firedamp.record.hunt import Geometry, Rate, Rates
from firedamp.runner.episodes.confirming import Suspect
from firedamp.runner.episodes.player import Play
from firedamp.spec.episode import Episode, Event

_STRONG_HITS, _LEAST_HITS, _MOST_MISSES = 4, 2, 3
_COPIES, _MOST_EVENTS = 3, 48
_JUST_BEFORE_S, _JITTER_S = 0.3, 0.06


def _as_sighted(suspect: Suspect, around: list[Play]) -> Iterator[tuple[Episode, str]]:
    """Yields the episode up to its victim's end, then all that was in flight with it, each with the victim's name."""
    assert suspect.last_hit
    play, name, player = suspect.last_hit, suspect.victims(suspect.last_hit)[0], suspect.player
    victim = play.records[name]
    later = [other for other, record in play.records.items() if record.sent_s > victim.ended_s]
    yield without(play.episode, later, player.geometry) or play.episode, name
    sources = {mark.source_request for mark in victim.marks if not mark.in_prompt}
    beside = [
        record
        for other in [play, *(each for each in around if each is not play)]
        for record in other.records.values()
        if record.sent_s <= victim.ended_s
        and (other is play or record.request_id in sources or record.ended_s >= victim.sent_s - _JUST_BEFORE_S)
    ]
    if any(record.episode != victim.episode for record in beside) and not play.episode.fault:
        yield episode_of(beside, player.manifest, player.geometry), victim.request_id


def varied(episode: Episode, victim: str, geometry: Geometry, dice: Dice) -> Episode:
    """Moves some events a little, and adds copies of the victim at other moments, which sweep a narrow window."""

    def moved(event: Event) -> Event:
        return replace(event, wait_s=round(dice.between(0, 2 * event.wait_s + _JITTER_S), 3))

    sent, requests = episode.sends[victim], episode.requests
    events = [moved(event) if event.anchor and dice.chance(0.25) else event for event in episode.events]
    names = (name for at in itertools.count(1) if (name := f"copy{at}") not in requests)
    for name in itertools.islice(names, _COPIES if len(events) < _MOST_EVENTS else 0):
        copy, other = moved(replace(sent, send=name, bystander=False)), dice.one_of(list(requests))
        if dice.chance(0.5):
            wait_s = dice.between(0, geometry.prefill_s(requests[other].prompt_tokens) + _JITTER_S)
            copy = replace(copy, after=other, stage=dice.one_of(("sent", "sent", "answering")), wait_s=round(wait_s, 3))
        events.append(copy)
    return episode.with_events(events)


async def _screen(candidate: Suspect, tries: int, until_s: float) -> Rate:
    rate = Rate()
    while rate.hits < _STRONG_HITS and rate.plays - rate.hits < (_MOST_MISSES if rate.hits else tries):
        if candidate.player.clock_s >= until_s:
            break
        rate = rate.plus(await candidate.shows())
    return rate


async def strengthened(suspect: Suspect, around: list[Play], variations: int, until_s: float) -> Suspect | None:
    """Returns the form that showed the symptom most often, if any did. `around` are the plays beside the first.

    One that is to be tested beside controls is cut down first, since those send its requests in turn.
    """
    player, sighted = suspect.player, list(_as_sighted(suspect, around))
    dice, best, best_rate = Dice(player.manifest.seed, "variations", round(player.clock_s)), None, Rate()
    for at in range(len(sighted) + variations):
        episode, victim = sighted[at % len(sighted)]
        if at >= len(sighted):
            if best and best.last_hit:
                episode, victim = best.episode, best.victims(best.last_hit)[0]
            episode = varied(episode, victim, player.geometry, dice)
        candidate = Suspect(player, episode, suspect.symptom)
        rate = await _screen(candidate, 2 if at < len(sighted) else 1, until_s)
        if candidate.symptom != suspect.symptom:  # a replay has given proof
            return candidate
        if rate.hits > best_rate.hits:
            best, best_rate = candidate, rate
        if best_rate.hits >= _STRONG_HITS:
            break
    if not best or best.is_proof:
        return best
    if best_rate.hits < _LEAST_HITS or await best.shows_in_both_controls():
        return None
    return await Shrinker(best, Rates(best_rate), until_s).with_fewer_events()
