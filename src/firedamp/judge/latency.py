"""Folds judged rows into a run's latency figures, whole and by group. Its size grows with the groups, not the rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from firedamp.judge.columns import Columns, Floats, Mask
from firedamp.judge.stats.buckets import BAND_EDGES, band_name, band_of
from firedamp.judge.stats.histograms import Histograms
from firedamp.record.latency import BREAKDOWNS, MEASURES, Figures, Latency
from firedamp.record.steps import LEAST_VALUE, STEPS_PER_DOUBLING, step_of

_ALL = "all"
_BANDS = [band_name(band) for band in range(len(BAND_EDGES) + 1)]


class Times(NamedTuple):
    """One measure's values. A row has one, or for `gap` several, each of which stands for so many."""

    rows: NDArray[np.int64]
    seconds: Floats
    counts: NDArray[np.int64]

    def by_step(self) -> Counter[int]:
        steps, places = np.unique(step_of(self.seconds), return_inverse=True)
        return Counter(dict(zip(steps.tolist(), np.bincount(places, self.counts).astype(int).tolist(), strict=True)))


def timed(rows: Columns) -> Mask:
    """The answers that every figure of latency is of."""
    return rows.measured & rows.among("outcome", "useful")


def times_of(rows: Columns, measure: str, wanted: Mask, among_s: Mapping[str, Floats] | None = None) -> Times:
    """Takes a measure from the reported times, or from these."""
    if measure != "gap":
        times_s = (among_s or rows.reported_s)[measure]
        at = np.flatnonzero(wanted & ~np.isnan(times_s))
        return Times(at, times_s[at], np.ones(len(at), np.int64))
    (owners, steps), counts = rows.items("gap_steps"), rows.items("gap_counts")[1].to_numpy()
    at = owners[kept := wanted[owners]]
    middles_s = 2 ** ((steps.to_numpy()[kept] - 0.5) / STEPS_PER_DOUBLING)
    return Times(at, np.fmin(middles_s, rows["longest_gap_s"][at]), counts[kept])


def _left_out(rows: Columns) -> Mask:
    return np.asarray(
        np.any([np.isnan(rows.reported_s[name]) != np.isnan(each) for name, each in rows.felt_s.items()], 0)
    )


def is_warm(rows: Columns) -> Mask:
    """A session's turn that goes on from one which was sent, or another prompt that was mostly sent before."""
    mostly_sent = 2 * rows["new_tokens"] <= rows["prompt_tokens"]
    return np.where(rows.has("session"), rows.among("session_step", "next"), mostly_sent)


def groups_of(rows: Columns) -> Iterator[tuple[str, list[str], NDArray[np.int64]]]:
    """For each breakdown: the names of its groups, and each row's place among them, or -1 if it is in none."""
    yield "length", _BANDS, band_of(rows["prompt_tokens"])
    for column in "tenant", "phase", "replica":
        coded = rows.rows[column].combine_chunks().dictionary_encode()
        yield column, coded.dictionary.to_pylist(), pc.fill_null(coded.indices.cast(pa.int64()), -1).to_numpy()
    yield "cache", ["cold", "warm"], is_warm(rows).astype(np.int64)


def token_counts(rows: Columns) -> dict[str, Floats]:
    """Each is NaN where the target gave no count. One that states a cache's hits may leave out a count of none."""
    return {
        "output": rows["server_output_tokens"],
        "prompt": np.where(rows.has("server_prompt_tokens"), rows["server_prompt_tokens"], rows["prompt_tokens"]),
        "cached": rows["server_cached_tokens"],
    }


class LatencyTally:
    def __init__(self) -> None:
        self._numbers: dict[tuple[str, str], int] = {}  # of each breakdown's groups
        self._times = {measure: Histograms() for measure in MEASURES}
        self._sums: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def count(self, rows: Columns) -> None:
        if not (wanted := timed(rows)).any():
            return
        times = {measure: times_of(rows, measure, wanted) for measure in MEASURES}
        amounts = {"answers": np.ones(len(wanted)), "left_out": _left_out(rows).astype(np.float64)} | token_counts(rows)
        for breakdown, names, places in (_ALL, [_ALL], np.zeros(len(wanted), np.int64)), *groups_of(rows):
            numbered = [self._numbers.setdefault((breakdown, name), len(self._numbers)) for name in names]
            groups = np.array([*numbered, -1])[places]
            for measure, (at, seconds, counts) in times.items():
                self._times[measure].add(groups[at], seconds, counts)
            for name, values in amounts.items():
                self._add(name, groups, values, wanted & (groups >= 0) & ~np.isnan(values))

    def _add(self, name: str, groups: NDArray[np.int64], values: Floats, counted: Mask) -> None:
        totals = np.bincount(groups[counted], values[counted])
        for group in np.unique(groups[counted]).tolist():
            self._sums[group][name] += int(totals[group])

    def result(self, over_s: float, phases_s: Mapping[str, float]) -> Latency | None:
        """Rates are over so many seconds, or over those of their own phase."""
        if not self._sums:
            return None
        spreads = {measure: histograms.spreads() for measure, histograms in self._times.items()}
        by: dict[str, dict[str, Figures]] = {breakdown: {} for breakdown in (_ALL, *BREAKDOWNS)}
        for (breakdown, name), group in sorted(self._numbers.items(), key=self._order(list(phases_s))):
            if group in self._sums:
                times_s = {str(measure): spread[group] for measure, spread in spreads.items() if group in spread}
                span_s = phases_s.get(name, over_s) if breakdown == "phase" else over_s
                by[breakdown][name] = figures(self._sums[group], times_s, span_s)
        return Latency(by.pop(_ALL)[_ALL], by)

    @staticmethod
    def _order(phases: list[str]) -> Callable[[tuple[tuple[str, str], int]], tuple[int, str]]:
        places = {("length", name): at for at, name in enumerate(_BANDS)}
        places |= {("phase", name): at for at, name in enumerate(phases)}
        return lambda item: (places.get(item[0], len(item[0][1])), item[0][1])  # tenant-9 comes before tenant-10


def figures(sums: Mapping[str, float], times_s: dict[str, dict[str, float]], over_s: float) -> Figures:
    per_s, has_hits = 1 / over_s if over_s > 0 else 0.0, "cached" in sums
    between_s = times_s.get("between_tokens", {})
    return Figures(
        answers=round(sums["answers"]),
        left_out=round(sums["left_out"]),
        times_s=times_s,
        # A stream that came all at once, as through a buffering proxy, has no speed.
        user_tokens_per_s={name: 1 / each_s for name, each_s in between_s.items() if each_s > LEAST_VALUE},
        output_tokens_per_s=sums["output"] * per_s if "output" in sums else None,
        computed_prompt_tokens_per_s=max(0, sums["prompt"] - sums["cached"]) * per_s if has_hits else None,
        cached_prompt_tokens_per_s=sums["cached"] * per_s if has_hits else None,
    )
