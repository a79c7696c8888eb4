"""Proposes the victim of a play with one other request, the two timed as they were when it went wrong.

Most races need only two, and a prefix in the cache. Removing the rest one by one may never get there: each may be one
more chance of a hit, or the request that the two were timed from.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.recorded import cancel_of
from firedamp.commands.hunt.varying import JITTER_S
from firedamp.record.rows import Record
from firedamp.spec.episode import Episode, Event

_MOST_PAIRS = 6
_PAIR_EVENTS = 4  # each may be cancelled
JUST_BEFORE_S = 0.3
_LEAST_WAIT_S = 0.01


def pairs(episode: Episode, records: Mapping[str, Record], victim: str) -> Iterator[Episode]:
    """Yields first those with a cancelled request, and then those whose send or end was nearest the victim's."""
    if episode.fault or episode.size <= _PAIR_EVENTS or victim not in episode.sends:
        return
    ours = records[victim]

    def distance(name: str) -> tuple[bool, float]:
        theirs = records[name]
        apart_s = (abs(one - other) for one in (ours.sent_s, ours.ended_s) for other in (theirs.sent_s, theirs.ended_s))
        return theirs.ending != "cancelled", min(apart_s)

    beside = [
        name
        for name in episode.sends
        if name != victim and ours.sent_s - JUST_BEFORE_S <= records[name].ended_s
        if records[name].sent_s <= ours.ended_s
    ]
    for other in sorted(beside, key=distance)[:_MOST_PAIRS]:
        yield _pair(episode, records, *sorted((victim, other), key=lambda name: records[name].sent_s))


def retimed_pair(episode: Episode, records: Mapping[str, Record], victim: str, dice: Dice) -> Episode | None:
    """Draws a pair with other waits. Those of a crowded play held time in queues, so half are drawn far shorter."""
    found = [episode] if episode.size <= _PAIR_EVENTS else list(pairs(episode, records, victim))
    if not found:
        return None

    def retimed(event: Event) -> Event:
        draw, least_s = (dice.scale, _LEAST_WAIT_S) if is_shorter else (dice.between, event.wait_s - JITTER_S)
        wait_s = max(0.0, draw(least_s, event.wait_s + JITTER_S))
        is_timed = event.wait_s or (event.anchor and event.stage != "ended")
        return replace(event, wait_s=round(wait_s, 3)) if is_timed else event

    pair, is_shorter = found[int(dice.scale(1, len(found) + 1)) - 1], dice.chance(0.5)
    return pair.with_events(map(retimed, pair.events), one_replica=pair.one_replica or dice.chance(0.5))


def _pair(episode: Episode, records: Mapping[str, Record], first: str, second: str) -> Episode:
    one, two, requests = records[first], records[second], episode.requests
    warming = list(dict.fromkeys(filter(None, (_warmed_by(episode, records, name) for name in (first, second)))))
    warming = [name for name in warming if name not in (first, second)]
    events, last = list[Event](), None
    for name in *warming, first:
        events.append(Event(send=name, after=last, stage="ended" if last else "sent"))
        last = name
    if two.sent_s < one.ended_s:
        events.append(Event(send=second, after=first, wait_s=round(two.sent_s - one.sent_s, 3)))
    else:
        events.append(Event(send=second, after=first, stage="ended", wait_s=round(two.sent_s - one.ended_s, 3)))
    originals: dict[str, str] = {}
    for at, event in enumerate(events):
        name = event.send or ""
        original = originals.setdefault(episode.first_sent(name), name)
        events[at] = replace(event, request=requests[name]) if original == name else replace(event, retry_of=original)
    events += [cancel_of(records[name], name) for name in (first, second) if records[name].ending == "cancelled"]
    replicas = {one.replica, two.replica} - {None}
    return episode.with_events(events, one_replica=len(replicas) == 1 if replicas else episode.one_replica)


def _warmed_by(episode: Episode, records: Mapping[str, Record], name: str) -> str | None:
    """Returns the request that had put this one's text in the cache, if it was found there."""
    requests, record = episode.requests, records[name]
    earlier = [
        other
        for other in episode.sends
        if records[other].sent_s < record.sent_s
        if episode.first_sent(other) == episode.first_sent(name)
        or requests[other].prefix == (requests[name].prefix or "")
    ]
    return min(earlier, key=lambda other: records[other].sent_s, default=None) if record.server_cached_tokens else None
