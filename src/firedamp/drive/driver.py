"""Sends the recipes that sources hand it, and passes the records to a sink. It is plain asyncio: Ray only hosts it."""

import asyncio
import contextlib
import gc
import time
from collections import deque
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

import msgspec

from firedamp.drive.additions import NOTHING_MORE, Additions
from firedamp.drive.exchange import DriverContext, Exchange
from firedamp.drive.outbox import Outbox
from firedamp.drive.protocols import LEASE_S, Checkpoint, Lease, Sink, Status, Stopped
from firedamp.drive.reasoning import ReasoningBudget
from firedamp.drive.session_pool import SessionPool
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Ending, Recipe, Record, request_id
from firedamp.spec.keys import Keys
from firedamp.traffic.arrivals import Share
from firedamp.traffic.prompts import Prompts
from firedamp.traffic.recipes import Recipes
from firedamp.wire import open_files

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

MAX_IN_FLIGHT = 50_000
FLUSH_EVERY_S = 0.5
PLAIN_FLUSH_PERIODS = 2  # that a plain load waits between flushes, unless it has seen a leak
_LEASE_POLL_S = 0.25
_LEASES_REMEMBERED = 120  # no more, since two machines' clocks drift apart by seconds a day
_LEASE_LAPSED = "the driver's lease from the run had lapsed"


def _out_of_files() -> str:
    return (
        f"the limit of {open_files.limit():,} open files leaves room for {open_files.SOCKETS.size:,} requests in "
        "flight; raise it (ulimit -n), or lower the load on each driver"
    )


class Source(Protocol[T_co]):
    """Hands recipes to a driver as they fall due, and may react to their records. It is pickled to reach a worker."""

    async def play(self, driver: "Driver") -> T_co: ...


