"""Races: defects that need several conditions at once. Each is a file, and draws its windows from the lab's seed."""

from firedamp.lab.races.borrowed_parser import BorrowedParser
from firedamp.lab.races.cancel_during_eviction import CancelDuringEviction
from firedamp.lab.races.crossed_buffers import CrossedBuffers
from firedamp.lab.races.forked_page import ForkedPage
from firedamp.lab.races.hooks import DecodeRace, PrefillRace
from firedamp.lab.races.merged_prefills import MergedPrefills
from firedamp.lab.races.orphaned_choice import OrphanedChoice
from firedamp.lab.races.outgrown_mask import OutgrownMask
from firedamp.lab.races.shifted_offset import ShiftedOffset
from firedamp.lab.settings import Settings

_AT_PREFILL: list[type[PrefillRace]] = [CancelDuringEviction, ShiftedOffset, MergedPrefills]
_AT_DECODE: list[type[DecodeRace]] = [ForkedPage, CrossedBuffers, BorrowedParser, OrphanedChoice, OutgrownMask]


def at_prefill(settings: Settings) -> list[PrefillRace]:
    return [race(settings.seed) for race in _AT_PREFILL if settings.has(race.defect)]


def at_decode(settings: Settings) -> list[DecodeRace]:
    return [race(settings.seed) for race in _AT_DECODE if settings.has(race.defect)]
