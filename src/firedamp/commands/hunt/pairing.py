"""Proposes the victim of a play with one other request, the two timed as they were when it went wrong.

Most races need only two. Removing the rest one by one may never get there: each may be one more chance of a hit, or
the request that the two were timed from.
"""

import functools
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from firedamp.commands.hunt.recorded import cancel_of
from firedamp.commands.hunt.simplifying import Step, without
from firedamp.record.hunt import Geometry
from firedamp.record.rows import Record
from firedamp.spec.episode import Episode

_MOST_PAIRS = 6
_PAIR_EVENTS = 4  # each may be cancelled


def pairs(episode: Episode, records: Mapping[str, Record], victim: str, geometry: Geometry) -> Iterator[Step]:
    """Tries first those that share the victim's text, and then those that were sent or ended nearest its send."""
    if episode.fault or victim not in episode.sends:
        return
    ours, requests = records[victim], episode.requests

    def distance(name: str) -> tuple[bool, float]:
        is_kin = requests[name] is requests[victim] or requests[name].prefix == (requests[victim].prefix or "")
        return not is_kin, min(abs(at_s - ours.sent_s) for at_s in (records[name].sent_s, records[name].ended_s))

    beside = [
        name
        for name in episode.sends
        if name != victim and records[name].sent_s <= ours.ended_s and records[name].ended_s >= ours.sent_s
    ]
    for other in sorted(beside, key=distance)[:_MOST_PAIRS]:
        yield functools.partial(_only, {name: records[name] for name in (victim, other)}, geometry)


def _only(records: Mapping[str, Record], geometry: Geometry, episode: Episode) -> Episode:
    if episode.size <= _PAIR_EVENTS or not records.keys() <= episode.sends.keys():
        return episode
    pair = without(episode, episode.sends.keys() - records.keys(), geometry) or episode
    began_s, events = min(record.sent_s for record in records.values()), []
    for name, send in pair.sends.items():
        record = records[name]
        as_sent = replace(send, after=None, stage="sent", wait_s=round(record.sent_s - began_s, 3))
        events.append(send if episode.sends[name].after in records else as_sent)
        if record.ending == "cancelled":
            events.append(cancel_of(record, name))
    return pair.with_events(events)
