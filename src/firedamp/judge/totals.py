"""Counts of judged rows that several checks and the summary share. Their size doesn't grow with the rows' number."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from firedamp.judge.columns import Columns
from firedamp.judge.guard import guarded
from firedamp.judge.stats.buckets import band_of, counts
from firedamp.judge.stats.time_slices import TimeSlices
from firedamp.judge.throughput import PhaseTally
from firedamp.record.manifest import KNOWN_ANSWERS
from firedamp.record.steps import step_of
from firedamp.traffic.recipes import NEEDLE_TOKENS, TICKET_TOKENS

MAX_EVIDENCE = 1000
MAX_MISSED = 100
BEFORE_FAULTS, AFTER_RECOVERY = "before", "recovery"  # calm periods, as groups of `recall`
TRAILING_FAILURES = 10
OUT_OF_ROOM = "out_of_room"


class Cell(NamedTuple):
    """Requests that are alike for the purpose of the verdict."""

    role: str
    band: int
    step: int
    within_limit: bool
    over_limit: bool  # a prompt inside our length error is neither
    calm: bool
    outcome: str
    cause: str | None  # a refusal's cause, "fallback", or OUT_OF_ROOM
    answered: bool
    substantial: bool
    floored: bool


class Totals:
    def __init__(self) -> None:
        self.cells: Counter[Cell] = Counter()
        self.times: Counter[tuple[str, int, int]] = Counter()  # measure, band, step
        self.under_fault: Counter[tuple[str, str, bool, bool]] = Counter()  # fault, outcome, ordinary, substantial
        self.calm_periods: Counter[tuple[int, str]] = Counter()  # period, outcome; of ordinary requests
        self.recall: Counter[tuple[str, int | str, bool]] = Counter()  # mark; band, period or fault; if it came back
        self.recall_by_time = TimeSlices(2)  # of calm answers: the own codes that were missed, and that were asked for
        # By tenant, and by model where there are several: whether a calm request of the workload was useful.
        self.tenants: Counter[tuple[str, bool]] = Counter()
        self.locked_out: set[str] = set()  # tenants whose revoked key was refused as such
        self.last_failures_s: list[float] = []  # when the latest of those to meet an error or silence were sent
        self.sums: Counter[str] = Counter()
        self.highest: dict[str, float] = {}
        self.findings: Counter[tuple[str, str]] = Counter()  # kind, severity
        self.evidence: dict[tuple[str, str], list[dict[str, Any]]] = {}
        self.missed: dict[tuple[str, int | str], list[str]] = {}  # requests, by the keys of `recall`
        self.last_missed: list[str] = []  # the latest calm requests whose own code was missed
        self.crashed: set[str] = set()
        self.phases = PhaseTally()

    def merge(self, other: Self) -> None:
        self.cells.update(other.cells)
        self.times.update(other.times)
        self.under_fault.update(other.under_fault)
        self.calm_periods.update(other.calm_periods)
        self.recall.update(other.recall)
        self.recall_by_time.merge(other.recall_by_time)
        self.tenants.update(other.tenants)
        self.last_failures_s = sorted(self.last_failures_s + other.last_failures_s)[-TRAILING_FAILURES:]
        self.sums.update(other.sums)
        self.findings.update(other.findings)
        self.last_missed = (self.last_missed + other.last_missed)[-MAX_MISSED:]
        self.crashed |= other.crashed
        self.locked_out |= other.locked_out
        self.phases.merge(other.phases)
        for name, value in other.highest.items():
            self.highest[name] = max(value, self.highest.get(name, value))
        for finding, rows in other.evidence.items():
            self.evidence[finding] = (self.evidence.get(finding, []) + rows)[:MAX_EVIDENCE]
        for group, requests in other.missed.items():
            self.missed[group] = (self.missed.get(group, []) + requests)[:MAX_MISSED]

    @property
    def outcomes(self) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        for cell, count in self.cells.items():
            outcomes[cell.outcome] += count
        return outcomes

    def count(self, rows: Columns) -> None:
        """Counts the first batch. Later ones are counted apart, and merged."""
        self._count_cells(rows)
        for name, count in (
            ("coverage", self._measure),
            ("recall", self._count_recall),
            ("throughput", self.phases.count),
        ):
            with guarded(name, self.crashed):
                count(rows)

    def _count_cells(self, rows: Columns) -> None:
        tokens, outcome = rows["prompt_tokens"], rows.rows["outcome"]
        substantial = rows.substantial
        cause = pc.if_else(pa.array(rows.out_of_room & rows.among("outcome", "unproven")), OUT_OF_ROOM, rows.cause)
        keys = rows.rows["role"], band_of(tokens), step_of(tokens), rows.within_limit, rows.over_limit, rows.calm
        for key, count in counts(*keys, outcome, cause, rows.answered, substantial, rows.has("floor_s")).items():
            self.cells[Cell(*key)] = count
        owners, faults = rows.items("faults")
        self.under_fault.update(counts(faults, outcome.take(owners), rows.ordinary[owners], substantial[owners]))
        calm = rows.ordinary & rows.calm
        self.calm_periods.update(counts(rows["calm_period"][calm], outcome.filter(calm)))

    def _count_recall(self, rows: Columns) -> None:
        finished = rows.has("finish_reason") & ~rows.has("refusal") & (rows["answer_chars"] > 0)
        # An answer that ran out of room says nothing of what the model could recall.
        cramped = (rows["output_tokens"] < TICKET_TOKENS) | rows.out_of_room
        # A reuse audit asks in other words, and on another endpoint. `repeat` asks for no ticket.
        fair = finished & rows.within_limit & ~rows.fallback & ~rows.has("arm") & ~rows.among("ask", "repeat")
        fair &= not rows.manifest.load_only
        fair &= ~rows.asks_for_calls  # a call that was not made has no ticket, and a check of its own
        # Probes and calibration are the first baseline, unless the workload's temperature makes it miss more.
        timed = fair & rows.calm & (rows["own_code"] | ~cramped)
        timed &= rows["temperature"] == rows.manifest.scenario.temperature
        missed = np.flatnonzero(timed & ~rows["own_code"])
        self.recall_by_time.add(rows["sent_s"][missed], rows["sent_s"][timed])
        self.last_missed = rows.rows["request_id"].take(missed[-MAX_MISSED:]).to_pylist()
        owners, faults = rows.items("faults")
        calm = np.flatnonzero(rows.calm)
        names = faults.dictionary_encode()
        groupings: list[tuple[NDArray[np.int64], NDArray[np.int64], Callable[[int], int | str]]] = [
            (calm, band_of(rows["prompt_tokens"][calm]), int),
            (calm, rows["calm_period"][calm], lambda period: f"{AFTER_RECOVERY}-{period}" if period else BEFORE_FAULTS),
            (owners, names.indices.to_numpy(), names.dictionary.to_pylist().__getitem__),
        ]
        for mark, asked, found in (
            ("own codes", fair, rows["own_code"]),
            (
                "needles",
                fair & rows.has("needle_block") & (rows["output_tokens"] >= NEEDLE_TOKENS),
                rows["needle_found"],
            ),
        ):
            counted = asked & (found | ~cramped)
            for positions, keys, group_of in groupings:
                for key in np.unique(keys[counted[positions]]).tolist():
                    members = positions[counted[positions] & (keys == key)]
                    self._note_recall(rows, (mark, group_of(key)), members, members[~found[members]])

    def _note_recall(
        self, rows: Columns, group: tuple[str, int | str], asked: NDArray[np.int64], missed: NDArray[np.int64]
    ) -> None:
        self.recall += Counter({(*group, True): len(asked) - len(missed), (*group, False): len(missed)})
        if len(missed):
            self.missed[group] = rows.rows["request_id"].take(missed[:MAX_MISSED]).to_pylist()

    def _measure(self, rows: Columns) -> None:
        workload = rows.among("role", "workload")
        useful = workload & rows.among("outcome", "useful")
        for measure in "first_token", "total":
            timed = useful & rows.measured & ~np.isnan(rows.reported_s[measure])
            bands, steps = band_of(rows["prompt_tokens"][timed]), step_of(rows.reported_s[measure][timed])
            self.times.update({(measure, band, step): n for (band, step), n in counts(bands, steps).items()})
        heard = rows.heard
        fair = workload & heard & rows.calm & ~rows.among("refusal", "length")
        self.tenants.update(counts(rows.rows["tenant"].filter(fair), useful[fair]))
        if rows.manifest.scenario.names_models:
            self.tenants.update(counts(rows.model_names.filter(fair), useful[fair]))
        failed = fair & ~rows.answered & ~rows.among("refusal", "overload", "rate_limit")
        self.last_failures_s = np.sort(rows["sent_s"][failed])[-TRAILING_FAILURES:].tolist()
        refused_revoked = rows.among("credential", "revoked") & ~rows["in_grace"] & rows.among("refusal", "credentials")
        self.locked_out = set(rows.rows["tenant"].filter(refused_revoked).to_pylist())
        counted = useful & rows.has("server_output_tokens")
        needled = workload & rows.has("finish_reason") & rows.has("needle_block") & rows.within_limit
        needled &= not rows.manifest.load_only
        ordinary = rows.ordinary & heard
        free = useful & rows.among("ask", "free") & (not rows.manifest.load_only)
        self.sums.update(
            open_ended=int(free.sum()),
            open_ended_tokens=int(np.nansum(rows["server_output_tokens"][free])),
            prompt_tokens_sent=int(rows["prompt_tokens"][rows.has("sent_at")].sum()),
            ordinary=int(ordinary.sum()),
            ordinary_useful=int((ordinary & rows.among("outcome", "useful")).sum()),
            lengthened=int((workload & rows["lengthened"] & (rows["attempt"] == 1)).sum()),
            retries=int((workload & (rows["attempt"] > 1)).sum()),
            counting_probes=int((rows.among("role", "probe") & (rows["output_tokens"] < TICKET_TOKENS)).sum()),
            resent=int(rows.has("resent").sum()),
            cacheable_tokens=int(rows["prompt_tokens"][workload & rows.has("server_prompt_tokens")].sum()),
            cached_tokens=int(np.nansum(rows["server_cached_tokens"][workload])),
            caches_counted=int((workload & rows.has("server_cached_tokens")).sum()),
            outputs_counted=int(counted.sum()),
            output_tokens_asked=int(rows["output_tokens"][counted].sum()),
            output_tokens_achieved=int(rows["server_output_tokens"][counted].sum()),
            forbidden_in_search=int((rows.searching & rows.among("outcome", "forbidden")).sum()),
            replies_cut=int(rows.among("ending", "cut").sum()),
            needles_asked=int(needled.sum()),
            needles_found=int((needled & rows["needle_found"]).sum()),
        )
        off_by = np.abs(rows["server_prompt_tokens"] / rows["prompt_tokens"] - 1)
        checked = rows.among("ask", *KNOWN_ANSWERS) & rows.has("verified_tokens") & (rows["reasoning_chars"] == 0)
        for name, values in {
            "calm_total_s": rows["total_s"][rows.calm & rows.has("finish_reason")],
            "last_answered_s": rows["sent_s"][rows.answered],
            "late_s": rows["late_s"][workload],
            "length_error": off_by[useful & rows.has("server_prompt_tokens")],
            "checked_output_tokens": rows["server_output_tokens"][counted & checked],
            "verified_tokens": rows["verified_tokens"][counted & checked],
            "useful_prompt_tokens": rows["prompt_tokens"][rows.among("outcome", "useful")],
        }.items():
            if len(values):
                self.highest[name] = float(values.max())
