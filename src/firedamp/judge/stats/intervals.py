"""95% intervals for the figures of a run.

Answers that are near in time share a queue, so they are not independent, and an interval from their number would be
far too narrow. A run is cut into ten sections in time instead, and the interval comes from how a figure varies between
them. Where neighbouring sections are still alike, it is widened as for a first-order autoregression. Two runs of one
workload are compared section by section, so that a ramp which both have doesn't count as noise.
"""

import math
from collections.abc import Sequence

import numpy as np

from firedamp.record.comparison import Estimate

SECTIONS = 10
_STUDENT_T = 2.262  # for nine degrees of freedom
_MOST_CORRELATION = 0.8
_LEAST_SHARE = 0.01  # sections that are all alike still say nothing of a run's two ends


def half_width(sections: Sequence[float]) -> float:
    assert len(sections) == SECTIONS
    apart = np.asarray(sections) - np.mean(sections)
    if not (squares := float(apart @ apart)):
        return 0.0
    seen = float(apart[1:] @ apart[:-1]) / squares
    # From so few sections the correlation comes out too low, by about (1 + 3r) / n. Another 1 / n is for its noise.
    correlation = min(_MOST_CORRELATION, max(0.0, seen + (2 + 3 * seen) / SECTIONS))
    return _STUDENT_T * math.sqrt(squares / (SECTIONS - 1) / SECTIONS * (1 + correlation) / (1 - correlation))


def estimate(value: float, sections: Sequence[float] | None) -> Estimate:
    if not sections:
        return Estimate(value)
    half = max(half_width(sections), _LEAST_SHARE * value)
    return Estimate(value, max(0.0, value - half), value + half)


def paired_change(value: float, sections: Sequence[float], base: float, base_sections: Sequence[float]) -> Estimate:
    ratio = value / base
    half = half_width([(ours - ratio * theirs) / base for ours, theirs in zip(sections, base_sections, strict=True)])
    half = max(half, _LEAST_SHARE * ratio)
    return Estimate(ratio - 1, max(-1.0, ratio - 1 - half), ratio - 1 + half)


def bounded_change(figure: Estimate, base: Estimate) -> Estimate:
    """From the ends of two intervals."""
    low = figure.low / base.high - 1 if figure.low is not None and base.high else None
    high = figure.high / base.low - 1 if figure.high is not None and base.low else None
    return Estimate(figure.value / base.value - 1, low, high)
