"""What one step of a capacity search shows: whether its rate was met, and if not, whose doing that was."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from firedamp.judge.capacity.backlog import Backlog, backlog
from firedamp.judge.capacity.curve import point_of, step_figures
from firedamp.judge.checks import errors
from firedamp.judge.checks.objectives import Objectives
from firedamp.judge.checks.unproven import Unproven
from firedamp.judge.columns import DROPPED, SHEDDING, Columns, Floats, Mask
from firedamp.judge.objectives import WORDS, doubt, shortfall
from firedamp.judge.stats.buckets import nearest_rank
from firedamp.record.capacity import Cause, Fate, Step
from firedamp.record.journal import Entry
from firedamp.record.manifest import Manifest
from firedamp.record.rows import IMPOSSIBLE_DAMAGE
from firedamp.record.summary import Finding, ObjectiveResult, Summary, Throughput
from firedamp.spec.command_options import Unit
from firedamp.spec.scenario import Scenario

NO_CODES = "model"  # the kind of cause that no other rate can mend
SHED_SHARE = 0.01
_LATE_S, _LATE_SHARE = 0.1, 0.25  # the second is of the tightest time that an objective sets


class StepResult(NamedTuple):
    step: Step
    summary: Summary
    manifest: Manifest
    findings: list[Finding]  # those that deliberate overload doesn't explain


def read_step(name: str, rows: Columns, summary: Summary, journal: list[Entry], *, stopped_early: bool) -> StepResult:
    timed = _as_timed(rows)
    summary = _judged_again(summary, timed)
    window = _Window(rows, stopped_early or not summary.complete)
    overload = list(window.overload())
    # Whether the target came back from its overload is checked apart, and raises no_recovery.
    excused = ("objective_missed", errors.KIND, *(["hang"] if overload else []))
    findings = [finding for finding in summary.findings if finding.kind not in excused]
    misses = [*(_miss(result) for result in summary.objectives if result.met is False), *overload, *window.useless()]
    misses += [Cause(found.kind, found.message.removesuffix(".")) for found in errors.failures(summary.findings)]
    first_that_fits: dict[Fate, list[Cause]] = {
        "failed": [Cause(found.kind, found.message) for found in findings if found.severity == "fail"],
        "unclear": [*_cut_short(summary, rows.manifest), *_no_codes(rows), *window.outside_faults(summary, journal)],
        # Times count from when a request was due, so falling behind can only turn a step that met into one that missed.
        "tester": [*window.dropped(), *(window.fell_behind() if misses else [*_in_doubt(summary), *window.provoked()])],
        "missed": misses,
    }
    fate: Fate = next((fate for fate, causes in first_that_fits.items() if causes), "met")
    causes = first_that_fits.get(fate, [])
    if fate == "met" and (causes := list(_unmeasured(summary, stopped_early))):
        fate = "unclear"
    step = replace(window.figures(name, fate, summary, timed), causes=causes, stopped_early=stopped_early)
    return StepResult(step, summary, rows.manifest, findings)


def _slips(rows: Columns) -> Mask:
    """Finds answers that were served, and went wrong as a model may at any rate. `corrupt_output` judges those."""
    return rows.among("outcome", "unproven") & rows.has("damage") & ~rows.among("damage", *IMPOSSIBLE_DAMAGE)


def unit_of(scenario: Scenario) -> Unit:
    return "sessions" if scenario.sessions else "users" if scenario.phases[-1].concurrency else "requests/s"


def _as_timed(rows: Columns) -> Columns:
    """Leaves out the model's slips, and counts as measured the warm-up's turns that were still awaited."""
    slips, awaited = _slips(rows), _awaited_at(rows, _window_s(rows)[0])
    phases = pa.array(np.where(awaited, rows.manifest.scenario.phases[-1].name, rows["phase"]), pa.string())
    table = rows.rows.set_column(rows.rows.schema.get_field_index("phase"), "phase", phases)
    return Columns(table.filter(~slips), rows.manifest)


def _judged_again(summary: Summary, timed: Columns) -> Summary:
    """Judges the objectives on the very answers that the step's figures are of."""
    if not summary.objectives:
        return summary
    (objectives := Objectives()).update(timed)
    return replace(summary, objectives=[result for _, result in objectives.results(timed.manifest.scenario)])


def _window_s(rows: Columns) -> tuple[float, float]:
    """Returns when the measured phase began and ended."""
    warm_up_s = sum(phase.duration_s or 0.0 for phase in rows.manifest.scenario.phases[:-1])
    began_s = rows["sent_s"][rows.among("role", "workload")].min(initial=np.inf) + warm_up_s
    part_way = rows.among("session_step", "part_way") & ~rows.measured & (rows["attempt"] == 1) & rows.has("total_s")
    read_s = (rows["sent_s"] + rows["total_s"])[part_way].max(initial=-np.inf)
    began_s = max(began_s, read_s + (rows.manifest.scenario.phases[0].settling_s or 0.0))
    return began_s, began_s + (rows.manifest.scenario.phases[-1].duration_s or 0.0)


