"""`watch`: one gentle run after another on a live target, through its outages, within an hourly budget."""

import dataclasses
import math
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import uvloop
from msgspec.structs import replace

from firedamp.chaos.backends.pods.api import ClusterError
from firedamp.commands.conclusion import conclude
from firedamp.commands.monitoring import observed
from firedamp.commands.watch import retention, token_plan
from firedamp.commands.watch.node_watcher import NodeWatcher
from firedamp.commands.watch.period import WatchContext, WatchPeriod
from firedamp.commands.watch.token_plan import Shares
from firedamp.drive.timeline import Timeline
from firedamp.record.folder import RunFolder
from firedamp.record.store import Location
from firedamp.record.summary import EXIT_STATUS, Summary, Verdict
from firedamp.report.monitoring.watch_metrics import WatchState
from firedamp.report.terminal.run import outcomes_line
from firedamp.runner.options import Options
from firedamp.runner.preparation import Files, Prepared, prepare, read_files
from firedamp.runner.runner import Runner, Start
from firedamp.runner.targets import open_target
from firedamp.spec.command_options import WatchOptions
from firedamp.spec.errors import InputError, Unreachable
from firedamp.spec.target import Target

_FIRST_WAIT_S, _LONGEST_WAIT_S = 1.0, 30.0
_OUTAGE_ATTEMPTS = 3  # in a row, so that one blip is no outage
_NEW_MARKS_AFTER = 1 << 18  # requests, so that the numbers last whatever the count of tenants


class Watched(NamedTuple):
    verdict: Verdict  # the worst of its runs and of the times between them
    runs: dict[str, int]  # by verdict
    folder: Location
    reasons: tuple[str, ...] = ()  # why it did not pass

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]


def run_watch(options: Options, watch_options: WatchOptions) -> Watched:
    files, state, parent = read_files(options), WatchState(), options.out or Path("runs/watch")
    RunFolder.named_for(retention.NAME, parent).check_free()
    with observed(options, state) as options, open_target(options) as target:
        state.model, state.url = options.model or target.model or "", target.url
        context = WatchContext(
            watch_options, time.monotonic() + (watch_options.duration_s or math.inf), state, NodeWatcher(state)
        )
        return _Watch(options, files, target, context, parent).run()


@dataclass
class _Marks:
    """Each run takes up the last one's nonce and numbers, so that text which that one left is still known for ours."""

    nonce: str
    seed: int
    next_serial: int = 0
    next_index: int = 0


