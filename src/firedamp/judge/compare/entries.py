"""A run or a search, as `compare` sees it: its figures, and what must be equal for them to be comparable."""

import math
from typing import Any

import msgspec
import numpy as np

from firedamp.judge.columns import Columns
from firedamp.judge.compare.accuracy import accuracy
from firedamp.judge.stats.buckets import nearest_rank
from firedamp.judge.stats.contrast import Sample
from firedamp.judge.stats.intervals import SECTIONS, estimate
from firedamp.judge.stats.reservoir import Reservoir
from firedamp.record.capacity import Capacity
from firedamp.record.comparison import Entry, Estimate
from firedamp.record.latency import Latency
from firedamp.record.manifest import Manifest
from firedamp.record.summary import Summary
from firedamp.traffic.mix import Mix

CAPACITY, THROUGHPUT = "capacity", "useful_per_s"
SESSIONS, USERS = "sessions_sustained", "users_sustained"
ACCURACY, VERIFIED = "accuracy", "verified_tokens_per_s"
_TIMES: tuple[tuple[str, int], ...] = (
    ("first_token", 50),
    ("first_token", 90),
    ("between_tokens", 50),
    ("total", 50),
    ("total", 90),
)
_TIMES += ("first_answer", 50), ("between_tokens", 90), ("longest_gap", 50), ("longest_gap", 99)
_LEAST_A_SECTION = {50: 5, 90: 10, 99: 100}
_TRAFFIC = (
    "prompt_tokens",
    "output_tokens",
    "stream_share",
    "needle_share",
    "temperature",
    "answers",
    "public_prefixes",
    "shared_documents",
    "conversations",
    "sessions",
    "open_ended_share",
    "endpoints",
    "models",
    "retries",
    "objectives",
)


def workload_of(manifest: Manifest, *, paced: bool) -> dict[str, str]:
    """Lists what must be equal for entries to be comparable. A search sets its own pace, so that is left out."""
    scenario, mix, trace = manifest.scenario, Mix(manifest), manifest.scenario.trace
    phases = scenario.phases if paced else scenario.phases[-1:]
    parts = {name: getattr(scenario, name) for name in _TRAFFIC} | {
        "tenants": [(t.weight, t.team, t.org, t.prompt_tokens, t.output_tokens) for t in scenario.tenants],
        "verification": manifest.load_only,
        "corpus": manifest.corpus and manifest.corpus.sha256,
        "phases": [(p.arrivals, p.burst, p.prompt_tokens, p.output_tokens, p.weights, p.change) for p in phases],
        # The same share of another context is another length.
        "lengths": [mix.most_prefix_tokens, sorted({(s.prompt.longest, s.output.longest) for s in mix.all_sizes()})],
        "faults": manifest.plan
        and [f if paced else msgspec.structs.replace(f, lasts="0s") for f in manifest.plan.faults],
        "trace": trace and ((manifest.trace, trace.speed) if paced else (trace.file or "").rpartition("/")[2]),
    }
    if paced:
        parts["pace"] = [(phase.rate, phase.ramp_to, phase.concurrency) for phase in phases]
        parts["duration"] = [(phase.duration_s, phase.requests, phase.warm_up) for phase in phases]
    else:
        parts["pace"] = [bool(phase.concurrency) for phase in phases]
    return {name: msgspec.json.encode(value, order="sorted").decode() for name, value in parts.items()}


def _entry(
    name: str, result: Summary | Capacity, manifest: Manifest, figures: dict[str, Estimate], **more: Any
) -> Entry:
    is_run = isinstance(result, Summary)
    if (known := result.known_answers) and known.answers:
        wrong = sum(known.damage.values())
        figures = figures | {ACCURACY: accuracy(Sample(known.answers - wrong, wrong))}
    return Entry(
        name=name,
        kind="run" if is_run else "search",
        verdict=result.verdict,
        why=[finding.kind for finding in result.findings if finding.severity == "fail"] or result.missing_evidence,
        model=result.model,
        boundary=result.boundary,
        workload=workload_of(manifest, paced=is_run),
        outcomes=result.outcomes,
        known_answers=known,
        labels=manifest.labels,
        load_only=manifest.load_only,
        figures=figures,
        **more,
    )