class Driver:
    def __init__(
        self,
        manifest: Manifest,
        keys: Keys,
        sink: Sink,
        share: Share,
        first_serial: int = 0,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Makes the driver of one share. `checkpoint` is that of the driver whose share it takes over."""
        self.manifest = manifest
        self.share = share
        self.recipes = Recipes(manifest)
        self._reasoning = {name: ReasoningBudget(each) for name, each in manifest.by_model().items()}
        self.keys = keys
        checkpoint = checkpoint or Checkpoint(share.worker)
        self.outbox = Outbox(sink, msgspec.structs.replace(checkpoint, next_serial=first_serial + share.worker))
        self._exchanges: dict[int, Exchange] = {}
        self._clients: set[asyncio.Task[None]] = set()
        self._playing: set[asyncio.Future[Any]] = set()
        self.sessions = SessionPool(self._note_failure)
        self.lease = Lease(0.0)
        self._lease_ends_at = 0.0
        self._clock_offsets_s: deque[float] = deque(maxlen=_LEASES_REMEMBERED)
        self._clock_offset_s = -float("inf")
        self._workload_sent = 0
        self._holds_a_leak = False  # in a row that would die with this process
        self.ordinary_served = 0  # of the scenario's requests, those that came back with their own code
        self.play_order = asyncio.Lock()  # for sources that are handed over early, and must play in that order
        self._stopping = asyncio.Event()
        self._closing = asyncio.Event()
        self._failure: BaseException | None = None

    # What the run calls

    async def start(self) -> None:
        open_files.set_quotas(len(self.manifest.target.nodes))
        self._context = DriverContext(self.manifest, self.keys)
        for client in self._context.clients.values():
            await client.__aenter__()
        gc.freeze()  # or each full collection walks all that was imported, and stalls the loop for tens of milliseconds
        self._context.stalls.start(asyncio.get_running_loop())
        self._flusher = asyncio.create_task(self._keep_flushing())
        self._flusher.add_done_callback(self._note_failure)

    async def renew(self, lease: Lease) -> Status:
        if self._failure:
            raise self._failure
        # The lease that travelled fastest tells the run's time best, and one that was held up has less left to run.
        self._clock_offsets_s.append(lease.clock_s - time.monotonic())
        self._clock_offset_s = max(self._clock_offsets_s)
        self.lease, self._lease_ends_at = lease, self.monotonic_at(lease.clock_s) + LEASE_S
        if lease.faults:
            for exchange in self._exchanges.values():
                exchange.meet(lease)
        outbox = self.outbox
        return Status(
            len(self._exchanges), outbox.unstored_rows, self._workload_sent, outbox.spent_tokens, outbox.held_back_s
        )

    async def redirect(self, sink: Sink) -> None:
        await self.outbox.redirect(sink)

    async def play(self, source: Source[T]) -> T | Stopped:
        """Plays a source and returns its result, which may be None, or a `Stopped` if the driver was stopped first."""
        playing = asyncio.ensure_future(source.play(self))
        self._playing.add(playing)
        playing.add_done_callback(self._playing.discard)
        stopping = asyncio.ensure_future(self._stopping.wait())
        try:
            await asyncio.wait([playing, stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopping.cancel()
            playing.cancel()
        await asyncio.wait([playing])
        return Stopped() if playing.cancelled() or isinstance(playing.exception(), Stopped) else playing.result()

    async def stop(self, *, hang_up: bool) -> None:
        self._stopping.set()
        self.sessions.keep(0)
        for client in self._clients:
            client.cancel()
        if hang_up:
            for exchange in self._exchanges.values():
                exchange.hang_up()

    async def drain(self) -> None:
        """Waits for every request in flight and its follow-ups, and for the sink to have their records."""
        while self._exchanges or self._clients:
            await asyncio.wait([*(exchange.done for exchange in self._exchanges.values()), *self._clients])
        await self.outbox.deliver()

    async def close(self) -> None:
        await self.stop(hang_up=True)
        self._closing.set()
        try:
            await self._flusher
            await self.drain()
        finally:
            self._context.stalls.stop()
            gc.unfreeze()
            for client in self._context.clients.values():
                await client.__aexit__(None, None, None)

    # What sources call

    @property
    def leased(self) -> bool:
        return time.monotonic() < self._lease_ends_at

    @property
    def prompts(self) -> Prompts:
        return self._context.bodies.prompts

    async def until_leased(self) -> None:
        while not self.leased:
            await asyncio.sleep(_LEASE_POLL_S)

    def monotonic_at(self, clock_s: float) -> float:
        """Converts a time on the run's clock to this process's monotonic clock."""
        return clock_s - self._clock_offset_s

    def follow(self, client: Coroutine[object, object, None]) -> None:
        """Runs a client that may outlive its phase, with retries or turns still to send."""
        task = asyncio.create_task(client)
        self._clients.add(task)
        task.add_done_callback(self._clients.discard)
        task.add_done_callback(self._note_failure)

    def break_off(self) -> None:
        """Ends every other source, and hangs up on their requests. Later sources can still be played."""
        for playing in self._playing - {asyncio.current_task()}:
            playing.cancel()
        for exchange in self._exchanges.values():
            exchange.hang_up()

    def serial(self) -> int:
        """Returns a serial number for a request outside the workload, which no other driver gives."""
        self.outbox.next_serial += self.share.workers
        return self.outbox.next_serial - self.share.workers

    def launch(self, recipe: Recipe, due_at: float | None = None, additions: Additions = NOTHING_MORE) -> Exchange:
        """Starts a request and returns at once. `due_at` is on this process's monotonic clock."""
        if self._stopping.is_set():
            raise Stopped
        recipe = self._context.padding[recipe.model].fitted(self._reasoning[recipe.model].grown(recipe))
        record = self._new_record(recipe, time.monotonic())
        exchange = self._exchanges[record.number] = Exchange(record, self._context, additions)
        exchange.meet(self.lease)
        exchange.done = asyncio.create_task(self._run_exchange(exchange, due_at))
        exchange.done.add_done_callback(self._note_failure)
        return exchange

    def should_ask_again(self, sent: Recipe, record: Record) -> bool:
        """Whether reasoning used a request's budget up, and another would be given more."""
        return self._reasoning[sent.model].should_ask_again(sent, record)

    def record_missed(self, recipe: Recipe, due_at: float, ending: Ending) -> None:
        """Gives a row to a request that was due while its share had no driver, or none that answered."""
        record = self._new_record(recipe, due_at)
        record.ending, record.error = ending, "its driver was lost"

    def _new_record(self, recipe: Recipe, at: float) -> Record:
        deadline_s = self.manifest.scenario.deadline.seconds(recipe.prompt_tokens, recipe.output_tokens)
        record = Record(
            **msgspec.structs.asdict(recipe),
            request_id=request_id(recipe.number),
            worker=self.share.worker,
            calm_period=self.lease.calm_period,
            credential_refused_before=recipe.credential in self.outbox.refused_credentials,
            in_grace=recipe.credential == "revoked" and recipe.tenant not in self.lease.past_grace,
            sent_s=at + self._clock_offset_s,
            deadline_s=min(deadline_s, recipe.patience_s or deadline_s),
        )
        self.outbox.put(record)
        self._workload_sent += recipe.phase is not None and recipe.turn == recipe.attempt == 1
        return record

    async def send(self, recipe: Recipe) -> Record:
        """Sends a request that has no due time, and waits for its record. It outlives a source that is cancelled."""
        await self.until_leased()
        return await asyncio.shield(self.launch(recipe).done)

    async def _run_exchange(self, exchange: Exchange, due_at: float | None) -> Record:
        record = exchange.record
        try:
            if not self.leased:
                record.ending, record.error = "unsent", _LEASE_LAPSED
            elif len(self._exchanges) > MAX_IN_FLIGHT:
                record.ending, record.error = "unsent", f"the driver had {MAX_IN_FLIGHT:,} requests in flight"
            elif not open_files.SOCKETS.take(exchange):
                record.ending, record.error = "unsent", _out_of_files()
            elif self.outbox.is_full and due_at is not None:
                record.ending, record.error = "unsent", "the collector had fallen behind"
            elif self.manifest.max_total_tokens and not await self.outbox.spend(self._most_tokens(record)):
                record.ending, record.error = "unsent", "the token budget was spent"
                self._stopping.set()
            elif not self.leased:  # the budget's answer may come when a partition heals
                record.ending, record.error = "unsent", _LEASE_LAPSED
            else:
                record.neighbours = len(self._exchanges) - 1
                await exchange.run(due_at)
                record.neighbours = max(record.neighbours, len(self._exchanges) - 1)
            is_served = (
                bool(record.finish_reason and not record.refusal) if self.manifest.load_only else record.own_code
            )
            self.ordinary_served += record.phase is not None and is_served
            if record.refusal == "credentials" and record.credential not in ("own", "expired"):
                self.outbox.refused_credentials |= {record.credential}
        finally:
            open_files.SOCKETS.release(exchange)
            if record.ending == "lost":  # with no reason, it would be a second intent
                record.error = "its driver failed"
            self.outbox.put_result(record)
            self._holds_a_leak |= any(not mark.in_prompt for mark in record.marks)
            del self._exchanges[record.number]
        return record

    def _most_tokens(self, recipe: Recipe) -> int:
        return round(recipe.prompt_tokens * (1 + self.manifest.costs.error_share)) + recipe.output_tokens

    async def _keep_flushing(self) -> None:
        periods = PLAIN_FLUSH_PERIODS if self.manifest.is_plain_load else 1
        while not self._closing.is_set():
            for _ in range(periods):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), FLUSH_EVERY_S)
                if self._holds_a_leak or self._closing.is_set():
                    break
            self._holds_a_leak = False
            await self.outbox.flush()

    def _note_failure(self, task: asyncio.Task[object]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, ExceptionGroup):  # of a session's subagents
            error = error.split(Stopped)[1]
        if error and not isinstance(error, Stopped):
            self._failure = error
            self._stopping.set()
