"""The collector judges the drivers' rows and stores them. It counts a row only once that row is on disk.

It starts from whatever its folder holds, so the successor of one that was lost, or that of a resumed run, is no
different from the first.
"""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct, field
from msgspec.structs import replace

from firedamp.drive.answer_sample import AnswerSample, with_text_of
from firedamp.drive.budget import Budget
from firedamp.drive.protocols import Checkpoint
from firedamp.drive.uncompacted import InFlight, Results
from firedamp.drive.unstored import failing_rows
from firedamp.judge import floor
from firedamp.judge.checks.corrupt_output import CorruptOutput
from firedamp.judge.columns import Columns
from firedamp.judge.live import LiveCounts, LiveTally
from firedamp.judge.outcomes import Judged, judge, with_floor
from firedamp.judge.stats.contrast import Sample
from firedamp.judge.tally import Tally
from firedamp.judge.totals import BEFORE_FAULTS
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Calibration, Manifest
from firedamp.record.rows import SCHEMA, with_columns
from firedamp.record.store import Location
from firedamp.record.summary import Finding

COMMIT_EVERY_S = 1.0
PLAIN_COUNT_EVERY_S, _MOST_UNCOUNTED_ROWS = 3.0, 500  # counting a batch costs much the same whatever its size
COMPARE_EVERY_S = 10.0
PART_ROWS = 50_000
PART_BYTES = 64 << 20
PART_EVERY_S = 300.0
SEGMENT_BYTES = 64 << 20  # of arrivals; a backlog is stored in several


class Progress(Struct, frozen=True):
    outcomes: Counter[str]
    findings: list[Finding]  # those that are yet to be shown
    failing: list[str]  # the kinds of all findings of single rows that fail the run
    calibration: Calibration
    budget_spent: bool
    ordinary: tuple[int, int]  # of the scenario's requests within the limits: how many have ended, and were useful
    slowest_calm_s: float
    longest_useful_tokens: int
    own_code_share: float = 0.0  # of finished answers before the first fault
    live: LiveCounts = field(default_factory=Counter)
    has_failed: bool = False  # by a row, and in a way that no later calibration can withdraw
    has_failed_comparison: bool = False  # by a check that compares many rows
    is_unsettled: bool = False  # more answers might settle `corrupt_output`; known only when up to date


