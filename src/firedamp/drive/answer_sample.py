"""Chooses the unproven and wrong answers whose text is stored, so that an operator can see what the target said.

Stored rows are never rewritten, and a run's length may be unknown, so the run's clock is cut into a fixed number of
windows, and the first answers of each are kept. A window is a quarter of a second at first, and later about 4% of the
time so far. So however long a run lasts, its end is sampled too.

The first wrong answers of each kind are kept as well, since those are the examples that a summary names.
"""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from firedamp.judge.checks.corrupt_output import checked
from firedamp.judge.columns import Columns, Mask
from firedamp.record.rows import with_columns

ANSWER_CHARS = 2000
_CHARS_BEFORE_WRONG = 1500
_WRONG_OF_A_KIND = 20
_ANSWERS_A_WINDOW = 2
# Sixteen windows in the first 4 s, and sixteen for each doubling from there to over a year.
_WINDOW_ENDS_S = np.concatenate([np.arange(1, 16) / 4, 4 * 2 ** (np.arange(16 * 23) / 16)])


def _candidates(rows: pa.Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The positions of unproven rows that have text and no finding, and the window of each.

    Probes have windows of their own, or they could take all the room of a short workload.
    """
    unproven = pc.and_(pc.equal(rows["outcome"], "unproven"), pc.is_valid(rows["answer"]))
    positions = np.flatnonzero(pc.and_(unproven, pc.equal(pc.list_value_length(rows["findings"]), 0)).to_numpy())
    is_probe = pc.equal(rows["role"], "probe").to_numpy()[positions]
    return positions, 2 * np.searchsorted(_WINDOW_ENDS_S, rows["sent_s"].to_numpy()[positions]) + is_probe


class AnswerSample:
    def __init__(self) -> None:
        self._room = np.full(2 * (len(_WINDOW_ENDS_S) + 1), _ANSWERS_A_WINDOW)
        self._wrong: Counter[tuple[str, bool]] = Counter()  # by damage, and whether in a trial of the tasks

    def count_stored(self, rows: Columns) -> None:
        """Takes account of the answers that an earlier collector of this run has sampled."""
        np.subtract.at(self._room, _candidates(rows.rows)[1], 1)
        self.first_wrong(rows)

    def first_wrong(self, rows: Columns) -> Mask:
        """Chooses the wrong answers among these judged rows whose kind still has room."""
        chosen = rows.nothing.copy()
        if (wrong := rows.has("damage")).any():
            wrong, is_trial = wrong & checked(rows), rows.among("role", "probe")
            for damage in rows.rows["damage"].filter(wrong).unique().to_pylist():
                for trial in False, True:
                    alike = np.flatnonzero(wrong & rows.among("damage", damage) & (is_trial == trial))
                    taken = alike[: _WRONG_OF_A_KIND - self._wrong[damage, trial]]
                    chosen[taken] = True
                    self._wrong[damage, trial] += len(taken)
        return chosen

    def unproven(self, rows: pa.Table) -> Mask:
        """Chooses the unproven answers among these judged rows whose window still has room."""
        positions, windows = _candidates(rows)
        chosen = np.zeros(len(rows), bool)
        for window in np.unique(windows[self._room[windows] > 0]):
            taken = positions[windows == window][: self._room[window]]
            chosen[taken] = True
            self._room[window] -= len(taken)
        return chosen


def with_text_of(rows: pa.Table, whole: Mask, sampled: Mask) -> pa.Table:
    """Drops the text of all other answers. A sampled one keeps its beginning, or the part in which it went wrong."""
    answers = pc.if_else(whole, rows["answer"], pa.nulls(len(rows), pa.string()))
    if not (sampled := sampled & ~whole).any():
        return with_columns(rows, answer=answers)
    texts, places = [], []
    for row in rows.select(["answer", "wrong_at"]).filter(sampled).to_pylist():
        start = max(0, (row["wrong_at"] or 0) - _CHARS_BEFORE_WRONG)
        texts.append(row["answer"] and row["answer"][start : start + ANSWER_CHARS])
        places.append(row["wrong_at"] and row["wrong_at"] - start)
    return with_columns(
        rows,
        answer=pc.replace_with_mask(answers, pa.array(sampled), pa.array(texts, pa.string())),
        wrong_at=pc.replace_with_mask(rows["wrong_at"], pa.array(sampled), pa.array(places, pa.int64())),
    )
