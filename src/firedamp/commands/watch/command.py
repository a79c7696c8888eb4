"""`watch`: one gentle run after another on a live target, through its outages, within an hourly budget."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable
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
from firedamp.commands.watch.token_plan import TokenPlan
from firedamp.drive.timeline import Timeline
from firedamp.record.folder import RunFolder
from firedamp.record.store import Location
from firedamp.record.summary import EXIT_STATUS, Summary, Verdict
from firedamp.report.monitoring.watch_metrics import WatchState
from firedamp.report.terminal.result import outcomes_line
from firedamp.runner.options import Options
from firedamp.runner.preparation import Files, Prepared, prepare, read_files
from firedamp.runner.runner import Runner, Start
from firedamp.runner.targets import open_target
from firedamp.spec.command_options import WatchOptions
from firedamp.spec.errors import InputError, Unreachable
from firedamp.spec.target import Target

_FIRST_WAIT_S, _LONGEST_WAIT_S = 1.0, 30.0
_OUTAGE_ATTEMPTS = 3  # in a row, so that one blip is no outage
_NEW_NONCE_AFTER = 1 << 18  # requests, so that the numbers last whatever the count of tenants


class Watched(NamedTuple):
    verdict: Verdict  # the worst of its runs and of the times between them
    runs: dict[str, int]  # by verdict
    folder: Location
    reasons: tuple[str, ...] = ()  # why it did not pass

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]


def run_watch(options: Options, watch_options: WatchOptions, clock: Callable[[], float] = time.monotonic) -> Watched:
    """Watches until its duration is over or a signal comes. `clock` times its rotations, long probes and waits."""
    files, state, parent = read_files(options), WatchState(), options.out or Path("runs/watch")
    RunFolder.named_for(retention.NAME, parent).check_free()
    with observed(options, state) as options, open_target(options) as target:
        state.model, state.url = options.model or target.model or "", target.url
        ends_at = clock() + (watch_options.duration_s or math.inf)
        context = WatchContext(watch_options, clock, ends_at, state, NodeWatcher(state))
        return _Watch(options, files, target, context, parent).run()


@dataclass
class _Numbering:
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
        self._began_at = self._context.clock()
        self._admitted = False
        self._set_up_tokens = 0
        self._runs: Counter[str] = Counter()
        self._numbering: _Numbering | None = None
        self._reasons: dict[Verdict, str] = {}  # the first for each verdict
        self._has_passed = False
        self._failed_starts = 0  # in a row

    @property
    def _goes_on(self) -> bool:
        return not self._interrupts.reason and self._context.clock() < self._context.ends_at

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
            why = f" ({trouble})" if trouble else ""
            self._reasons["inconclusive"] = f"No run came to its end{why}. Watch for longer."
        verdict: Verdict = "fail" if "fail" in self._reasons else "inconclusive" if self._reasons else "pass"
        return Watched(verdict, dict(self._runs), self._parent, tuple(self._reasons.values()))

    def _note_failed_start(self, error: Exception) -> None:
        """Counts a run that could not begin. Such an outage leaves no rows, and no later pass may cover it up."""
        self._failed_starts += 1
        if self._failed_starts >= _OUTAGE_ATTEMPTS:
            # Before the first run, the watch may only have been started ahead of its target.
            is_outage = isinstance(error, Unreachable) and bool(self._runs)
            cause = f"No run could begin around {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC: {error}".removesuffix(".")
            advice = "Look at what the target, or this machine, logged then."
            self._reasons.setdefault("fail" if is_outage else "inconclusive", f"{cause}. {advice}")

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
        until = self._context.clock() + seconds
        while self._goes_on and self._context.clock() < until:
            self._context.state.budget_left_tokens = self._context.budget.room
            self._options.watcher.update("waiting", self._context.clock() - self._began_at, {}, 0, [])
            time.sleep(0.1)

    def _prepare(self) -> tuple[Prepared, TokenPlan]:
        options, context = self._options, self._context
        try:
            prepared = prepare(options, self._files, self._target)
        except ClusterError as error:
            if not self._admitted:
                raise
            options.watcher.say(f"Warning: this run reads no pods: {error}.")
            prepared = prepare(options, self._files, replace(self._target, kubernetes=None))
        prepared = prepared._replace(manifest=token_plan.as_period(prepared.manifest, context.options))
        prepared = self._runner.checked(prepared)
        manifest = prepared.manifest
        try:
            plan = token_plan.plan_tokens(manifest, context.options, long=token_plan.allows_long_probes(manifest))
        except InputError as error:
            if not self._admitted:
                raise
            options.watcher.say(f"Warning: no long probe is sent, since now {error}.")
            plan = token_plan.plan_tokens(manifest, context.options, long=False)
        if not self._admitted:
            lines = list(token_plan.describe_watch(manifest, context.options, plan))
            with self._interrupts.paused():
                self._runner.admit(prepared, lines)
            self._admitted = True
            for line in lines:
                options.watcher.say(line)
        context.budget.tokens = context.state.budget_tokens = plan.tokens_per_hour
        context.long_budget.tokens = plan.long_tokens_per_hour
        context.state.context_tokens = manifest.target.context_tokens
        context.budget.exhausted, self._set_up_tokens = False, plan.set_up_tokens
        scenario = replace(manifest.scenario, phases=[replace(manifest.scenario.phases[0], rate=plan.rate)])
        manifest = replace(manifest, scenario=scenario, max_total_tokens=plan.tokens_per_hour)
        return prepared._replace(manifest=manifest), plan

    def _one_run(self, prepared: Prepared, plan: TokenPlan) -> Summary:
        watcher, context = self._options.watcher, self._context
        if not self._numbering or max(self._numbering.next_index, self._numbering.next_serial) > _NEW_NONCE_AFTER:
            self._numbering = _Numbering(prepared.manifest.nonce, prepared.manifest.seed)
        numbering = self._numbering
        prepared = prepared._replace(manifest=replace(prepared.manifest, nonce=numbering.nonce, seed=numbering.seed))
        start = Start(prepared, context.budget, Timeline(prepared.manifest.scenario), numbering.next_serial)
        with self._runner.joined(prepared):
            try:
                self._runner.probe(start)
            finally:
                numbering.next_serial = start.next_serial
            with self._runner.hosted(), RunFolder.named_for(retention.NAME, self._parent) as folder:
                folder.create(start.prepared.manifest)
                summary = self._play(folder, start, plan, numbering)
        self._note_run(summary, folder.path)
        watcher.say(f"{summary.verdict.upper()}  {folder.path}: {outcomes_line(summary)}")
        retention.prune(self._parent, context.options.keep)
        return summary

    def _play(self, folder: RunFolder, start: Start, plan: TokenPlan, numbering: _Numbering) -> Summary:
        try:
            with self._runner.load(start, folder) as load:
                load.worker_pool.next_indices[0] = numbering.next_index
                try:
                    manifest = uvloop.run(load.run(WatchPeriod(load, self._context, plan).steps))
                finally:
                    numbering.next_serial = load.worker_pool.drivers[0].worker.outbox.next_serial
                    numbering.next_index += math.ceil(plan.rate * start.timeline.clock_s) + 1  # the most that were due
            return conclude(manifest, folder, self._options.watcher)
        except (InputError, OSError):
            if folder.holds_failure:  # no later pass may cover that up
                self._runs["fail"] += 1
                self._reasons.setdefault("fail", f"In {folder.path.name}: a failing finding was shown.")
            raise
