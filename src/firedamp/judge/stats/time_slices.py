"""Counts events along the run's clock, in slices that widen as the run goes on, so that their number is bounded."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from firedamp.judge.columns import Floats

Counts = NDArray[np.int64]

_NARROWEST_S = 1 / 64
_MOST_SLICES = 4096


class Spans(NamedTuple):
    """Ranges of a table's rows, with both ends included, and each column's sum over each range."""

    first: Counts
    last: Counts
    sums: Counts


def spans(table: Counts, least_rows: int = 1) -> Spans:
    """The ranges worth testing: from each row to the end, and windows of doubling size that overlap by half.

    Ranges that hold the same counted rows are given once.
    """
    filled = np.flatnonzero(table.any(axis=1))
    starts = [filled[filled <= max(len(table) - least_rows, filled[0])]]
    ends = [np.full(len(starts[0]), len(table))]
    size = least_rows
    while size < len(table):
        starts.append(np.arange(0, len(table), max(1, size // 2)))
        ends.append(starts[-1] + size)
        size *= 2
    ranges = np.unique(np.searchsorted(filled, [np.concatenate(starts), np.concatenate(ends)]), axis=1)
    start, end = ranges[:, ranges[0] < ranges[1]]
    running = np.vstack([np.zeros_like(table[0]), table[filled].cumsum(axis=0)])
    return Spans(filled[start], filled[end - 1], running[end] - running[start])


class TimeSlices:
    """A table with a row for each slice of time and a column for each kind of event."""

    def __init__(self, kinds: int) -> None:
        self.width_s = _NARROWEST_S
        self.table: Counts = np.zeros((0, kinds), np.int64)

    def add(self, *times_s: Floats) -> None:
        """Takes the times of each kind of event."""
        latest_s = max(float(each.max(initial=0.0)) for each in times_s)
        while latest_s >= self.width_s * _MOST_SLICES:
            self._widen()
        slices = [(np.maximum(each, 0) / self.width_s).astype(np.int64) for each in times_s]
        length = max(int(each.max(initial=-1)) for each in slices) + 1
        self._add(np.column_stack([np.bincount(each, minlength=length) for each in slices]), self.width_s)

    def merge(self, other: Self) -> None:
        while self.width_s < other.width_s:
            self._widen()
        self._add(other.table, other.width_s)

    def _add(self, table: Counts, width_s: float) -> None:
        table = _joined(table, round(self.width_s / width_s))
        shorter, longer = sorted((table, self.table), key=len)
        self.table = longer.copy()
        self.table[: len(shorter)] += shorter

    def _widen(self) -> None:
        self.width_s, self.table = 2 * self.width_s, _joined(self.table, 2)

    def stretches(self, least_s: float = 0.0) -> Spans:
        return spans(self.table, max(1, math.ceil(least_s / self.width_s)))

    def name(self, first: int, last: int) -> str:
        began_s, ended_s = math.floor(first * self.width_s), math.ceil((last + 1) * self.width_s)
        return f"from {began_s:,} s to {ended_s:,} s of the run"


def _joined(table: Counts, rows: int) -> Counts:
    """The table with each run of so many rows summed into one."""
    return np.add.reduceat(table, np.arange(0, len(table), rows)) if len(table) and rows > 1 else table
