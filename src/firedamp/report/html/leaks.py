"""Who leaked to whom, over every row. The summary names only the first thousand."""

import math
from collections import Counter
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from firedamp.judge.columns import Columns
from firedamp.judge.stats.buckets import counts
from firedamp.spec.sharing import groups_by_phase

_MOST_NAMES = 10


class Cell(NamedTuple):
    answers: int
    crossed: bool  # in any of them
    shade: int  # from 0 to 3


class Matrix(NamedTuple):
    receivers: list[str]
    by_source: dict[str, list[Cell]]
    pairs_left_out: int


class Leaks:
    def __init__(self) -> None:
        self._answers: Counter[tuple[str, str]] = Counter()  # source, receiver
        self._crossed: set[tuple[str, str]] = set()

    def count(self, rows: Columns) -> None:
        owners, marks = rows.items("marks")
        foreign = pc.invert(marks.field("in_prompt")).to_numpy(zero_copy_only=False)
        if not foreign.any():
            return
        owners, scenario = owners[foreign], rows.manifest.scenario
        *by_phase, at_first = groups_by_phase(scenario)
        groups_in = dict(zip((phase.name for phase in scenario.phases), by_phase, strict=True))
        pairs = pa.table({"row": owners, "source": marks.field("source_tenant").filter(foreign)})
        pairs = pairs.group_by(pairs.column_names, use_threads=False).aggregate([])
        theirs = (rows.rows[name].take(pairs["row"]) for name in ("tenant", "phase"))
        for (source, receiver, phase), answers in counts(pairs["source"], *theirs).items():
            groups = groups_in.get(phase, at_first)
            self._answers[source, receiver] += answers
            if groups.get(source, source) != groups[receiver]:
                self._crossed.add((source, receiver))

    def matrix(self) -> Matrix | None:
        if not self._answers:
            return None
        sources, receivers = self._busiest(0), self._busiest(1)
        most = max(self._answers.values())
        by_source = {
            source: [
                Cell(n := self._answers[source, receiver], (source, receiver) in self._crossed, math.ceil(3 * n / most))
                for receiver in receivers
            ]
            for source in sources
        }
        shown = sum(bool(cell.answers) for cells in by_source.values() for cell in cells)
        return Matrix(receivers, by_source, len(self._answers) - shown)

    def _busiest(self, side: int) -> list[str]:
        totals: Counter[str] = Counter()
        for pair, answers in self._answers.items():
            totals[pair[side]] += answers
        return sorted(name for name, _ in totals.most_common(_MOST_NAMES))
