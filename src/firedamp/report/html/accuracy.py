"""The map of accuracy, by a prompt's length and by the depth of the lines that were asked for."""

from collections.abc import Sequence
from typing import NamedTuple

from firedamp.judge.conditions import DEPTHS
from firedamp.judge.stats.buckets import band_name
from firedamp.record.manifest import AccuracyCell


class Cell(NamedTuple):
    answers: int
    wrong: int

    @property
    def shade(self) -> int:
        share = self.wrong / max(1, self.answers)
        return 0 if not share else 1 if share < 0.1 else 2 if share < 0.5 else 3


class AccuracyMap(NamedTuple):
    depths: list[str]
    by_length: dict[str, list[Cell]]


def accuracy_map(cells: Sequence[AccuracyCell]) -> AccuracyMap:
    depths: dict[int | None, str] = {at: f"{100 * at // DEPTHS}-{100 * (at + 1) // DEPTHS}%" for at in range(DEPTHS)}
    depths |= {None: "several"} if any(cell.depth is None for cell in cells) else {}

    def summed(band: int, depth: int | None) -> Cell:
        here = [cell for cell in cells if (cell.band, cell.depth) == (band, depth)]
        return Cell(sum(cell.answers for cell in here), sum(cell.wrong for cell in here))

    bands = sorted({cell.band for cell in cells})
    return AccuracyMap([*depths.values()], {band_name(band): [summed(band, at) for at in depths] for band in bands})
