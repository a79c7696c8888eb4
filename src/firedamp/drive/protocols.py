"""Defines what a driver works with: its sink, and its lease from the run."""

import math
from typing import NamedTuple, Protocol

import pyarrow as pa
from msgspec import Struct

LEASE_S = 5.0


class Checkpoint(Struct, frozen=True):
    """How far one share of the load has come. It travels with each batch of rows, and is stored with them.

    So whichever of driver and collector is lost, its successor knows which requests have a row and which have none.
    """

    worker: int
    generation: int = 0  # how many drivers the share has had before this one
    batch: int = 0
    next_serial: int = 0
    reached: dict[int, int] = {}  # by phase: each index of the share below this has a row
    allowed: dict[int, int] = {}  # by phase: a closed loop sends no index from this on until a later checkpoint arrives
    refused_credentials: frozenset[str] = frozenset()  # the kinds of bad key that the target has turned away


class Handover(Struct, frozen=True):
    """What a source must know to carry on where another driver left off. Times are on the run's clock."""

    reached: dict[int, int] = {}
    allowed: dict[int, int] = {}
    leased_until_s: float = -math.inf  # that driver may have sent what was due before this
    until_s: float = -math.inf  # and nobody sent what was due from then to this


class Status(NamedTuple):
    """A driver's counts, with which it answers each lease."""

    in_flight: int = 0
    unstored_rows: int = 0
    sent: int = 0  # of the scenario's requests, how many it has begun
    spent_tokens: int = 0
    held_back_s: float = 0.0  # for how long in all it has waited for the collector


class Sink(Protocol):
    async def accept(self, rows: pa.Table | None, checkpoint: Checkpoint) -> int:
        """Takes intents and results, and returns the last of this share's batches that is safely stored.

        A request's later row replaces its earlier one. A batch that is sent twice is taken once.
        """

    async def spend(self, tokens: int) -> bool:
        """Whether the run's token budget has room for one more request."""


class Lease(Struct, frozen=True):
    """The run's permission to send for LEASE_S more, with what a driver must know of the run.

    Clocks of different machines are never compared: the run says what time it is, and which faults are under way.
    """

    clock_s: float
    faults: list[str] = []
    node_fault: bool = False
    excused_s: float = 0.0  # how much longer deadlines stand still for requests that meet these faults
    calm_period: int = 0
    needs_more_load: bool = False  # a fault or an audit needs the load to go on past the scenario's end
    past_grace: list[str] = []  # the tenants whose revoked keys must be refused by now
    zero_unix_s: float | None = None  # when the run's clock read zero, by the calendar of the run's machine


class Stopped(Exception):
    """Raised to unwind a source once the driver takes no more recipes. It is no error."""


class WorkerLost(Exception):
    """The process that hosted a driver or the collector has died, or can't be reached."""


class TesterOverloaded(Exception):
    """The tester can't go on. The message says why, as the reason why the run was cut short."""
