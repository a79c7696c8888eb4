"""Draws variations of an episode in which a request went wrong.

Queues blur a crowded episode's timing, so most variations keep little beside the victim and one suspected culprit. The
two are timed so that, on the idle target, the same stages coincide as when it went wrong: such as one's end and the
other's first token. Copies of them, a few tens of milliseconds apart, then sweep what is left of the error.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.simplifying import Simpler, without
from firedamp.record.hunt import Geometry
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Record
from firedamp.spec.episode import Episode, Event

_KEPT_SHARES = 0.0, 0.0, 0.2, 0.5, 1.0  # of the requests that have nothing to do with the victim
_MOST_COPIES, _MOST_EVENTS = 5, 40
_SPACINGS_S = 0.015, 0.06
JITTER_S = 0.06
_COINCIDENCES, _NEAR_S = 8, 0.15
_LEAD_S = 0.1  # of waiting, so that copies can come earlier too


class Sighting(NamedTuple):
    episode: Episode
    records: Mapping[str, Record]  # by the name of each request
    involved: list[str]  # the victim, and then any request whose text it got


class _Coincidence(NamedTuple):
    apart_s: float  # the victim's stage came so long after the other's
    other: str
    stages: tuple[int, int]  # of the victim and of the other


def _stages_s(record: Record, geometry: Geometry) -> tuple[float, float, float]:
    """Returns when it was sent, began to decode, and ended."""
    decoding_s = record.ended_s - geometry.decode_s(record.server_output_tokens or 0)
    if record.stream and record.first_token_s:
        decoding_s = record.sent_s + record.connect_s + record.first_token_s
    return record.sent_s, decoding_s, record.ended_s


def _coincidences(sighting: Sighting, geometry: Geometry) -> list[_Coincidence]:
    """Lists the nearest first. Where the victim got another request's text, only that one is a suspect."""
    victim, *sources = sighting.involved
    stages_s = {name: _stages_s(sighting.records[name], geometry) for name in sighting.episode.sends}
    found = [
        _Coincidence(ours_s - theirs_s, other, (ours, theirs))
        for other in stages_s.keys() - {victim}
        for ours, ours_s in enumerate(stages_s[victim])
        for theirs, theirs_s in enumerate(stages_s[other])
    ]
    found = [each for each in found if each.other in sources and abs(each.apart_s) < _NEAR_S] or found
    return sorted(found, key=lambda each: (abs(each.apart_s), each))[:_COINCIDENCES]


def _aligned(episode: Episode, sighting: Sighting, coincidence: _Coincidence, geometry: Geometry) -> Episode:
    def idle_s(name: str, stage: int) -> float:
        record, request = sighting.records[name], episode.requests[name]
        prefill_s = geometry.prefill_s(max(0, request.prompt_tokens - (record.server_cached_tokens or 0)))
        return (0.0, prefill_s, prefill_s + geometry.decode_s(record.server_output_tokens or 0))[stage]

    pair = sighting.involved[0], coincidence.other
    later_s = coincidence.apart_s + idle_s(pair[1], coincidence.stages[1]) - idle_s(pair[0], coincidence.stages[0])
    first = next(event for event in episode.events if event.send in pair)
    waits_s = dict(zip(pair, (_LEAD_S + max(0.0, later_s), _LEAD_S + max(0.0, -later_s)), strict=True))
    return episode.with_events(
        replace(event, after=first.after, stage=first.stage, wait_s=round(waits_s[event.send], 3))
        if event.send in waits_s
        else event
        for event in episode.events
    )


def varied(sighting: Sighting, manifest: Manifest, geometry: Geometry, dice: Dice) -> Episode:
    episode, coincidences = sighting.episode, _coincidences(sighting, geometry)
    coincidence = coincidences[int(dice.scale(1, len(coincidences) + 1)) - 1] if coincidences else None
    involved = [*sighting.involved, *([coincidence.other] if coincidence else [])]
    requests, share = episode.requests, dice.one_of(_KEPT_SHARES)
    prefixes = {requests[name].prefix for name in involved} - {None}
    retried = [episode.sends[name].retry_of for name in involved]
    kin = [name for name, each in requests.items() if each.prefix in prefixes or name in retried]
    kin = list(dict.fromkeys([*involved, *kin]))
    others = [name for name in requests if name not in kin and not dice.chance(share)]
    episode = without(episode, others, geometry) or episode
    if dice.chance(0.4):
        episode = Simpler(manifest, geometry).shortened(episode, episode.sends, 0.0, keeps_offset=True)
    if coincidence and dice.chance(0.7):
        episode = _aligned(episode, sighting, coincidence, geometry)
    events = [_moved(e, dice) if e.send not in involved and dice.chance(0.25) else e for e in episode.events]
    names = (name for at in itertools.count(1) if (name := f"copy{at}") not in requests)
    for _ in range(2):
        original = dice.one_of(dice.one_of((involved, involved, involved, kin)))
        if len(events) < _MOST_EVENTS:
            events += _copies(original, episode, events, names, dice)
    return episode.with_events(events, one_replica=episode.one_replica or dice.chance(0.7))


def _moved(event: Event, dice: Dice) -> Event:
    return replace(event, wait_s=round(dice.between(0, 2 * event.wait_s + JITTER_S), 3))


def _copies(original: str, episode: Episode, events: list[Event], names: Iterator[str], dice: Dice) -> list[Event]:
    """Returns copies of a request and of its cancel, in a row: at about its own moment, or at a stage of another."""
    send, copies = next(event for event in events if event.send == original), []
    if dice.chance(0.2):
        other = dice.one_of(list(episode.sends))
        send = replace(send, after=other, stage=dice.one_of(("sent", "sent", "answering")), wait_s=0.0)
    count, spacing_s = round(dice.between(1, _MOST_COPIES)), dice.between(*_SPACINGS_S)
    first_s = max(0.0, send.wait_s - count * spacing_s / 2) + dice.between(0, spacing_s)
    for at, name in enumerate(itertools.islice(names, count)):
        copies.append(replace(send, send=name, bystander=False, wait_s=round(first_s + at * spacing_s, 3)))
        copies += [_moved(replace(event, cancel=name), dice) for event in events if event.cancel == original]
    return copies
