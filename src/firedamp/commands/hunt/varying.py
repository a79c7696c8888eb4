"""Draws variations of an episode in which a request went wrong.

Queues blur a crowded episode's timing, so most variations keep little beside the victim and the requests that it has to
do with. Copies of those, a few tens of milliseconds apart, then sweep a narrow window.
"""

import itertools
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.simplifying import Simpler, without
from firedamp.record.hunt import Geometry
from firedamp.record.manifest import Manifest
from firedamp.spec.episode import Episode, Event

_KEPT_SHARES = 0.0, 0.0, 0.2, 0.5, 1.0  # of the requests that have nothing to do with the victim
_MOST_COPIES, _MOST_EVENTS = 5, 40
_SPACINGS_S = 0.015, 0.06
_JITTER_S = 0.06


def varied(episode: Episode, involved: Collection[str], manifest: Manifest, geometry: Geometry, dice: Dice) -> Episode:
    """`involved` are the victim and any request whose text it got."""
    requests, share = episode.requests, dice.one_of(_KEPT_SHARES)
    prefixes = {requests[name].prefix for name in involved} - {None}
    kin = [name for name, each in requests.items() if name in involved or each.prefix in prefixes]
    kin += [name for name, each in requests.items() if name not in kin and any(each is requests[k] for k in involved)]
    others = [name for name in requests if name not in kin and not dice.chance(share)]
    episode = without(episode, others, geometry) or episode
    if dice.chance(0.4):
        episode = Simpler(manifest, geometry).shortened(episode, episode.sends, 0.0, keeps_offset=True)
    events = [_moved(event, dice) if dice.chance(0.25) else event for event in episode.events]
    names = (name for at in itertools.count(1) if (name := f"copy{at}") not in requests)
    for _ in range(2):
        original = dice.one_of(kin if dice.chance(0.75) else list(episode.sends))
        if len(events) < _MOST_EVENTS:
            events += _copies(original, episode, events, names, dice)
    return episode.with_events(events, one_replica=episode.one_replica or dice.chance(0.7))


def _moved(event: Event, dice: Dice) -> Event:
    return replace(event, wait_s=round(dice.between(0, 2 * event.wait_s + _JITTER_S), 3))


def _copies(original: str, episode: Episode, events: list[Event], names: Iterator[str], dice: Dice) -> list[Event]:
    """Returns copies of a request and of its cancel, in a row: at about its own moment, or at a stage of another."""
    send, copies = next(event for event in events if event.send == original), []
    if dice.chance(0.4):
        other = dice.one_of(list(episode.sends))
        send = replace(send, after=other, stage=dice.one_of(("sent", "sent", "answering")), wait_s=0.0)
    count, spacing_s = round(dice.between(1, _MOST_COPIES)), dice.between(*_SPACINGS_S)
    first_s = max(0.0, send.wait_s - count * spacing_s / 2) + dice.between(0, spacing_s)
    for at, name in enumerate(itertools.islice(names, count)):
        copies.append(replace(send, send=name, bystander=False, wait_s=round(first_s + at * spacing_s, 3)))
        copies += [_moved(replace(event, cancel=name), dice) for event in events if event.cancel == original]
    return copies