class Collector:
    def __init__(self, path: Location, manifest: Manifest, budget: Budget) -> None:
        self._folder = RunFolder(path)
        self._manifest = manifest
        self._budget = budget
        self._inbox: deque[tuple[pa.Table, Checkpoint | None]] = deque()
        self._storing: list[pa.Table] = []  # taken from the inbox, and not yet counted
        self._uncounted: list[Judged] = []  # stored results, none with a finding
        self._counted_at = 0.0
        self._checkpoints: dict[int, Checkpoint] = {}
        self._stored_checkpoints: dict[int, Checkpoint] = {}
        self._in_flight = InFlight(SCHEMA.empty_table())
        self._results = Results(PART_ROWS, PART_BYTES)
        self._part_began_at = time.monotonic()
        self._new_results: deque[pa.Table] | None = None  # the storing thread adds to it
        self._segment = 0
        self._tally = Tally()
        self._live = LiveTally()
        self._sample = AnswerSample()
        self._lasting: list[Finding] = []
        self._compared_at = 0.0
        self._closing = asyncio.Event()
        self._committing = asyncio.Lock()
        self._failure: Exception | None = None

    async def start(self) -> None:
        parts, tail = await asyncio.to_thread(lambda: (self._folder.compacted(), self._folder.tail()))
        self._segment, is_intent = tail.last_segment, pc.field("ending") == "lost"
        self._in_flight, results = InFlight(tail.rows.filter(is_intent)), tail.rows.filter(~is_intent)
        if len(results):
            self._results.add(self._segment, results)
        self._checkpoints = msgspec.json.decode(tail.note or b"{}", type=dict[int, Checkpoint])
        self._stored_checkpoints = dict(self._checkpoints)
        self._committer = asyncio.create_task(self._keep_committing())
        # Rows are stored meanwhile, since those of several days take minutes to count again.
        self._recount = asyncio.create_task(self._count_stored(itertools.chain(parts, [results])))
        if not tail.last_segment:
            await self._recount

    async def _count_stored(self, parts: Iterator[pa.Table]) -> None:
        while (rows := await asyncio.to_thread(next, parts, None)) is not None:
            if len(rows):
                async with self._committing:
                    self._merge(*await asyncio.to_thread(self._counted_again, rows))

    def _counted_again(self, stored: pa.Table) -> tuple[Tally, LiveTally]:
        judged = judge(stored, self._manifest)
        self._sample.count_stored(Columns(judged.rows, self._manifest))
        return self._counted(judged)

    async def accept(self, rows: pa.Table | None, checkpoint: Checkpoint) -> int:
        """Ignores a driver that has been dismissed: its successor has accounted for whatever it may have sent."""
        known = self._checkpoints.get(checkpoint.worker, Checkpoint(checkpoint.worker))
        if rows is not None and checkpoint.generation >= known.generation and checkpoint.batch > known.batch:
            self._checkpoints[checkpoint.worker] = checkpoint
            self._inbox.append((rows, checkpoint))
        return self._stored_checkpoints.get(checkpoint.worker, Checkpoint(checkpoint.worker)).batch

    async def dismiss(self, worker: int) -> Checkpoint:
        """The share's requests in flight are lost. Returns the checkpoint from which its next driver starts."""
        known = self._checkpoints.get(worker, Checkpoint(worker))
        self._checkpoints[worker] = replace(known, generation=known.generation + 1)
        await self._commit()
        await self._mark_lost(self._in_flight.intents.filter(pc.field("worker") == worker), "its driver was lost")
        return self._checkpoints[worker]

    async def mark_all_lost(self) -> None:
        """Stores every request in flight as lost. A resumed run calls it first, since its earlier drivers are gone."""
        self._checkpoints = {}
        await self._mark_lost(self._in_flight.intents, "the run was killed")

    async def _mark_lost(self, intents: pa.Table, why: str) -> None:
        self._inbox.append((with_columns(intents, error=pa.repeat(why, len(intents))), None))
        await self._commit()

    async def spend(self, tokens: int) -> bool:
        return self._budget.spend(tokens)

    async def adopt(self, manifest: Manifest) -> None:
        """Judges from here on by a new calibration."""
        async with self._committing:
            if self._uncounted:  # by the manifest that judged them
                self._merge(*await asyncio.to_thread(self._count_deferred))
            self._manifest = manifest

    async def progress(self, shown: set[tuple[str, str]] | None = None, *, up_to_date: bool = False) -> Progress | None:
        """With `shown`, it also tells of findings of any other kind and severity. None while it counts again."""
        if self._failure:
            raise self._failure
        if not (up_to_date or self._recount.done()):
            return None
        await asyncio.shield(self._recount)
        if up_to_date:
            await self._commit()
            self._compare()
        failing = [kind for kind, severity in self._tally.findings if severity == "fail"]
        return Progress(
            self._tally.outcomes,
            [] if shown is None else self._findings(shown),
            failing,
            self._manifest.calibration,
            self._budget.exhausted,
            (self._tally.sums["ordinary"], self._tally.sums["ordinary_useful"]),
            self._tally.highest.get("calm_total_s", 0.0),
            round(self._tally.highest.get("useful_prompt_tokens", 0)),
            Sample(*(self._tally.recall["own codes", BEFORE_FAULTS, found] for found in (True, False))).rate,
            self._live.counts.copy(),
            bool(set(failing) - floor.withdrawable(self._manifest)),
            any(found.severity == "fail" for found in self._lasting),
            up_to_date and self._tally.as_run(self._manifest, []).check(CorruptOutput).is_unsettled(self._manifest),
        )

    def _findings(self, shown: set[tuple[str, str]]) -> list[Finding]:
        of_rows = self._tally.row_findings(self._manifest) if self._tally.findings.keys() - shown else []
        return [found for found in (*of_rows, *self._lasting) if (found.kind, found.severity) not in shown]

    async def salvage(self, shown: set[tuple[str, str]]) -> tuple[list[Finding], pa.Table]:
        """Returns the findings that are yet to be shown, and the failing rows in hand. It works after a failure too."""
        batches = [*self._storing, *(rows for rows, _ in self._inbox)]
        return self._findings(shown), await asyncio.to_thread(failing_rows, batches, self._manifest)

    async def new_results(self) -> pa.Table:
        """The results that were stored since the last call. None are kept for it before the first."""
        if self._new_results is None:
            self._new_results = deque()
        taken = [self._new_results.popleft() for _ in range(len(self._new_results))]
        return pa.concat_tables([SCHEMA.empty_table(), *taken])

    def _note_stored(self, segment: int, results: pa.Table) -> None:
        self._results.add(segment, results)
        if self._new_results is not None:
            self._new_results.append(results)

    async def close(self) -> Calibration:
        """Whatever is still an intent is stored as lost. Returns the calibration as the run has left it."""
        self._closing.set()
        await self._committer
        await self._commit()
        await self._recount
        async with self._committing:
            await asyncio.to_thread(self._write_last_part)
        await self._count_stored(iter([self._in_flight.intents]))
        return self._manifest.calibration

    def _write_last_part(self) -> None:
        self._folder.check_none_after(self._segment)
        self._note_stored(self._segment + 1, self._in_flight.intents)
        self._folder.write_part(self._segment + 1, self._results.rows)
        self._folder.drop_segments()

    async def _keep_committing(self) -> None:
        while not (self._closing.is_set() or self._failure):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), COMMIT_EVERY_S)
            await self._try_to_commit(may_defer=self._manifest.is_plain_load)

    async def _commit(self) -> None:
        await asyncio.shield(self._try_to_commit())  # a caller that is cancelled must not leave rows half stored
        if self._failure:
            raise self._failure

    async def _try_to_commit(self, *, may_defer: bool = False) -> None:
        """After one failure it stores nothing, since a later checkpoint would vouch for the rows that were dropped."""
        async with self._committing:
            if not self._failure:
                try:
                    await self._store_inbox()
                    if self._uncounted and not (
                        may_defer and time.monotonic() - self._counted_at < PLAIN_COUNT_EVERY_S
                    ):
                        self._merge(*await asyncio.to_thread(self._count_deferred))
                except Exception as error:  # kept for callers: asyncio prints that of a task which nobody awaits
                    self._failure = error

    async def _store_inbox(self) -> None:
        waiting, self._inbox, latest = self._inbox, deque(), dict(self._checkpoints)
        self._storing = [rows for rows, _ in waiting]
        while waiting:
            batches, checkpoints, size_bytes = [], dict(self._stored_checkpoints), 0
            while waiting and size_bytes < SEGMENT_BYTES:
                rows, checkpoint = waiting.popleft()
                batches.append(rows)
                checkpoints |= {checkpoint.worker: checkpoint} if checkpoint else {}
                size_bytes += rows.get_total_buffer_size()
            checkpoints = checkpoints if waiting else latest
            # In a thread, so that drivers in this process keep their timing while the disk is slow.
            if counted := await asyncio.to_thread(self._store, batches, checkpoints):
                self._merge(*counted)
            self._stored_checkpoints = checkpoints
            del self._storing[: len(batches)]

    def _merge(self, tally: Tally, live: LiveTally) -> None:
        self._tally.merge(tally)
        self._live.counts.update(live.counts)
        if time.monotonic() - self._compared_at >= COMPARE_EVERY_S:
            self._compare()

    def _compare(self) -> None:
        """Runs the run-level checks that may be repeated. What one of them has found stays."""
        self._compared_at = time.monotonic()
        known = {(found.kind, found.severity) for found in self._lasting}
        for found in self._tally.lasting_findings(self._manifest):
            if (found.kind, found.severity) not in known:
                self._lasting.append(found)
                self._live.counts["findings", found.kind, found.severity] = 1

    def _store(self, batches: list[pa.Table], checkpoints: dict[int, Checkpoint]) -> tuple[Tally, LiveTally] | None:
        manifest, arrived = self._manifest, pa.concat_tables(batches).combine_chunks()
        judged = judge(with_floor(arrived, manifest), manifest)
        rows = self._without_unwanted_text(judged.rows)
        # An intent says `lost` too, but gives no reason.
        results = rows.filter(pc.or_(pc.not_equal(arrived["ending"], "lost"), pc.is_valid(arrived["error"])))
        ended = results["number"].combine_chunks()
        intents = rows.filter(pc.invert(pc.is_in(rows["number"], ended)))
        self._in_flight.update(intents, ended)
        note = msgspec.json.encode(checkpoints)
        self._write_segment(pa.concat_tables([intents, results]), note)
        self._note_stored(self._segment, results)
        is_overdue = time.monotonic() - self._part_began_at > PART_EVERY_S
        with ThreadPoolExecutor(1) as beside:  # at the highest rates, one core can't do both
            is_due = is_overdue or self._results.are_due(len(self._in_flight))
            compacting = beside.submit(self._compact, note, wholly=is_overdue) if is_due else None
            self._uncounted.append(judged._replace(rows=results))
            has_findings = pc.sum(pc.list_value_length(results["findings"])).as_py()
            are_many = sum(len(each.rows) for each in self._uncounted) > _MOST_UNCOUNTED_ROWS
            counted = self._count_deferred() if has_findings or are_many else None
        if compacting:
            compacting.result()
        return counted

    def _count_deferred(self) -> tuple[Tally, LiveTally]:
        waiting, self._uncounted, self._counted_at = self._uncounted, [], time.monotonic()
        rows = pa.concat_tables(each.rows for each in waiting).combine_chunks()
        return self._counted(Judged(rows, sorted({name for each in waiting for name in each.crashed})))

    def _counted(self, results: Judged) -> tuple[Tally, LiveTally]:
        manifest, live = self._manifest, LiveTally()
        columns = Columns(results.rows, manifest)
        self._manifest = replace(manifest, calibration=floor.lowered(manifest.calibration, columns))
        live.count_settled(columns)
        return Tally.of(results, manifest), live

    def _without_unwanted_text(self, rows: pa.Table) -> pa.Table:
        no_text = pa.nulls(len(rows), pa.string())
        if self._manifest.keep_answers == "none":
            return with_columns(rows, answer=no_text, error=no_text)
        if self._manifest.keep_answers == "flagged":
            flagged = pc.list_value_length(rows["findings"]).to_numpy() > 0
            sampled = self._sample.first_wrong(Columns(rows, self._manifest))
            # Until the stored rows have been counted again, the sample's room is unknown.
            if self._recount.done() and not self._manifest.target.live:
                sampled |= self._sample.unproven(rows)
            return with_text_of(rows, flagged, sampled)
        return rows

    def _write_segment(self, rows: pa.Table, note: bytes) -> None:
        self._segment += 1
        self._folder.write_segment(self._segment, rows, note)

    def _compact(self, note: bytes, *, wholly: bool) -> None:
        self._folder.check_none_after(self._segment)
        # The intents move to a new segment first, since the old ones are about to go.
        self._write_segment(self._in_flight.intents, note)
        for last_segment, rows in self._results.parts(even_short=wholly):
            self._folder.write_part(last_segment, rows)
        self._part_began_at = time.monotonic()