def _in_closed_loop(rows: Columns) -> Mask:
    return rows.among("role", "workload") & (rows.has("session") | bool(rows.manifest.scenario.phases[-1].concurrency))


def _awaited_at(rows: Columns, at_s: float) -> Mask:
    """Finds the warm-up's turns that still had no first token. Its client sends nothing else while it waits."""
    waits_s = np.where(rows.has("first_token_s"), rows["first_token_s"], rows["total_s"])
    still_waits: Mask = rows["sent_s"] + waits_s > at_s
    return _in_closed_loop(rows) & ~rows.measured & still_waits


def _miss(result: ObjectiveResult) -> Cause:
    return Cause(result.measure, f"{shortfall(result)}, for {result.scope}")


def _in_doubt(summary: Summary) -> Iterator[Cause]:
    for result in summary.objectives:
        if result.met is None and result.in_doubt:
            yield Cause("tester", f"the tester {doubt(result)}")


def _cut_short(summary: Summary, manifest: Manifest) -> Iterator[Cause]:
    if not summary.complete:
        yield Cause("evidence", f"it was cut short: {manifest.stopped or 'its record is not whole'}")


def _no_codes(rows: Columns) -> Iterator[Cause]:
    unproven = Unproven()
    unproven.update(rows)
    if unproven.repeats_no_code(rows.manifest):
        yield Cause(NO_CODES, "the model can't repeat a code, so no answer can be proven")


def _unmeasured(summary: Summary, stopped_early: bool) -> Iterator[Cause]:
    if stopped_early:
        yield Cause("evidence", "it was stopped for an overload that its rows don't show")
    for result in summary.objectives:
        if result.met is None:
            yield Cause("evidence", f"the {WORDS[result.measure]} was never measured for {result.scope}")


def _p90(times_s: Floats) -> float:
    known_s = times_s[~np.isnan(times_s)]
    return round(nearest_rank(known_s, 0.9), 6) if len(known_s) else 0.0


