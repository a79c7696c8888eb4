"""Makes `await actor.method(...)` read as it does on the object itself, and tells a lost actor from a faulty one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import pyarrow as pa
from ray import exceptions

from firedamp.drive.protocols import WorkerLost

_GONE = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.LocalRayletDiedError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,  # a large answer waits on the actor's node until it is fetched
    exceptions.OutOfMemoryError,  # Ray ended it to save its node
    exceptions.WorkerCrashedError,
)


async def result_of(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except exceptions.RayTaskError:  # the actor's own, which also passes for the class of its cause
        raise
    except _GONE as error:
        if getattr(error, "actor_init_failed", False):
            raise
        raise WorkerLost from error


class ActorProxy:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def _reach(self) -> Any:
        return self._actor

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name.startswith("_"):  # as pickle asks before there is an actor
            raise AttributeError(name)

        async def call(*args: Any, **keywords: Any) -> Any:
            return await result_of(getattr(await self._reach(), name).remote(*map(packed, args), **keywords))

        return call


class LazyActorProxy(ActorProxy):
    """A proxy of an actor that takes time to make. The first call has it made, and all wait for that."""

    def __init__(self, make: Callable[[], Awaitable[Any]]) -> None:
        self._make = make
        self._making: asyncio.Future[Any] | None = None

    async def _reach(self) -> Any:
        if not self._making:
            self._making = asyncio.ensure_future(self._make())
            self._making.add_done_callback(lambda made: made.cancelled() or made.exception())  # its callers may be gone
        return self._making.result() if self._making.done() else await asyncio.shield(self._making)


class RowBatch:
    """Carries rows to another process, and unpickles as their table.

    Ray would rebuild that in Python, array by array, at ten times the cost.
    """

    def __init__(self, rows: pa.Table) -> None:
        self._rows = rows

    def __reduce__(self) -> tuple[Callable[[bytes], pa.Table], tuple[bytes]]:
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_stream(buffer, self._rows.schema) as writer:
            writer.write_table(self._rows)
        return _unpacked, (buffer.getvalue().to_pybytes(),)


def _unpacked(stream: bytes) -> pa.Table:
    return pa.ipc.open_stream(stream).read_all()


def packed(argument: object) -> object:
    return RowBatch(argument) if isinstance(argument, pa.Table) else argument
