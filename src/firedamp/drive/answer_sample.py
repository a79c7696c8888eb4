"""Chooses the unproven answers whose text is stored, so that an operator can see what the target said.

Stored rows are never rewritten, and a run's length may be unknown, so the run's clock is cut into a fixed number of
windows, and the first answers of each are kept. A window is a quarter of a second at first, and later about 4% of the
time so far. So however long a run lasts, its end is sampled too.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

ANSWER_CHARS = 2000
_ANSWERS_A_WINDOW = 2
# Sixteen windows in the first 4 s, and sixteen for each doubling from there to over a year.
_WINDOW_ENDS_S = np.concatenate([np.arange(1, 16) / 4, 4 * 2 ** (np.arange(16 * 23) / 16)])


def _candidates(rows: pa.Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The positions of unproven rows that have text and no finding, and the window of each."""
    unproven = pc.and_(pc.equal(rows["outcome"], "unproven"), pc.is_valid(rows["answer"]))
    positions = np.flatnonzero(pc.and_(unproven, pc.equal(pc.list_value_length(rows["findings"]), 0)).to_numpy())
    return positions, np.searchsorted(_WINDOW_ENDS_S, rows["sent_s"].to_numpy()[positions])


class AnswerSample:
    def __init__(self) -> None:
        self._room = np.full(len(_WINDOW_ENDS_S) + 1, _ANSWERS_A_WINDOW)

    def count_stored(self, rows: pa.Table) -> None:
        """Takes account of the answers that an earlier collector of this run has sampled."""
        np.subtract.at(self._room, _candidates(rows)[1], 1)

    def added_to(self, answers: pa.ChunkedArray, rows: pa.Table) -> pa.ChunkedArray:
        """Returns `answers`, a column for these judged rows, with the beginning of each answer that is sampled."""
        positions, windows = _candidates(rows)
        chosen = np.zeros(len(rows), bool)
        for window in np.unique(windows[self._room[windows] > 0]):
            taken = positions[windows == window][: self._room[window]]
            chosen[taken] = True
            self._room[window] -= len(taken)
        if not chosen.any():
            return answers
        texts = pc.utf8_slice_codeunits(rows["answer"].filter(chosen), 0, ANSWER_CHARS)
        return pc.replace_with_mask(answers, pa.array(chosen), texts.combine_chunks())
