"""Races: defects that need several conditions at once. Each is a file, and draws its windows from the lab's seed."""

from firedamp.lab.races.cancel_during_eviction import CancelDuringEviction
from firedamp.lab.races.forked_page import ForkedPage
from firedamp.lab.races.hooks import DecodeRace, PrefillRace
from firedamp.lab.settings import Settings

_AT_PREFILL: list[type[PrefillRace]] = [CancelDuringEviction]
_AT_DECODE: list[type[DecodeRace]] = [ForkedPage]


def at_prefill(settings: Settings) -> list[PrefillRace]:
    return [race(settings.seed) for race in _AT_PREFILL if settings.has(race.defect)]


def at_decode(settings: Settings) -> list[DecodeRace]:
    return [race(settings.seed) for race in _AT_DECODE if settings.has(race.defect)]