def search_entry(name: str, capacity: Capacity, manifest: Manifest) -> Entry:
    figures = {}
    if capacity.met_rate and capacity.verdict != "fail":
        name_of_figure = {"sessions": SESSIONS, "users": USERS}.get(capacity.course.search.unit, CAPACITY)
        figures[name_of_figure] = Estimate(capacity.met_rate, capacity.met_rate, capacity.missed_rate)
        if capacity.held and (verified := capacity.held.useful_throughput.verified_tokens_per_s):
            figures[VERIFIED] = Estimate(verified, verified)
    latency = Latency(capacity.held.latency, {}) if figures and capacity.held and capacity.held.latency else None
    return _entry(name, capacity, manifest, figures=figures, curve=capacity.curve, latency=latency, held=capacity.held)


def run_entry(name: str, summary: Summary, manifest: Manifest, fold: "RunFigures") -> Entry:
    """Makes a run's entry, whose figures are of the workload without its warm-up phases."""
    measured = fold.measured()
    times_s = summary.latency.overall.times_s if summary.latency else {}
    for measure, percent in _TIMES:  # so that each is the very figure that the run's own report shows
        if (figure := f"{measure}_p{percent}_s") in measured and measure in times_s:
            measured[figure] = times_s[measure][f"p{percent}"], measured[figure][1]
    figures = {figure: estimate(value, sections) for figure, (value, sections) in measured.items()}
    sections = {figure: sections for figure, (_, sections) in measured.items() if sections}
    return _entry(name, summary, manifest, figures=figures, sections=sections, latency=summary.latency)


class RunFigures:
    """Counts a run's useful throughput exactly, and samples its rows for the sections and the percentiles."""

    def __init__(self) -> None:
        self._requests = 0
        self._first_sent_s, self._last_sent_s, self._last_ended_s = math.inf, -math.inf, -math.inf
        self._on_time, self._verified = Reservoir(), Reservoir()
        self._verified_tokens = 0.0
        self._times_s = {measure: Reservoir() for measure, _ in _TIMES}

    def count(self, rows: Columns) -> None:
        counted = rows.measured
        if not counted.any():
            return
        sent_s, useful = rows["sent_s"], counted & rows.among("outcome", "useful")
        self._requests += int(counted.sum())
        self._first_sent_s = min(self._first_sent_s, float(sent_s[counted].min()))
        self._last_sent_s = max(self._last_sent_s, float(sent_s[counted].max()))
        self._last_ended_s = max(self._last_ended_s, float((sent_s + np.nan_to_num(rows["total_s"]))[counted].max()))
        self._on_time.add(sent_s, np.where(counted & rows["on_time"], 1.0, np.nan))
        verified = np.where(counted & rows["on_time"], rows["verified_tokens"], np.nan)
        self._verified.add(sent_s, verified)
        self._verified_tokens += float(np.nansum(verified))
        for measure, sample in self._times_s.items():
            sample.add(sent_s[useful], rows.reported_s[measure][useful])

    def _rate(self, per_s: float, sample: Reservoir) -> tuple[float, list[float] | None]:
        sent_s, amounts = sample.in_order()
        sums = np.histogram(sent_s, SECTIONS, (self._first_sent_s, self._last_sent_s), weights=amounts)[0]
        enough = self._requests >= SECTIONS * _LEAST_A_SECTION[50]
        return per_s, (sums / max(1, sums.sum()) * SECTIONS * per_s).tolist() if enough else None

    def measured(self) -> dict[str, tuple[float, list[float] | None]]:
        """Each figure, and its value in each section."""
        if (over_s := self._last_ended_s - self._first_sent_s) <= 0:
            return {}
        measured = {THROUGHPUT: self._rate(self._on_time.seen / over_s, self._on_time)}
        if self._verified_tokens:
            measured[VERIFIED] = self._rate(self._verified_tokens / over_s, self._verified)
        for measure, percent in _TIMES:
            if len(times_s := self._times_s[measure].in_order()[1]):
                enough = len(times_s) >= SECTIONS * _LEAST_A_SECTION[percent]
                pieces = np.array_split(times_s, SECTIONS) if enough else []
                sections = [nearest_rank(piece, percent / 100) for piece in pieces]
                measured[f"{measure}_p{percent}_s"] = nearest_rank(times_s, percent / 100), sections or None
        return measured