class _Window:
    """The measured part of a step, which is its last phase."""

    def __init__(self, rows: Columns, cut_short: bool) -> None:
        self._rows, self._scenario, self._is_cut_short = rows, rows.manifest.scenario, cut_short
        phase, workload = self._scenario.phases[-1], rows.among("role", "workload")
        assert phase.duration_s
        self._rate = phase.concurrency or phase.rate or 0
        self._measured = workload & rows.among("phase", phase.name)
        self._heard = self._measured & rows.heard
        self._useful = self._measured & rows.among("outcome", "useful")
        due_s = rows["sent_s"] - rows["late_s"]
        self._arrivals_s = due_s[self._measured & ((rows["turn"] == 1) | rows.has("session")) & (rows["attempt"] == 1)]
        self._late_s = _p90(rows["late_s"][self._measured])
        self._backlog = Backlog(0.0, False)
        if len(self._arrivals_s) and phase.rate:  # sessions wait for their answers, so they leave no backlog
            sent = workload & rows.has("total_s")
            first_token_s = (rows["late_s"] + rows["connect_s"] + rows["first_token_s"])[sent]
            total_s = (rows["late_s"] + rows["total_s"])[sent]
            start_s = self._arrivals_s.min()
            span_s = start_s, self._arrivals_s.max() if cut_short else start_s + phase.duration_s
            self._backlog = backlog(due_s[sent], first_token_s, total_s, span_s)

    def overload(self) -> Iterator[Cause]:
        """Signs that the rate can't be kept up, whatever the objectives allow."""
        rows = self._rows
        if self._backlog.growing:
            yield Cause("backlog", f"the backlog grew by {self._backlog.growth:.0%} of the arrivals")
        if starved := (_awaited_at(rows, _window_s(rows)[1]) & rows["stream"]).sum():
            who = "session(s)" if self._scenario.sessions else "user(s)"
            yield Cause("backlog", f"{starved:,} {who} waited for a first token through the whole measured time")
        # A queue that outlasts deadlines shows in the turns that were served, too. A lost request doesn't.
        turns = _in_closed_loop(rows)
        only_just = turns & rows.has("finish_reason") & (rows["total_s"] > rows["deadline_s"] / 2)
        if (timed_out := (turns & rows.among("ending", "deadline")).sum()) and only_just.sum() > 1:
            yield Cause("backlog", f"{timed_out:,} turns timed out, and {only_just.sum():,} more came near it")
        if self._too_many(shed := self._shed() & ~rows.maybe_our_failure):
            causes = Counter(cause or "empty or cut short" for cause in rows["refusal"][shed])
            mostly = causes.most_common(1)[0][0].replace("_", " ")
            yield Cause("refusals", f"{shed.sum():,} of {self._heard.sum():,} requests were not served ({mostly})")

    def provoked(self) -> Iterator[Cause]:
        if self._too_many(shed := self._shed()):
            yield Cause("tester", f"{shed.sum():,} requests were not served, as the tester fell behind")

    def _shed(self) -> Mask:
        rows = self._rows
        shed = rows.among("refusal", *SHEDDING)
        if all(objective.useful_share is None for objective in self._scenario.objectives):
            shed |= (rows.has("refusal") & ~rows.refused_for_length) | rows.rows_with("findings", "false_success")
        return shed & self._heard

    def _too_many(self, shed: Mask) -> bool:
        return bool(shed.sum() > max(1, SHED_SHARE * self._heard.sum()))

    def useless(self) -> Iterator[Cause]:
        if self._useful.sum() < (self._heard & ~_slips(self._rows)).sum() / 2:
            yield Cause("useful_share", f"only {self._useful.sum():,} of {self._heard.sum():,} requests were useful")

    def dropped(self) -> Iterator[Cause]:
        dropped = (self._measured & self._rows.among("outcome", *DROPPED)).sum()
        if dropped > self._measured.sum() / 100:
            yield Cause("tester", f"{dropped:,} of {self._measured.sum():,} requests were unsent or lost")

    def fell_behind(self) -> Iterator[Cause]:
        limits_s = [
            limit for each in self._scenario.objectives for limit in (each.first_token_s, each.total_s) if limit
        ]
        delay_s = _p90(self._rows.own_delay_s[self._measured])
        if delay_s > min([_LATE_S, *(_LATE_SHARE * limit for limit in limits_s)]):
            yield Cause("tester", f"the tester held one request in ten up by over {delay_s:.3g} s")

    def outside_faults(self, summary: Summary, journal: list[Entry]) -> Iterator[Cause]:
        """Each fault must have taken effect, and have lasted from the first measured arrival to the last."""
        if self._rows.manifest.plan and not summary.faults:
            yield Cause("fault", "no fault is known to have taken effect")
        for fault in summary.faults:
            at_s = {e.event: e.at_s for e in journal if e.fault == fault.fault and e.at_s is not None}
            # A node fault is proved as it begins, and a traffic fault as it ends.
            began_s = at_s.get("injected" if "undone" in at_s else "injecting", np.inf)
            ended_s = at_s.get("undone", at_s.get("ended", np.inf))
            if not fault.took_effect:
                yield Cause("fault", f"{fault.fault} didn't take effect: {fault.detail}")
            elif ((self._arrivals_s < began_s) | (self._arrivals_s > ended_s)).any():
                yield Cause("fault", f"{fault.fault} did not last through the measured window")

    def figures(self, name: str, fate: Fate, summary: Summary, timed: Columns) -> Step:
        rows, useful, (began_s, ended_s) = self._rows, self._useful, _window_s(self._rows)
        if self._is_cut_short:
            ended_s = min(ended_s, rows["sent_s"][self._measured].max(initial=began_s))
        latency = step_figures(timed, (began_s, ended_s))
        times_s = latency.times_s if latency else {}
        counted = useful & rows.has("server_output_tokens")
        if (counted & ~rows.asks_for_calls).any():  # a call is never forced on: its lines leave room for any format
            counted &= ~rows.asks_for_calls
        asked = rows["output_tokens"][counted].sum()
        return Step(
            folder=name,
            rate=self._rate,
            unit=unit_of(self._scenario),
            fate=fate,
            outcomes=dict(Counter(rows["outcome"][self._measured].tolist())),
            # What an overloaded step was sent, it did only by the end of its drain.
            useful_throughput=self._throughput() if fate == "met" else summary.phases[-1].useful_throughput,
            first_token_s=times_s.get("first_token", {}),
            between_tokens_s=times_s.get("between_tokens", {}),
            total_s=times_s.get("total", {}),
            latency=latency,
            point=point_of(latency, rows.manifest.target.gpus),
            backlog_growth=self._backlog.growth,
            late_s=self._late_s,
            output_share=float(rows["server_output_tokens"][counted].sum() / asked) if asked else None,
            sessions=summary.sessions,
        )

    def _throughput(self) -> Throughput:
        rows, over_s = self._rows, self._scenario.phases[-1].duration_s
        assert over_s
        good = self._measured & rows["on_time"]
        outputs = rows["server_output_tokens"][good & rows.has("server_output_tokens")]
        is_graded = (self._measured & rows.has("verified_tokens")).any()
        return Throughput(
            over_s,
            int(good.sum()) / over_s,
            int(rows["prompt_tokens"][good].sum()) / over_s,
            float(outputs.sum()) / over_s if len(outputs) else None,
            float(np.nansum(rows["verified_tokens"][good])) / over_s if is_graded else None,
        )
