"""The scales on which lengths and times are counted, so that a tally's size doesn't grow with its rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from firedamp.record.steps import STEPS_PER_DOUBLING

BAND_EDGES = (1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 18, 1 << 19, 1 << 20)  # each band includes its upper edge


def value_of(step: float) -> float:
    """The upper end of a step."""
    return float(2 ** (step / STEPS_PER_DOUBLING))


def nearest_rank(values: ArrayLike, share: float, counts: ArrayLike | None = None) -> float:
    """The least value with `share` of all at or below it. Every percentile that Firedamp shows is taken so."""
    order = np.argsort(values)
    below = np.arange(1, len(order) + 1) if counts is None else np.cumsum(np.asarray(counts)[order])
    return float(np.asarray(values)[order[np.searchsorted(below, share * below[-1] * (1 - 1e-12))]])


def quantile(by_step: Mapping[int, int], share: float) -> float:
    """The middle of the step that holds this percentile."""
    return round(value_of(nearest_rank(list(by_step), share, list(by_step.values())) - 0.5), 6)


def percentiles_of(by_step: Mapping[int, int]) -> dict[str, float]:
    return {f"p{percent}": quantile(by_step, percent / 100) for percent in (50, 90, 95, 99) if by_step}


def band_of(tokens: ArrayLike) -> NDArray[np.int64]:
    return np.searchsorted(BAND_EDGES, tokens)


def band_name(band: int) -> str:
    edges = [f"{edge >> 20}M" if edge >> 20 else f"{edge >> 10}k" for edge in BAND_EDGES]
    if band == 0:
        return f"up to {edges[0]}"
    return f"over {edges[-1]}" if band == len(edges) else f"{edges[band - 1]} to {edges[band]}"


def counts(*columns: Any) -> dict[Any, int]:
    """How many rows have each combination of these columns' values."""
    table = pa.table({str(at): column for at, column in enumerate(columns)})
    grouped = table.group_by(table.column_names, use_threads=False).aggregate([([], "count_all")])
    keys = zip(*(grouped[name].to_pylist() for name in table.column_names), strict=True)
    return dict(zip(keys, grouped["count_all"].to_pylist(), strict=True))
