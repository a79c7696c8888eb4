"""Moves a small episode's events until its symptom shows nearly every time.

A race that was sighted at the edge of its window has a low rate, and another client's timing may miss it altogether. A
low rate also lets shrinking drop the wait that it needs, in favour of luck.
"""

from msgspec.structs import replace

from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.varying import JITTER_S
from firedamp.record.hunt import Rate
from firedamp.runner.episodes.confirming import Suspect
from firedamp.spec.episode import Event

_TRIES = 40
_HITS_ON_END, _HITS, _MOST_MISSES = 4, 9, 1


async def retimed(suspect: Suspect, until_s: float) -> tuple[Suspect, Rate] | None:
    """Returns such a form, and its rate in plays that had no part in choosing it."""
    player, episode = suspect.player, suspect.episode
    dice = Dice(player.manifest.seed, "retiming", round(player.clock_s))

    def moved(event: Event) -> Event:
        return replace(event, wait_s=round(abs(event.wait_s + dice.between(-JITTER_S, JITTER_S)), 3))

    async def measured(candidate: Suspect, hits: int, most_misses: int) -> Rate | None:
        rate = Rate()
        while rate.hits < hits and rate.plays - rate.hits <= most_misses and player.clock_s < until_s:
            rate = rate.plus(await candidate.shows())
        return rate if rate.hits == hits else None

    for _ in range(_TRIES):
        chosen = dice.one_of(episode.events)
        events = (moved(event) if event is chosen or dice.chance(0.25) else event for event in episode.events)
        candidate = suspect.in_episode(episode.with_events(events))
        if await measured(candidate, _HITS_ON_END, 0) and (rate := await measured(candidate, _HITS, _MOST_MISSES)):
            return candidate, rate
    return None
