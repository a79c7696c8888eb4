"""What a driver is plugged into: sources on one side, a sink on the other, and the run's lease over both."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, TypeVar

import pyarrow as pa
from msgspec import Struct

if TYPE_CHECKING:
    from firedamp.drive.driver import Driver

T_co = TypeVar("T_co", covariant=True)

LEASE_S = 5.0


class Source(Protocol[T_co]):
    """Hands recipes to a driver as they fall due, and may react to their records. It is pickled to reach a worker."""

    async def play(self, driver: Driver) -> T_co: ...


class Sink(Protocol):
    async def accept(self, rows: pa.Table) -> None:
        """Takes intents and results. A request's later row replaces its earlier one."""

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
    overtime: bool = False  # a fault or an audit needs the load to go on past the scenario's end
    past_grace: list[str] = []  # the tenants whose revoked keys must be refused by now


class Stopped(Exception):
    """The driver takes no more recipes. It unwinds a source, and is no error."""
