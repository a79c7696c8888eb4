"""The tail of each time, on a scale that gives the slowest answers as much room as the usual ones."""

import math
from collections import Counter
from collections.abc import Iterator

from firedamp.judge.columns import Columns
from firedamp.judge.latency import timed, times_of
from firedamp.judge.objectives import WORDS
from firedamp.judge.stats.buckets import quantile
from firedamp.record.latency import MEASURES
from firedamp.report.html import scales
from firedamp.report.html.charts import SERIES_STYLES, Chart, Layer, Line
from firedamp.spec.objectives import Objective

_CHARTS = {
    "waits": ("The wait for an answer", ("first_token", "first_answer", "total")),
    "gaps": ("Pauses within an answer", ("between_tokens", "gap", "longest_gap")),
}
_POINTS = 150
_SHORTEST_S = 1e-4


class Tails:
    def __init__(self) -> None:
        self._steps = {str(measure): Counter[int]() for measure in MEASURES}

    def count(self, rows: Columns) -> None:
        for measure, steps in self._steps.items():
            steps.update(times_of(rows, measure, timed(rows)).by_step())

    def charts(self, objectives: list[Objective]) -> Iterator[Chart]:
        for name, (title, measures) in _CHARTS.items():
            if curves := {measure: self._curve(measure) for measure in measures if self._is_drawn(measure)}:
                yield _chart(name, title, curves, objectives)

    def _is_drawn(self, measure: str) -> bool:
        repeats = measure == "first_answer" and self._steps[measure] == self._steps["first_token"]
        return self._steps[measure].total() > 2 and not repeats

    def _curve(self, measure: str) -> list[tuple[float, float]]:
        """From the median to the maximum. Its x is the number of nines, so that p99 is at 2."""
        steps = self._steps[measure]
        first, last = math.log10(2), math.log10(steps.total() + 1)
        nines = (first + (last - first) * at / _POINTS for at in range(_POINTS + 1))
        return [(x, max(_SHORTEST_S, quantile(steps, 1 - 10**-x))) for x in nines]


def _chart(name: str, title: str, curves: dict[str, list[tuple[float, float]]], objectives: list[Objective]) -> Chart:
    first, last = math.log10(2), max(curve[-1][0] for curve in curves.values())
    ticks = [first, *range(1, int(last) + 1)]
    x = scales.Scale(first, last + 0.05, [ticks, ticks[::2]], lambda nines: f"p{100 - 100 * 10**-nines:.9g}")
    layers: list[Layer] = []
    for style, (measure, curve) in zip(SERIES_STYLES, curves.items(), strict=False):
        layers.append(Line(style, curve, WORDS[measure]))
        for objective in (each for each in objectives if measure in each.times_s):
            limit_s = objective.times_s[measure]
            words = f"objective: p{100 * objective.met_by:g} within {scales.short_s(limit_s)}"
            layers.append(Line(f"guide {style}", [(x.low, limit_s), (x.high, limit_s)], words))
    y = scales.logarithmic((time_s for layer in layers for _, time_s in layer.rows), scales.short_s)
    return Chart(name, title, x, y, layers, 220, "percentile")
