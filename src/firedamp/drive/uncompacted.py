"""What the collector holds between parts: the intents of the requests in flight, and each segment's results.

Compaction drops old segments, so it must first write every intent again. It therefore waits until the results outweigh
the intents, which keeps its cost for each request the same however many are in flight.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firedamp.judge.columns import Mask
from firedamp.record.rows import SCHEMA

_MOST_PIECES = 64


class InFlight:
    """Most requests outlive a commit, so the ended ones are only marked, until they are half of a piece."""

    def __init__(self, intents: pa.Table) -> None:
        self._pieces: list[tuple[pa.Table, Mask]] = [(intents, np.ones(len(intents), bool))]

    def __len__(self) -> int:
        return sum(int(is_open.sum()) for _, is_open in self._pieces)

    @property
    def intents(self) -> pa.Table:
        return pa.concat_tables([SCHEMA.empty_table(), *(rows.filter(is_open) for rows, is_open in self._pieces)])

    def update(self, intents: pa.Table, ended: pa.Array) -> None:
        """`ended` are the numbers of those that have a result now."""
        known = [*self._pieces, (intents, np.ones(len(intents), bool))]
        numbers = pa.chunked_array([chunk for rows, _ in known for chunk in rows["number"].chunks], pa.int64())
        has_ended = np.split(pc.is_in(numbers, ended).to_numpy(), np.cumsum([len(rows) for rows, _ in known])[:-1])
        pieces = []
        for (rows, was_open), ended_here in zip(known, has_ended, strict=True):
            is_open = was_open & ~ended_here
            if 2 * (count := int(is_open.sum())) > len(rows):
                pieces.append((rows, is_open))
            elif count:
                pieces.append((rows.filter(is_open), np.ones(count, bool)))
        self._pieces = pieces
        if len(pieces) > _MOST_PIECES:
            self._pieces = [(self.intents.combine_chunks(), np.ones(len(self), bool))]


class _Stored(NamedTuple):
    segment: int
    rows: pa.Table
    size_bytes: int


class Results:
    """A part is full at so many rows, or at so many bytes, since a flagged row may hold a long answer."""

    def __init__(self, part_rows: int, part_bytes: int) -> None:
        self._part_rows, self._part_bytes = part_rows, part_bytes
        self._stored: list[_Stored] = []

    def add(self, segment: int, rows: pa.Table) -> None:
        self._stored.append(_Stored(segment, rows, rows.get_total_buffer_size()))

    def are_due(self, in_flight: int) -> bool:
        """An intent weighs about as much as a row may, on average, in a part that is full in both ways."""
        parts = max(
            sum(len(each.rows) for each in self._stored) / self._part_rows,
            sum(each.size_bytes for each in self._stored) / self._part_bytes,
        )
        return parts >= max(1, in_flight / self._part_rows)

    def parts(self, *, even_short: bool) -> Iterator[tuple[int, pa.Table]]:
        """Each with the last segment that it covers. It is let go of when the next is asked for."""
        rows = size_bytes = count = 0
        for each in list(self._stored):
            rows, size_bytes, count = rows + len(each.rows), size_bytes + each.size_bytes, count + 1
            if rows >= self._part_rows or size_bytes >= self._part_bytes or (even_short and count == len(self._stored)):
                yield each.segment, pa.concat_tables(taken.rows for taken in self._stored[:count])
                del self._stored[:count]
                rows = size_bytes = count = 0

    @property
    def rows(self) -> pa.Table:
        return pa.concat_tables([SCHEMA.empty_table(), *(each.rows for each in self._stored)])
