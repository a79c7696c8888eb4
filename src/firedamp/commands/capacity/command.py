"""Takes a capacity search through its steps, each of which is an ordinary run.

They share one nonce, and each takes up the request numbers where the last left off. So no prompt is sent twice, and
text that one step left behind is still known for ours when it turns up in the next.
"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import uvloop
from msgspec.structs import replace

from firedamp.cluster.hosting import check_reachable
from firedamp.commands import conclusion
from firedamp.commands.capacity import step_plan
from firedamp.commands.capacity.step import CapacityStep
from firedamp.commands.monitoring import observed
from firedamp.commands.plan import describe
from firedamp.drive.budget import Budget
from firedamp.drive.timeline import Timeline
from firedamp.judge import floor
from firedamp.judge.capacity.conclusion import conclude
from firedamp.judge.capacity.search import next_rate
from firedamp.judge.capacity.step_result import StepResult
from firedamp.judge.columns import Columns
from firedamp.record.capacity import Capacity, SearchHistory
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest
from firedamp.record.search_folder import SearchFolder, step_name
from firedamp.record.store import Location, describe_os_error
from firedamp.record.unfinished import Unfinished
from firedamp.report.stored import capacity_of_rows, step_result, write_search
from firedamp.report.terminal.result import step_line
from firedamp.report.words import objectives
from firedamp.runner.options import Options
from firedamp.runner.preparation import Prepared, prepare, read_files
from firedamp.runner.resume_point import read_resume_point
from firedamp.runner.runner import Runner, Start
from firedamp.runner.targets import open_target
from firedamp.spec.command_options import Search
from firedamp.spec.errors import InputError
from firedamp.spec.text import seconds


class CapacityResult(NamedTuple):
    capacity: Capacity
    folder: Location


def find_capacity(options: Options, search: Search) -> CapacityResult:
    files = read_files(options)
    folder = SearchFolder(options.out or RunFolder.named_for("capacity").path)
    folder.check_free()
    check_reachable(options.ray)
    with observed(options) as options, open_target(options) as target:
        stated = prepare(options, files, target)
        search = step_plan.resolved(search, stated.manifest)
        assert search.first_rate
        prepared = stated._replace(manifest=step_plan.shaped(stated.manifest, search))
        runner = Runner(options)
        prepared = runner.checked(step_plan.at_rate(prepared, search, search.first_rate, 0))
        runner.admit(prepared, _described(prepared, search))
        options.watcher.say(f"Objectives: {objectives(prepared.manifest.scenario.objectives)}")
        history = SearchHistory(search=search, left_out=list(step_plan.left_out(stated.manifest)))
        with runner.interrupts, runner.joined(prepared):
            return CapacityResult(_Searcher(runner, prepared, folder, history).run(), folder.path)


def _described(prepared: Prepared, search: Search) -> Iterator[str]:
    longest = seconds(search.max_steps * (prepared.manifest.scenario.duration_s or 0))
    first, most = search.load(search.first_rate or 0), search.load(search.max_rate)
    yield (
        f"A capacity search overloads the target on purpose. The {search.flag} doubles from {first} until a step "
        f"misses, up to {most} (--max-{search.flag}), and tokens and cost grow with it. There are at most "
        f"{search.max_steps} steps, with {longest} of load in all."
    )
    if search.unit == "users":
        yield "Users stay on until each step's last answers have ended, which may double that."
    if prepared.manifest.plan:
        yield "The faults are injected anew for each step, held until it has drained, and then undone."
    yield "The first step:"
    yield from describe(prepared.manifest, prepared.trace, with_rounds=False)


class _Searcher:
    def __init__(self, runner: Runner, prepared: Prepared, folder: SearchFolder, history: SearchHistory) -> None:
        self._runner, self._options = runner, runner.options
        self._prepared = prepared  # for the next step
        self._folder = folder
        self._history = history
        self._results: list[StepResult] = []
        self._next_serial = self._next_index = self._spent_tokens = 0

    def _start(self) -> Start:
        budget = Budget(self._options.max_total_tokens)
        budget.spent = self._spent_tokens
        return Start(self._prepared, budget, Timeline(self._prepared.manifest.scenario), self._next_serial)

    def run(self) -> Capacity:
        search, start = self._history.search, self._start()
        self._runner.probe(start)
        start.prepared, self._next_serial = step_plan.free_unless_checked(start.prepared), start.next_serial
        with self._runner.hosted():
            self._folder.create()
            stopped = self._step(start)
            while not stopped and (rate := next_rate([result.step for result in self._results], search)):
                if stopped := self._runner.interrupts.reason:
                    break
                self._prepared = step_plan.at_rate(self._prepared, search, rate, len(self._results))
                stopped = self._step(self._start())
        capacity = conclude(self._results, replace(self._history, stopped=stopped))
        write_search(self._folder, capacity)
        return capacity

    def _step(self, start: Start) -> str | None:
        """Returns why it was cut short, if it was."""
        with self._folder.step(step_name(len(self._results))) as folder:
            try:
                return self._step_in(folder, start)
            except Unfinished as error:  # a step's verdict is not the search's
                result, failed = None, error.failed or folder.holds_failure
                with suppress(OSError, InputError):
                    result = capacity_of_rows(self._folder) if error.result else None
                raise Unfinished(str(error), self._folder.path, result, failed=failed) from None

    def _step_in(self, folder: RunFolder, start: Start) -> str | None:
        options, results, name = self._options, self._results, folder.path.name
        with self._runner.hosted():
            folder.create(start.prepared.manifest)
            self._history = replace(self._history, steps=[*self._history.steps, name])
            self._folder.write(conclude(results, self._history) if results else self._history)
            with self._runner.load(start, folder) as load:
                may_stop = not any(r.step.stopped_early and r.step.fate == "unclear" for r in results)
                step = CapacityStep(load, first_index=self._next_index, is_first=not results, may_stop_early=may_stop)
                manifest = uvloop.run(load.run(step.steps))
        parts: list[Columns] = []
        summary = conclusion.conclude(manifest, folder, options.watcher, parts.append)
        if step.stopped_early:
            self._history = replace(self._history, stopped_early=[*self._history.stopped_early, name])
        try:
            results.append(step_result(folder, summary, parts, stopped_early=step.stopped_early))
            self._carry_over(manifest, folder)
        except (InputError, OSError) as error:
            words = describe_os_error(error) if isinstance(error, OSError) else str(error)
            raise Unfinished(words, folder.path, summary) from None
        options.watcher.say(step_line(results[-1].step))
        return manifest.stopped

    def _carry_over(self, manifest: Manifest, folder: RunFolder) -> None:
        resume_point = read_resume_point(folder, manifest)
        self._next_index = max(self._next_index, resume_point.next_index)
        self._next_serial = max(self._next_serial, resume_point.next_serial)
        self._spent_tokens += resume_point.spent_tokens
        calibrated = manifest.floor == "calibrated" and floor.succeeded(manifest.calibration)
        following = replace(manifest, started_at=datetime.now(UTC), reuse_audits=[], gaps=[], held_back_s=0.0)
        following = replace(following, scenario=replace(following.scenario, experiments=[]))
        self._prepared = self._prepared._replace(
            manifest=replace(following, floor="saved") if calibrated else following
        )
