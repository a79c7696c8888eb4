"""Drift: the end of a soak against its start, in latency and in the KV that stays in use when all is idle.

Only the main phase is compared, since others have another pace or other lengths, and only first turns, since later ones
grow. Its calm, useful answers are counted in slices of time. The windows are the first and last fifth of that time, not
of the answers: a closed loop gets few from a target that has become slow. Where the tester fell behind, each time
is a range, and drift must hold whichever end is taken.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Self

import numpy as np

from firedamp.judge.check import Check, NotCovered, Result, Run, Section, register_check
from firedamp.judge.columns import Columns
from firedamp.judge.missing import MORE_CPU, Missing
from firedamp.judge.objectives import WORDS
from firedamp.judge.stats.buckets import counts, quantile
from firedamp.record.manifest import Manifest
from firedamp.record.steps import step_of
from firedamp.record.summary import DriftResult, Finding
from firedamp.spec.scenario import Scenario

_MEASURES = ("first_token", "total")
_SLICES = 100
_WINDOW_SHARE = 0.2
_LEAST_ANSWERS = 30
_LEAST_GROWTH_S = 0.1  # less than this is as likely the network's, or the tester's
_SIGMAS = 3.5  # a median's interval, at about one false alarm in a few thousand


@register_check
class DriftCheck(Check):
    name = "drift"
    order = 90

    def __init__(self) -> None:
        self._times: Counter[tuple[str, str, int, int]] = Counter()  # measure, end of the range, slice, step

    def merge(self, other: Self) -> None:
        self._times.update(other._times)

    def update(self, rows: Columns) -> None:
        scenario = rows.manifest.scenario
        if not scenario.drift or not _is_steady(scenario):
            return
        phase = scenario.phases[scenario.main_phase]
        wanted = rows.among("phase", phase.name) & rows.among("outcome", "useful") & rows.calm & (rows["turn"] == 1)
        slices = (rows["sent_s"] // (phase.duration_s / _SLICES if phase.duration_s else 1.0)).astype(np.int64)
        for measure in _MEASURES:
            timed = wanted & ~np.isnan(rows.felt_s[measure])
            for end, times_s in ("least", rows.least_s), ("most", rows.most_s):
                for (at, step), count in counts(slices[timed], step_of(times_s[measure][timed])).items():
                    self._times[measure, end, at, step] += count

    def _windows(self, measure: str, end: str) -> tuple[Counter[int], Counter[int]] | None:
        slices: dict[int, Counter[int]] = {}
        for (name, which, at, step), count in sorted(self._times.items()):
            if (name, which) == (measure, end):
                slices.setdefault(at, Counter())[step] = count
        if not (left := list(slices)):
            return None
        width = _WINDOW_SHARE * (left[-1] - left[0] + 1)
        first: Counter[int] = Counter()
        last: Counter[int] = Counter()
        for window, side, edge in (first, 0, left[0]), (last, -1, left[-1]):
            while left and (abs(left[side] - edge) < width or window.total() < _LEAST_ANSWERS):
                window.update(slices[left.pop(side)])
        return (first, last) if last.total() >= _LEAST_ANSWERS else None

    def result(self, run: Run) -> Result:
        results = self.results(run.manifest)
        yield Section("drift", results)
        yield from findings(results)
        yield from missing_evidence(results)
        yield from map(NotCovered, not_covered(results, run.manifest))

    def results(self, manifest: Manifest) -> list[DriftResult]:
        if not (limits := manifest.scenario.drift):
            return []
        results = []
        for measure in _MEASURES:
            if (least := self._windows(measure, "least")) and (most := self._windows(measure, "most")):
                (least_first, least_last), (first, last) = least, most
                surely, maybe = _grew(first, least_last, limits.latency), _grew(least_first, last, limits.latency)
                drifted = surely if surely == maybe else None
                results.append(DriftResult(measure, None, quantile(first, 0.5), quantile(last, 0.5), drifted))
        for node, (before, after) in manifest.idle_kv.items():
            results.append(DriftResult("idle_kv", node, before, after, after - before > limits.idle_kv))
        return results


def _is_steady(scenario: Scenario) -> bool:
    phase = scenario.phases[scenario.main_phase]
    return not scenario.trace and phase.ramp_to in (None, phase.rate)


def _grew(first: Counter[int], last: Counter[int], by_share: float) -> bool:
    """The high end of the one median's interval against the low end of the other's."""
    most_s, least_s = quantile(first, 0.5 + _margin(first)), quantile(last, 0.5 - _margin(last))
    return least_s > max(most_s * (1 + by_share), most_s + _LEAST_GROWTH_S)


def _margin(window: Counter[int]) -> float:
    return _SIGMAS * 0.5 / math.sqrt(window.total())


def findings(results: list[DriftResult]) -> list[Finding]:
    drifted = [
        f"Idle KV use on {each.node} grew from {each.first:.0%} to {each.last:.0%}."
        if each.node
        else f"The median {WORDS[each.measure]} drifted from {each.first:.3g} s to {each.last:.3g} s."
        for each in results
        if each.drifted
    ]
    return [Finding("objective_missed", "fail", len(drifted), [], " ".join(drifted[:2]))] if drifted else []


def missing_evidence(results: list[DriftResult]) -> Iterator[Missing]:
    if unclear := [WORDS[result.measure] for result in results if result.drifted is None]:
        yield Missing(f"The tester fell behind, so drift in the {' and the '.join(unclear)} can't be judged.", MORE_CPU)


def not_covered(results: list[DriftResult], manifest: Manifest) -> Iterator[str]:
    if manifest.scenario.drift and not _is_steady(manifest.scenario):
        yield "drift in latency (the main phase's own load changes)"
    elif manifest.scenario.drift and all(result.node for result in results):
        yield f"drift in latency (under {2 * _LEAST_ANSWERS} calm answers in the main phase)"
    if manifest.scenario.drift and not manifest.idle_kv:
        yield "drift in idle KV use (no node was seen idle, with metrics, before and after)"
