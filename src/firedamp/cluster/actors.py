"""Hosts the plain Driver and Collector classes as Ray actors."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from firedamp.drive.collector import Collector
from firedamp.drive.driver import Driver
from firedamp.drive.hosts import Host
from firedamp.drive.seams import Gone

# A driver may have a call under way for each request that asks the budget.
_MAX_CALLS = 100_000


class _StandIn:
    """Makes `await actor.method(...)` read as it does on the object itself."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name.startswith("_") or name == "actor":  # as pickle asks before there is an actor
            raise AttributeError(name)

        async def call(*args: Any, **keywords: Any) -> Any:
            try:
                return await getattr(self.actor, name).remote(*args, **keywords)
            except RayActorError as error:
                raise Gone from error

        return call


@contextmanager
def actor_host() -> Iterator[Host]:
    actors = []

    def maker(kind: type, strategy: Any) -> Callable[..., Any]:
        def make(*args: Any) -> _StandIn:
            remote: Any = ray.remote(kind)
            actors.append(
                remote.options(num_cpus=0, max_concurrency=_MAX_CALLS, scheduling_strategy=strategy).remote(*args)
            )
            return _StandIn(actors[-1])

        return make

    def discard(stand_in: _StandIn, *, silent: bool) -> None:
        ray.kill(stand_in.actor)

    # The run folder is on this node's disk.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    try:
        yield Host(maker(Collector, here), maker(Driver, "SPREAD"), discard)
    finally:
        for actor in actors:
            ray.kill(actor)
