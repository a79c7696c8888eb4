"""The share of checked answers that were right, and how it changes between two entries on like tasks."""

import math

import numpy as np

from firedamp.judge.stats.contrast import Sample, matched
from firedamp.record.comparison import Estimate
from firedamp.record.summary import KnownAnswers

_Z = 1.96


def accuracy(sample: Sample) -> Estimate:
    """Gives the share that was right, with Wilson's 95% interval."""
    size = sum(sample)
    middle = (sample.found + _Z**2 / 2) / (size + _Z**2)
    half = _Z * math.sqrt(sample.found * sample.missed / size + _Z**2 / 4) / (size + _Z**2)
    return Estimate(sample.found / size, max(0.0, middle - half), min(1.0, middle + half))


def accuracy_change(entry: KnownAnswers, base: KnownAnswers) -> Estimate | None:
    """Compares answers of the same task, length and output size. The interval is Newcombe's, over the base's share."""
    strata = sorted({(cell.task, cell.band, cell.output_size) for known in (base, entry) for cell in known.cells})
    counts = np.zeros((2, len(strata), 2), np.int64)
    for side, known in enumerate((base, entry)):
        for cell in known.cells:
            counts[side, strata.index((cell.task, cell.band, cell.output_size))] += (
                cell.answers - cell.wrong,
                cell.wrong,
            )
    if not (pooled := matched(counts[0], counts[1])) or not pooled[0].found:
        return None
    theirs, ours = map(accuracy, pooled)
    down = math.hypot(ours.value - (ours.low or 0), (theirs.high or 1) - theirs.value)
    up = math.hypot((ours.high or 1) - ours.value, theirs.value - (theirs.low or 0))
    return Estimate(*((ours.value - theirs.value + end) / theirs.value for end in (0, -down, up)))
