"""Histograms of times for many numbered groups at once, in steps of 1%. Means and maxima are exact."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from firedamp.judge.stats.buckets import percentiles_of
from firedamp.record.steps import step_of

_FOLDS = {"count": "sum", "sum": "sum", "max": "max"}


class Histograms:
    def __init__(self) -> None:
        self._bins: pa.Table | None = None

    def add(self, groups: NDArray[np.int64], seconds: NDArray[np.float64], counts: NDArray[np.int64]) -> None:
        """Each value stands for so many. Those of a negative group are left out."""
        columns = {"group": groups, "step": step_of(seconds), "count": counts, "sum": seconds * counts, "max": seconds}
        added = pa.table(columns).filter(groups >= 0)
        together = added if self._bins is None else pa.concat_tables([self._bins, added])
        folded = together.group_by(["group", "step"], use_threads=False).aggregate(list(_FOLDS.items()))
        self._bins = folded.rename_columns({f"{name}_{how}": name for name, how in _FOLDS.items()}).select([*columns])

    def spreads(self) -> dict[int, dict[str, float]]:
        """Returns the mean, percentiles and maximum of each group."""
        if self._bins is None or not len(self._bins):
            return {}
        groups, *columns = (column.to_numpy() for column in self._bins.sort_by("group").columns)
        numbers, starts = np.unique(groups, return_index=True)
        spreads = {}
        for group, steps, counts, sums, most in zip(numbers, *(np.split(c, starts[1:]) for c in columns), strict=True):
            percentiles = percentiles_of(dict(zip(steps.tolist(), counts.tolist(), strict=True)))
            mean = round(float(sums.sum() / counts.sum()), 6)
            # A percentile is the middle of its step, which may lie just beyond the greatest value.
            spreads[int(group)] = {
                "mean": mean,
                **percentiles,
                "max": max(round(float(most.max()), 6), *percentiles.values()),
            }
        return spreads
