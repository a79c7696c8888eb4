"""Firedamp's Prometheus metrics. docs/monitoring.md lists them.

Every series but those of replicas and groups exists from the start, at zero, so that the first forbidden answer is an
increase. Counters run on from one run to the next, for the commands that make several. What must raise an alert also
has a gauge of when it last happened, since a counter can't show an increase that came before the first scrape, or
between two restarts.
"""

import contextlib
import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from firedamp.judge.check import next_steps, row_checks
from firedamp.judge.columns import Columns
from firedamp.judge.live import BUCKETS, LiveCounts, LiveTally, tenant_labels
from firedamp.judge.stats.buckets import BAND_EDGES, band_name
from firedamp.record.folder import RunFolder
from firedamp.record.latency import MEASURES
from firedamp.record.manifest import Manifest
from firedamp.record.rows import OTHER_REPLICAS, OUTCOMES, Damage, RequestRole
from firedamp.record.store import Location
from firedamp.record.summary import Summary, Verdict
from firedamp.runner.events import RunStatus, Watcher
from firedamp.spec.errors import InputError
from firedamp.spec.plan import FAULT_KINDS
from firedamp.wire.refusals import Cause

_MOST_REPLICAS = 32
_HISTOGRAMS = {
    "first_token": ("first_token_seconds", "From when it was due to the first token, of useful streamed answers."),
    "first_answer": ("first_answer_seconds", "Likewise, to the first token that is not reasoning."),
    "gap": ("gap_seconds", "Every gap between the chunks of useful streamed answers."),
    "longest_gap": ("longest_gap_seconds", "The longest gap of each useful streamed answer."),
    "between_tokens": ("between_tokens_seconds", "The mean time between the tokens of each useful streamed answer."),
    "total": ("answer_seconds", "From when it was due to the end, of useful answers."),
    "floor_margin": ("floor_margin_ratio", "Each answer's first-token time over its floor. Under 1 is too fast."),
    "lateness": ("lateness_seconds", "How late the tester sent each request of the workload."),
}


def gauge(name: str, words: str, values: float | Mapping[str, float], label: str = "") -> Metric:
    family = GaugeMetricFamily(f"firedamp_{name}", words, labels=[label] if label else [])
    for key, value in values.items() if isinstance(values, Mapping) else [("", values)]:
        family.add_metric([key] if label else [], value)
    return family


def counter(name: str, words: str, counts: LiveCounts, **labels: Iterable[str]) -> Metric:
    """A series for every combination of the labels' values."""
    family = CounterMetricFamily(f"firedamp_{name}", words, labels=list(labels))
    for values in itertools.product(*labels.values()):
        family.add_metric(values, counts[(name, *values)])
    return family


def info(name: str, words: str, **facts: str) -> Metric:
    family = GaugeMetricFamily(f"firedamp_{name}_info", words, labels=list(facts))
    family.add_metric(list(facts.values()), 1)
    return family


def fault_kind(name: str) -> str:
    """Finds the kind in a fault's name, which is its kind, the role of its nodes if it has any, and a number."""
    return max((kind for kind in FAULT_KINDS if name.startswith(f"{kind}-")), key=len, default=name)


def _add_histogram(
    family: HistogramMetricFamily, labels: list[str], measure: str, keys: Sequence[str | int], counts: LiveCounts
) -> None:
    """Adds one series, which sums these keys."""
    edges: Sequence[float] = (*BUCKETS[measure], float("inf"))
    within = itertools.accumulate(sum(counts[measure, key, at] for key in keys) for at in range(len(edges)))
    buckets = list(zip(map(floatToGoString, edges), within, strict=True))
    family.add_metric(labels, buckets, sum(counts[measure, key, "micros"] for key in keys) / 1e6)


