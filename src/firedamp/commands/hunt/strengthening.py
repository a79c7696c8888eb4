"""Looks for a form of an episode in which a rare symptom comes back often.

A first sighting may owe much to luck: a window that was hit by a queue's delay, or a request of the episode beside it.
Confirming and shrinking cost many plays for each hit, so it pays to try a few variations first.
"""

from collections.abc import Iterator

from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.pairing import pairs
from firedamp.commands.hunt.recorded import episode_of
from firedamp.commands.hunt.shrinking import Shrinker
from firedamp.commands.hunt.simplifying import without
from firedamp.commands.hunt.varying import Sighting, varied
from firedamp.record.hunt import Rate, Rates
from firedamp.runner.episodes.confirming import Suspect
from firedamp.runner.episodes.player import Play

_STRONG_HITS, _LEAST_HITS, _MOST_MISSES = 5, 2, 3
_JUST_BEFORE_S = 0.3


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
        and (other is play or record.request_id in sources or record.ended_s >= victim.sent_s - _JUST_BEFORE_S)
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


async def strengthened(suspect: Suspect, around: list[Play], variations: int, until_s: float) -> list[Suspect]:
    """Returns the form that showed the symptom most often, if any did. `around` are the plays beside the first.

    One that is to be tested beside controls is cut down first, since those send its requests in turn. The whole form
    then follows it, since a few lucky plays may have cut too much.
    """
    player, sighted = suspect.player, list(_as_sighted(suspect, around))
    dice, best, best_rate = Dice(player.manifest.seed, "variations", round(player.clock_s)), None, Rate()
    widest = sighted[-1]
    first = [*(each.episode for each in sighted), *pairs(widest.episode, widest.records, widest.involved[0])]
    for at in range(len(first) + variations):
        sighting = sighted[at % len(sighted)]
        if at >= len(first) and best and best.last_hit and dice.chance(0.6):
            sighting = Sighting(best.episode, best.last_hit.records, best.involved)
        episode = first[at] if at < len(first) else varied(sighting, player.manifest, player.geometry, dice)
        candidate = Suspect(player, episode, suspect.symptom)
        rate = await _screen(candidate, 2 if at < len(sighted) else 1, until_s)
        if candidate.symptom != suspect.symptom:  # a replay has given proof
            return await strengthened(candidate, [], variations, until_s) or [candidate]
        if rate.hits > best_rate.hits or (
            0 < rate.hits == best_rate.hits and best and episode.size < best.episode.size
        ):
            best, best_rate = candidate, rate
        if best_rate.hits >= _STRONG_HITS or player.clock_s >= until_s:
            break
    if not best or best.is_proof:
        return [best] if best else []
    if best_rate.hits < _LEAST_HITS or await best.shows_in_both_controls():
        return []
    fewer = await Shrinker(best, Rates(best_rate), until_s).with_fewer_events()
    return [fewer] if fewer is best or best_rate.hits < _STRONG_HITS else [fewer, best]