class _Watch:
    def __init__(self, options: Options, files: Files, target: Target, context: WatchContext, parent: Location) -> None:
        self._options, self._files, self._target, self._context, self._parent = options, files, target, context, parent
        self._runner = Runner(dataclasses.replace(options, ray="off", workers=1))
        self._interrupts = self._runner.interrupts
        self._began_at = time.monotonic()
        self._admitted = False
        self._set_up_tokens = 0
        self._runs: Counter[str] = Counter()
        self._marks: _Marks | None = None
        self._reasons: dict[Verdict, str] = {}  # the first for each verdict
        self._has_passed = False
        self._failed_starts = 0  # in a row

    @property
    def _goes_on(self) -> bool:
        return not self._interrupts.reason and time.monotonic() < self._context.ends_at

    def run(self) -> Watched:
        """Until a first run has been made, an error that is no outage is the user's to mend, and ends the watch."""
        say, wait_s, trouble = self._options.watcher.say, _FIRST_WAIT_S, ""
        with self._interrupts:
            while self._goes_on:
                try:
                    summary = self._one_run(*self._prepare())
                except (InputError, OSError) as error:
                    if not self._runs and not isinstance(error, Unreachable):
                        raise
                    if isinstance(error, Unreachable):
                        self._context.state.up = self._context.state.up | {"target": False}
                    if str(error) != trouble:
                        say(f"{(trouble := str(error)).removesuffix('.')}. Trying again until it works.")
                    self._note_failed_start(error)
                    summary = None
                if summary and not summary.bands and not self._goes_on:
                    break  # the end came before its first probe, which says nothing against the run before
                if summary and summary.complete:
                    wait_s, trouble = _FIRST_WAIT_S, ""
                else:
                    self._wait(wait_s)
                    wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
                while self._goes_on and self._context.budget.room < self._set_up_tokens:
                    self._wait(_FIRST_WAIT_S)
        if not (self._has_passed or self._reasons):
            self._reasons["inconclusive"] = (
                f"No run came to its end{f' ({trouble})' * bool(trouble)}. Watch for longer."
            )
        verdict: Verdict = "fail" if "fail" in self._reasons else "inconclusive" if self._reasons else "pass"
        return Watched(verdict, dict(self._runs), self._parent, tuple(self._reasons.values()))

    def _note_failed_start(self, error: Exception) -> None:
        """An outage between runs leaves no rows, and no later pass may cover it up."""
        self._failed_starts += 1
        if self._failed_starts >= _OUTAGE_ATTEMPTS:
            # Before the first run, the watch may only have been started ahead of its target.
            is_outage = isinstance(error, Unreachable) and bool(self._runs)
            words = (
                f"No run could begin around {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC: {str(error).removesuffix('.')}."
            )
            advice = "Look at what the target, or this machine, logged then."
            self._reasons.setdefault("fail" if is_outage else "inconclusive", f"{words} {advice}")

    def _note_run(self, summary: Summary, folder: Location) -> None:
        self._runs[summary.verdict] += 1
        self._failed_starts = 0
        if summary.verdict == "fail":
            self._reasons.setdefault("fail", f"In {folder.name}: {summary.findings[0].message}")
        elif summary.verdict == "pass":
            self._has_passed = True
        elif summary.complete and (summary.bands or self._goes_on):
            self._reasons.setdefault("inconclusive", f"In {folder.name}: {summary.missing_evidence[0]}")

    def _wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._goes_on and time.monotonic() < until:
            self._context.state.budget_left_tokens = self._context.budget.room
            self._options.watcher.update("waiting", time.monotonic() - self._began_at, {}, 0, [])
            time.sleep(0.1)

    def _prepare(self) -> tuple[Prepared, Shares]:
        options, context = self._options, self._context
        try:
            prepared = prepare(options, self._files, self._target)
        except ClusterError as error:
            if not self._admitted:
                raise
            options.watcher.say(f"Warning: this run reads no pods: {error}.")
            prepared = prepare(options, self._files, replace(self._target, kubernetes=None))
        prepared = self._runner.checked(
            prepared._replace(manifest=token_plan.as_round(prepared.manifest, context.watch_options))
        )
        manifest = prepared.manifest
        try:
            shares = token_plan.share_out(manifest, context.watch_options, long=token_plan.allows_long_probes(manifest))
        except InputError as error:
            if not self._admitted:
                raise
            options.watcher.say(f"Warning: no long probe is sent, since now {error}.")
            shares = token_plan.share_out(manifest, context.watch_options, long=False)
        if not self._admitted:
            lines = list(token_plan.describe_watch(manifest, context.watch_options, shares))
            with self._interrupts.paused():
                self._runner.admit(prepared, lines)
            self._admitted = True
            for line in lines:
                options.watcher.say(line)
        context.budget.tokens = context.state.budget_tokens = shares.tokens_per_hour
        context.long_budget.tokens, context.state.context_tokens = (
            shares.long_tokens_per_hour,
            manifest.target.context_tokens,
        )
        context.budget.exhausted, self._set_up_tokens = False, shares.set_up_tokens
        scenario = replace(manifest.scenario, phases=[replace(manifest.scenario.phases[0], rate=shares.rate)])
        return prepared._replace(
            manifest=replace(manifest, scenario=scenario, max_total_tokens=shares.tokens_per_hour)
        ), shares

    def _one_run(self, prepared: Prepared, shares: Shares) -> Summary:
        watcher, context = self._options.watcher, self._context
        if not self._marks or max(self._marks.next_index, self._marks.next_serial) > _NEW_MARKS_AFTER:
            self._marks = _Marks(prepared.manifest.nonce, prepared.manifest.seed)
        marks = self._marks
        prepared = prepared._replace(manifest=replace(prepared.manifest, nonce=marks.nonce, seed=marks.seed))
        start = Start(prepared, context.budget, Timeline(prepared.manifest.scenario), marks.next_serial)
        with self._runner.joined(prepared):
            try:
                self._runner.probe(start)
            finally:
                marks.next_serial = start.next_serial
            with self._runner.hosted(), RunFolder.named_for(retention.NAME, self._parent) as folder:
                folder.create(start.prepared.manifest)
                summary = self._play(folder, start, shares, marks)
        self._note_run(summary, folder.path)
        watcher.say(f"{summary.verdict.upper()}  {folder.path}: {outcomes_line(summary)}")
        retention.prune(self._parent, context.watch_options.keep)
        return summary

    def _play(self, folder: RunFolder, start: Start, shares: Shares, marks: _Marks) -> Summary:
        try:
            with self._runner.load(start, folder) as load:
                load.worker_pool.next_indices[0] = marks.next_index
                try:
                    manifest = uvloop.run(load.run(WatchPeriod(load, self._context, shares).steps))
                finally:
                    marks.next_serial = load.worker_pool.drivers[0].worker.outbox.next_serial
                    marks.next_index += math.ceil(shares.rate * start.timeline.clock_s) + 1  # the most that were due
            return conclude(manifest, folder, self._options.watcher)
        except (InputError, OSError):
            if folder.holds_failure:  # no later pass may cover that up
                self._runs["fail"] += 1
                self._reasons.setdefault("fail", f"In {folder.path.name}: a failing finding was shown.")
            raise
