"""Hosts the plain Driver and Collector classes as Ray actors."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray

from firedamp.cluster import key_relay
from firedamp.cluster.actor_proxy import ActorProxy, LazyActorProxy, result_of
from firedamp.cluster.nodes import Node, Nodes
from firedamp.drive import collector, driver
from firedamp.drive.key_refresher import Refresher
from firedamp.drive.protocols import WorkerLost
from firedamp.record.manifest import Manifest
from firedamp.spec.keys import Keys
from firedamp.spec.plugin_loader import Plugin, load_copies, loaded

# A driver may have a call under way for each request that asks the budget.
_MAX_CALLS = 100_000
_RETRY_S = 1.0


class _LoadsPlugins:
    async def load_plugins(self, plugins: list[Plugin]) -> None:
        """Loads the run's plug-ins before any other call, whose arguments may hold a plug-in's own types."""
        load_copies(plugins)


async def _send_plugins(actor: Any) -> None:
    if plugins := loaded():
        await result_of(actor.load_plugins.remote(plugins))


class Driver(driver.Driver, _LoadsPlugins):
    """A driver that gets its arguments in a call. Ray's head keeps those of a constructor, in Redis if it has one."""

    def __init__(self) -> None:
        pass

    async def start_with(self, manifest: Manifest, keys: Keys, *rest: Any) -> None:
        self._key_relay = key_relay.KeyRelay(keys)
        super().__init__(manifest, keys, *rest)

    async def next_request(self, answer: key_relay.KeyReply | None) -> key_relay.KeyRequest:
        return await self._key_relay.next_request(answer)


class Collector(collector.Collector, _LoadsPlugins):
    """A collector that gets its arguments in a call, since an address in a store travels with the store's keys."""

    def __init__(self) -> None:
        pass

    async def start_with(self, *args: Any) -> None:
        super().__init__(*args)
        await self.start()


class _CollectorProxy(ActorProxy):
    def __init__(self, actor: Any, args: tuple[Any, ...]) -> None:
        super().__init__(actor)
        self._args = args

    async def start(self) -> None:
        await _send_plugins(self._actor)
        await self.start_with(*self._args)

    def __reduce__(self) -> tuple[type[ActorProxy], tuple[Any]]:
        """Pickles the proxy for drivers, without the collector's arguments."""
        return ActorProxy, (self._actor,)


def _start(kind: type, node: Node) -> Any:
    remote: Any = ray.remote(kind)
    # With task events, Ray's head would keep a record of each call.
    return remote.options(max_concurrency=_MAX_CALLS, enable_task_events=False, **node.scheduling).remote()


class ActorHost:
    """Starts, places and ends the actors of a run."""

    def __init__(self, nodes: Nodes, start: Callable[[type, Node], Any] = _start) -> None:
        self._start = start
        self._nodes = nodes
        self._collectors: dict[ActorProxy, Any] = {}
        self._drivers: dict[ActorProxy, Future[tuple[Node, Any]]] = {}
        self._relays: dict[ActorProxy, asyncio.Task[None]] = {}
        self._refreshers: dict[Keys, Refresher] = {}
        # Choosing a node may wait for the network, and the leases must not. Only this thread touches the counts.
        self._placer = ThreadPoolExecutor(1)
        self._counts: Counter[Node] = Counter()

    def collector(self, *args: Any) -> Any:
        actor = self._start(Collector, self._nodes.here)  # the run folder is on this node's disk
        self._collectors[proxy := _CollectorProxy(actor, args)] = actor
        return proxy

    def driver(self, manifest: Manifest, keys: Keys, *rest: Any) -> Any:
        placed = self._placer.submit(self._place)

        async def started() -> Any:
            _, actor = await asyncio.shield(asyncio.wrap_future(placed))
            await _send_plugins(actor)
            await result_of(actor.start_with.remote(manifest, key_relay.for_driver(keys), *rest))
            if proxy in self._drivers and any(each.refresh_every_s < math.inf for each in keys.sources.values()):
                self._relays[proxy] = asyncio.create_task(self._relay(ActorProxy(actor), keys))
            return actor

        self._drivers[proxy := LazyActorProxy(started)] = placed
        return proxy

    def _place(self) -> tuple[Node, Any]:
        node = self._nodes.choose(self._counts)
        self._counts[node] += 1
        return node, self._start(Driver, node)

    async def _relay(self, proxy: ActorProxy, keys: Keys) -> None:
        refresher = self._refreshers.setdefault(keys, Refresher(keys))
        while True:  # a driver may outlive one broken call; `discard` ends this
            with contextlib.suppress(WorkerLost):
                await key_relay.serve(proxy.next_request, keys, refresher)
            await asyncio.sleep(_RETRY_S)

    def discard(self, proxy: ActorProxy, *, silent: bool) -> None:
        if relay := self._relays.pop(proxy, None):
            relay.cancel()
        if proxy in self._collectors:
            ray.kill(self._collectors.pop(proxy))
        elif proxy in self._drivers:
            self._placer.submit(self._remove, self._drivers.pop(proxy), silent)

    def _remove(self, placed: Future[tuple[Node, Any]], silent: bool) -> None:
        node, actor = placed.result()
        self._counts[node] -= 1
        if silent:
            self._nodes.avoid(node)
        ray.kill(actor)

    def close(self) -> None:
        self._relays.clear()  # they ended with their event loop
        for proxy in [*self._drivers, *self._collectors]:
            self.discard(proxy, silent=False)
        self._placer.shutdown()
