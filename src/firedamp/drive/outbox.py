"""Sends a driver's rows to the collector, and keeps each batch until it is stored, so none dies with a collector.

That is also the back-pressure. A driver that holds MOST_UNSTORED_ROWS sends nothing more, and one whose rows stay
unstored for UNSTORED_FOR_S, or pile up to twice that number, ends the run.
"""

import asyncio
import contextlib
import time
from collections import deque
from typing import NamedTuple

import pyarrow as pa
from msgspec.structs import replace

from firedamp.drive.protocols import Checkpoint, Sink, TesterOverloaded, WorkerLost
from firedamp.record.rows import Record, to_table

MOST_UNSTORED_ROWS = 100_000
UNSTORED_FOR_S = 120.0
_AHEAD_S = 2.0  # of a closed loop's requests are reserved in advance
_NOTICEABLE_S = 0.1
_RETRY_S = 0.1
_PACKED_AT_ONCE = 64  # results; each takes some 20 µs, for which no stream is read


class _Batch(NamedTuple):
    rows: pa.Table
    checkpoint: Checkpoint
    made_at: float


class Outbox:
    def __init__(self, sink: Sink, checkpoint: Checkpoint) -> None:
        self._sink = sink
        self._checkpoint = checkpoint  # of the latest batch
        self.next_serial = checkpoint.next_serial
        self.reached = dict(checkpoint.reached)
        self.refused_credentials = checkpoint.refused_credentials
        self._records: dict[int, Record] = {}
        self._results: list[Record] = []
        self._packed: list[pa.Table] = []  # results for the next batch
        self._unstored: deque[_Batch] = deque()
        self._unstored_rows = 0
        self._acknowledged = checkpoint  # the latest that this sink has
        self._concurrency: dict[int, int] = {}  # by phase: a closed loop's concurrency
        self._wanted: dict[int, int] = {}
        self._packed_at = time.monotonic()
        self._flushing = asyncio.Lock()
        self._waiting = asyncio.Lock()
        self.held_back_s = 0.0
        self.spent_tokens = 0

    def put(self, record: Record) -> None:
        """Queues a record, to be packed as it stands at the next flush: set its ending only after its last wait."""
        self._records[record.number] = record

    def put_result(self, record: Record) -> None:
        """Queues a record that will not change again, in place of its intent if that still waits."""
        self._records.pop(record.number, None)
        self._results.append(record)
        if len(self._results) >= _PACKED_AT_ONCE:
            self._packed.append(to_table(self._results))
            self._results = []

    def reach(self, stream: int, index: int) -> None:
        self.reached[stream] = max(index + 1, self.reached.get(stream, 0))

    @property
    def unstored_rows(self) -> int:
        return self._unstored_rows + self._waiting_rows

    @property
    def _waiting_rows(self) -> int:
        return len(self._records) + len(self._results) + _PACKED_AT_ONCE * len(self._packed)

    def _waiting_table(self) -> pa.Table:
        rest = to_table([*self._results, *self._records.values()])
        return pa.concat_tables([*self._packed, rest]).combine_chunks() if self._packed else rest

    def unstored(self) -> list[pa.Table]:
        """Returns every row that is not known to be stored."""
        return [*(batch.rows for batch in self._unstored), self._waiting_table()]

    @property
    def is_full(self) -> bool:
        return self.unstored_rows > MOST_UNSTORED_ROWS

    def allows(self, phase: int, index: int) -> bool:
        return index < self._acknowledged.allowed.get(phase, 0) and not self.is_full

    async def until_allowed(self, phase: int, index: int, concurrency: int) -> None:
        """Waits until the collector knows that this closed-loop index may be sent, which no successor could infer."""
        async with self._waiting:
            began_at, self._concurrency[phase] = time.monotonic(), concurrency
            self._wanted[phase] = max(index, self._wanted.get(phase, 0))
            while not self.allows(phase, index):
                await self.flush()
                await asyncio.sleep(0 if self.allows(phase, index) else _RETRY_S)
            waited_s = time.monotonic() - began_at
            self.held_back_s += waited_s if waited_s > _NOTICEABLE_S else 0.0

    async def spend(self, tokens: int) -> bool:
        while True:
            with contextlib.suppress(WorkerLost):
                granted = await self._sink.spend(tokens)
                self.spent_tokens += tokens * granted
                return granted
            await asyncio.sleep(_RETRY_S)

    async def redirect(self, sink: Sink) -> None:
        async with self._flushing:
            self._sink, self._acknowledged = sink, replace(self._acknowledged, batch=0)
        await self.flush()

    async def deliver(self) -> None:
        """Returns once a collector has every row, which may be its successor."""
        while not await self.flush():
            await asyncio.sleep(_RETRY_S)

    async def flush(self) -> bool:
        """Sends the waiting rows, and returns whether the collector has them all."""
        async with self._flushing:  # an intent must not overtake its result
            self._pack()
            try:
                async with asyncio.timeout(UNSTORED_FOR_S):
                    await self._send()
            except TimeoutError:
                raise TesterOverloaded(f"the collector did not answer for {UNSTORED_FOR_S:.0f} s") from None
            except WorkerLost:
                self._check_backlog()
                return False
            self._check_backlog()
            return True

    def _pack(self) -> None:
        now, last = time.monotonic(), self._checkpoint
        is_allowed = all(index < last.allowed.get(phase, 0) for phase, index in self._wanted.items())
        if is_allowed and not self._waiting_rows:
            return
        allowed = dict(last.allowed)
        for phase, concurrency in self._concurrency.items():
            reached = self.reached.get(phase, 0)
            pace = (reached - last.reached.get(phase, reached)) / max(now - self._packed_at, _NOTICEABLE_S)
            ahead = max(reached, self._wanted[phase]) + concurrency + round(pace * _AHEAD_S)
            allowed[phase] = max(allowed.get(phase, 0), ahead)
        self._checkpoint = replace(
            last,
            batch=last.batch + 1,
            next_serial=self.next_serial,
            reached=dict(self.reached),
            allowed=allowed,
            refused_credentials=self.refused_credentials,
        )
        rows, self._packed_at = self._waiting_table(), now
        self._records, self._results, self._packed = {}, [], []
        self._unstored.append(_Batch(rows, self._checkpoint, now))
        self._unstored_rows += len(rows)

    async def _send(self) -> None:
        if not self._unstored:
            return
        stored = None
        for batch in [batch for batch in self._unstored if batch.checkpoint.batch > self._acknowledged.batch]:
            stored, self._acknowledged = await self._sink.accept(batch.rows, batch.checkpoint), batch.checkpoint
        if stored is None:
            stored = await self._sink.accept(None, self._checkpoint)
        while self._unstored and self._unstored[0].checkpoint.batch <= stored:
            self._unstored_rows -= len(self._unstored.popleft().rows)

    def _check_backlog(self) -> None:
        waited_s = time.monotonic() - self._unstored[0].made_at if self._unstored else 0.0
        if self.unstored_rows > 2 * MOST_UNSTORED_ROWS or waited_s > UNSTORED_FOR_S:
            raise TesterOverloaded(
                f"the collector fell behind, leaving {self.unstored_rows:,} rows unstored for {waited_s:.0f} s"
            )
