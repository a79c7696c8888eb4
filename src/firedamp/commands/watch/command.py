"""`watch`: one gentle run after another on a live target, through its outages, within an hourly budget."""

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
from firedamp.commands import run
from firedamp.commands.monitoring import observed
from firedamp.commands.watch import retention, token_plan
from firedamp.commands.watch.node_watcher import NodeWatcher
from firedamp.commands.watch.period import WatchContext, WatchLoad
from firedamp.commands.watch.token_plan import Shares
from firedamp.drive.hosts import Host
from firedamp.drive.timeline import Timeline
from firedamp.record.folder import RunFolder
from firedamp.record.rows import to_table
from firedamp.record.store import Location
from firedamp.record.summary import EXIT_STATUS, Summary, Verdict
from firedamp.report.monitoring.watch_metrics import WatchState
from firedamp.report.terminal.run import outcomes_line
from firedamp.runner.first_probes import Prober
from firedamp.runner.interrupts import Interrupts
from firedamp.runner.options import Options
from firedamp.runner.preparation import Files, Prepared, prepare, read_files
from firedamp.runner.targets import open_target
from firedamp.spec.errors import InputError, Unreachable
from firedamp.spec.target import Target
from firedamp.spec.watch_options import WatchOptions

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
        post = WatchContext(
            watch_options, time.monotonic() + (watch_options.duration_s or math.inf), state, NodeWatcher(state)
        )
        return _Watch(options, files, target, post, parent).run()


@dataclass
class _Marks:
    """Each run takes up the last one's nonce and numbers, so that text which that one left is still known for ours."""

    nonce: str
    seed: int
    next_serial: int = 0
    next_index: int = 0


class _Watch:
    def __init__(self, options: Options, files: Files, target: Target, post: WatchContext, parent: Location) -> None:
        self._options, self._files, self._target, self._post, self._parent = options, files, target, post, parent
        self._interrupts = Interrupts()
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
        return not self._interrupts.reason and time.monotonic() < self._post.ends_at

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
                        self._post.state.up = self._post.state.up | {"target": False}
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
                while self._goes_on and self._post.budget.room < self._set_up_tokens:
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
            self._post.state.budget_left_tokens = self._post.budget.room
            self._options.watcher.update("waiting", time.monotonic() - self._began_at, {}, 0, [])
            time.sleep(0.1)

    def _prepare(self) -> tuple[Prepared, Shares]:
        options, post = self._options, self._post
        try:
            prepared = prepare(options, self._files, self._target)
        except ClusterError as error:
            if not self._admitted:
                raise
            options.watcher.say(f"Warning: this run reads no pods: {error}.")
            prepared = prepare(options, self._files, replace(self._target, kubernetes=None))
        prepared = run.checked(
            prepared._replace(manifest=token_plan.as_round(prepared.manifest, post.watch_options)), options
        )
        manifest = prepared.manifest
        try:
            shares = token_plan.share_out(manifest, post.watch_options, long=token_plan.allows_long_probes(manifest))
        except InputError as error:
            if not self._admitted:
                raise
            options.watcher.say(f"Warning: no long probe is sent, since now {error}.")
            shares = token_plan.share_out(manifest, post.watch_options, long=False)
        if not self._admitted:
            lines = list(token_plan.describe_watch(manifest, post.watch_options, shares))
            with self._interrupts.paused():
                run.admit(prepared, options, lines)
            self._admitted = True
            for line in lines:
                options.watcher.say(line)
        post.budget.tokens = post.state.budget_tokens = shares.tokens_per_hour
        post.long_budget.tokens, post.state.context_tokens = shares.long_tokens_per_hour, manifest.target.context_tokens
        post.budget.exhausted, self._set_up_tokens = False, shares.set_up_tokens
        scenario = replace(manifest.scenario, phases=[replace(manifest.scenario.phases[0], rate=shares.rate)])
        return prepared._replace(
            manifest=replace(manifest, scenario=scenario, max_total_tokens=shares.tokens_per_hour)
        ), shares

    def _one_run(self, prepared: Prepared, shares: Shares) -> Summary:
        watcher, post, timeline = self._options.watcher, self._post, Timeline(prepared.manifest.scenario)
        watcher.update("probing", 0, {}, 0, [])
        if not self._marks or max(self._marks.next_index, self._marks.next_serial) > _NEW_MARKS_AFTER:
            self._marks = _Marks(prepared.manifest.nonce, prepared.manifest.seed)
        marks = self._marks
        prepared = prepared._replace(manifest=replace(prepared.manifest, nonce=marks.nonce, seed=marks.seed))
        prober = Prober(prepared, post.budget, timeline, marks.next_serial)
        try:
            prepared = prepared._replace(manifest=uvloop.run(prober.run(self._interrupts)))
        finally:
            marks.next_serial = prober.next_serial
        with RunFolder.named_for(retention.NAME, self._parent) as folder:
            folder.create(prepared.manifest)
            summary = self._load(folder, prepared, shares, prober, timeline)
        self._note_run(summary, folder.path)
        watcher.say(f"{summary.verdict.upper()}  {folder.path}: {outcomes_line(summary)}")
        retention.prune(self._parent, post.watch_options.keep)
        return summary

    def _load(
        self, folder: RunFolder, prepared: Prepared, shares: Shares, prober: Prober, timeline: Timeline
    ) -> Summary:
        watcher, post, marks = self._options.watcher, self._post, self._marks
        assert marks
        worker_pool = run.new_worker_pool(Host(), prepared, folder, post.budget, timeline, 1, prober.next_serial)
        worker_pool.next_indices[0] = marks.next_index
        load = WatchLoad(worker_pool, folder, watcher, self._interrupts, prepared, post, shares)
        try:
            return run.conclude(uvloop.run(load.run(to_table(prober.records))), folder, watcher)
        except (InputError, OSError):
            if folder.holds_failure:  # no later pass may cover that up
                self._runs["fail"] += 1
                self._reasons.setdefault("fail", f"In {folder.path.name}: a failing finding was shown.")
            raise
        finally:
            marks.next_serial = worker_pool.drivers[0].worker.outbox.next_serial
            marks.next_index += math.ceil(shares.rate * timeline.clock_s) + 1  # the most that can have been due