def _by_length(measure: str, counts: LiveCounts) -> Metric:
    name, words = _HISTOGRAMS[measure]
    family = HistogramMetricFamily(f"firedamp_{name}", words, labels=["band"])
    for band in range(len(BAND_EDGES) + 1):
        _add_histogram(family, [band_name(band)], measure, [band], counts)
    return family


class Metrics(Watcher):
    """A collector for prometheus_client, which calls `collect` from its server's threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._earlier: LiveCounts = Counter()  # of runs that have ended
        self._pulse = RunStatus(Counter(), 0, [], {})
        self._manifest: Manifest | None = None
        self._beat_at = time.time()
        self._useful_at = self._forbidden_at = self._corrupt_at = 0.0
        self._replicas: set[str | int] = set()
        self._found_at: dict[str, float] = {}

    def began(self, manifest: Manifest, folder: Location) -> None:
        with self._lock:
            self._manifest = manifest
            self._earlier += self._pulse.counts  # of a run that never ended
            self._pulse = RunStatus(Counter(), 0, [], {})

    def update(self, step: str, clock_s: float, outcomes: Mapping[str, int], in_flight: int, faults: list[str]) -> None:
        self._beat_at = time.time()

    def pulse(self, pulse: RunStatus) -> None:
        with self._lock:
            self._note_times(pulse.counts)
            self._pulse = pulse._replace(kv_use=dict(pulse.kv_use))

    def _note_times(self, counts: LiveCounts) -> None:
        now = time.time()
        for key in counts - self._pulse.counts:
            match key:
                case "requests", "workload", "useful":
                    self._useful_at = now
                case "requests", _, "forbidden":
                    self._forbidden_at = now
                case "findings", str(kind), severity:
                    self._corrupt_at = now if (kind, severity) == ("corrupt_output", "fail") else self._corrupt_at
                    self._found_at = self._found_at | {kind: now}

    def ended(self, summary: Summary, folder: Location) -> None:
        """Recounts from the stored rows, which decide on lost requests, and on what was only too fast."""
        stored, final = RunFolder(folder), LiveTally()
        with contextlib.suppress(InputError, OSError):  # if the store has gone, the verdict must still get out
            manifest = stored.read_manifest()
            for rows in stored.rows():
                final.count(Columns(rows, manifest))
        of_rows = {check.name for check in row_checks()}
        for finding in summary.findings:
            key = "findings", finding.kind, finding.severity
            final.counts[key] = max(1, final.counts[key] if finding.kind in of_rows else 0)
        final.counts["runs", summary.verdict] = 1
        with self._lock:
            self._note_times(final.counts)
            self._earlier += final.counts | self._pulse.counts
            self._pulse = RunStatus(Counter(), 0, [], {})

    def _by_replica(self, counts: LiveCounts) -> LiveCounts:
        """The first replicas to be seen keep their names, since pods come and go for as long as a watch lasts."""
        bounded: LiveCounts = Counter()
        with self._lock:
            for metric, name, outcome in [key for key in counts if key[0] == "replica_requests"]:
                if len(self._replicas) < _MOST_REPLICAS:
                    self._replicas.add(name)
                bounded[metric, name if name in self._replicas else OTHER_REPLICAS, outcome] += counts[
                    metric, name, outcome
                ]
        return bounded

    def _by_group(self, counts: LiveCounts) -> Metric:
        """A group's series begin with its first useful answer. Call `_by_replica` first, which chooses the names."""
        words = "The times of useful answers, by tenant, phase, replica and cache."
        family = HistogramMetricFamily("firedamp_group_seconds", words, labels=["measure", "breakdown", "group"])
        keys: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for key in sorted({key[1] for key in counts if key[0] == "total" and isinstance(key[1], str)}):
            breakdown, _, name = key.partition("=")
            is_named = breakdown != "replica" or name in self._replicas
            keys[breakdown, name if is_named else OTHER_REPLICAS].append(key)
        for measure, group in itertools.product(MEASURES, keys):
            _add_histogram(family, [measure, *group], measure, keys[group], counts)
        return family

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            pulse, manifest, counts = self._pulse, self._manifest, self._earlier + self._pulse.counts
        tenants = dict.fromkeys(tenant_labels(manifest.scenario).values()) if manifest else {}
        yield counter("requests", "Requests that have ended.", counts, role=get_args(RequestRole), outcome=OUTCOMES)
        yield counter("tenant_requests", "The workload's requests.", counts, tenant=tenants, outcome=OUTCOMES)
        by_replica = self._by_replica(counts)
        words, replicas = "Requests whose reply named a replica.", sorted({str(key[1]) for key in by_replica})
        yield counter("replica_requests", words, by_replica, replica=replicas, outcome=OUTCOMES)
        yield counter("refusals", "Refused requests.", counts, cause=get_args(Cause))
        yield counter(
            "findings",
            "Requests with a finding; or runs, for one that compares many.",
            counts,
            kind=next_steps(),
            severity=("fail", "warn"),
        )
        yield counter("answers", "The workload's finished answers.", counts, own_code=("returned", "missed"))
        yield counter("useful_requests", "The workload's useful answers that met their objectives.", counts)
        yield counter("useful_tokens", "The tokens of those answers.", counts, kind=("prompt", "output"))
        # Not a third kind of those, or a sum over the kinds would count these tokens twice.
        verified = LiveCounts({("verified_tokens",): counts["useful_tokens", "verified"]})
        yield counter("verified_tokens", "Those of their output tokens that were checked, and right.", verified)
        yield counter("known_answers", "The workload's checked answers.", counts, damage=("none", *get_args(Damage)))
        yield counter("sent_tokens", "Prompt tokens sent, in every role.", counts)
        yield counter("runs", "Runs that have ended.", counts, verdict=get_args(Verdict))
        words = "The tokens of the workload's useful answers, on time or not. A prompt's were computed or cached."
        yield counter("answered_tokens", words, counts, kind=("computed", "cached", "output"))
        yield from (_by_length(measure, counts) for measure in _HISTOGRAMS)
        yield self._by_group(counts)
        is_load_only = bool(manifest and manifest.load_only)
        yield gauge("load_only", "1 if answers are not verified, and every complete one is useful.", is_load_only)
        yield gauge(
            "too_fast_unconfirmed", "Answers under the floor that await recalibration.", pulse.counts["unconfirmed",]
        )
        active = Counter(map(fault_kind, pulse.faults))
        yield gauge(
            "active_faults",
            "Faults under way, or being recovered from.",
            {k: active[k] for k in FAULT_KINDS},
            "kind",
        )
        yield gauge("in_flight", "Requests that are open.", pulse.in_flight)
        yield gauge("unstored_rows", "Rows that drivers hold until the collector has stored them.", pulse.unstored_rows)
        yield gauge("heartbeat_timestamp_seconds", "When the tester last went round its loop.", self._beat_at)
        yield gauge("last_useful_timestamp_seconds", "When the workload last had a useful answer.", self._useful_at)
        yield gauge("last_forbidden_timestamp_seconds", "When a forbidden answer was last counted.", self._forbidden_at)
        yield gauge("last_corrupt_timestamp_seconds", "When corrupt_output last failed a run.", self._corrupt_at)
        found_at = dict.fromkeys(next_steps(), 0.0) | self._found_at
        yield gauge("last_finding_timestamp_seconds", "When such a finding was last counted.", found_at, "kind")
        yield gauge("target_kv_use_ratio", "How full each node's pool is, by its own metrics.", pulse.kv_use, "node")
        if manifest:
            yield info(
                "run",
                "What is being run.",
                version=manifest.firedamp,
                url=manifest.target.shown_url,
                model=manifest.target.model or "",
                scenario=manifest.scenario.name,
                plan=manifest.plan.name if manifest.plan else "",
                sharing=manifest.scenario.sharing,
            )
