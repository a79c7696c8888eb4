"""How a router that runs on its own learns which engines there are. `membership` is the engines' side.

Registering only tells the router where to look. From then on it goes by its own probes, which know an engine by a name
that is new at each start, since a pod's address passes to others.

A peer that vanishes need not close its connections, so every wait ends on silence too, in this order:

1. The router forgets the engine, and sends it nothing new.
2. Its partner in a handoff gives the socket up (`handoff`). Decode alone knows whether the pages had all arrived.
3. The router gives up the requests that the engine still has.
"""

import asyncio
import time
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from firedamp.lab.addresses import are_neighbours
from firedamp.lab.fleet import FROZEN_AFTER_S, PROBE_EVERY_S, Fleet, Worker
from firedamp.lab.protocol import NODE_HEADER, REGISTER_PATH, ROUTER_HEADER, Refusal, parse
from firedamp.lab.settings import Node

_FORGET_AFTER_S = 2.0
_MOST_ENGINES = 1024


class Registry:
    def __init__(self, router: Node, fleet: Fleet, session: aiohttp.ClientSession) -> None:
        self._router = router
        self._fleet = fleet
        self._session = session
        self._watches: set[asyncio.Task[None]] = set()

    def install(self, app: web.Application) -> None:
        self._session.headers[ROUTER_HEADER] = self._router.name
        app.router.add_post(REGISTER_PATH, self._register)
        app.cleanup_ctx.append(self._watching)

    async def _watching(self, app: web.Application) -> AsyncIterator[None]:
        yield
        for watch in self._watches:
            watch.cancel()

    async def _register(self, request: web.Request) -> web.Response:
        """200 once requests can go to the engine, and 202 until then."""
        node = parse(await request.read(), Node)
        worker = next((worker for worker in self._fleet.workers if worker.node == node), None) or self._enrol(node)
        return web.Response(status=200 if worker.up else 202)

    def _enrol(self, node: Node) -> Worker:
        if node.role == "router" or not 0 < node.port <= 65_535:
            raise Refusal(400, "Only a prefill or decode node with a valid port can register.")
        if not are_neighbours(self._router.host, node.host):
            raise Refusal(
                400,
                f"A router on {self._router.host} does not call {node.host!r}: "
                "--host must be a loopback address on every node, or on none.",
            )
        if len(self._fleet.workers) >= _MOST_ENGINES:
            raise Refusal(503, f"The router already has {_MOST_ENGINES} nodes.")
        worker = Worker(node)
        self._fleet.workers.append(worker)
        watch = asyncio.create_task(self._watch(worker))
        self._watches.add(watch)
        watch.add_done_callback(self._watches.discard)
        return worker

    async def _watch(self, worker: Worker) -> None:
        answered_s = time.monotonic()
        while worker in self._fleet.workers or worker.calls:
            status = await self._probe(worker.node)
            worker.up = status == 200
            if status is not None:
                answered_s = time.monotonic()
            silent_s = time.monotonic() - answered_s
            if silent_s >= _FORGET_AFTER_S and worker in self._fleet.workers:
                self._fleet.workers.remove(worker)
            if silent_s >= FROZEN_AFTER_S:
                worker.abandon()
            await asyncio.sleep(PROBE_EVERY_S)

    async def _probe(self, node: Node) -> int | None:
        """The status of the node's health. None if nobody answered, or somebody else did."""
        try:
            async with (
                asyncio.timeout(_FORGET_AFTER_S),
                self._session.get(f"{node.url}/health", allow_redirects=False) as response,
            ):
                return response.status if response.headers.get(NODE_HEADER) == node.name else None
        except (aiohttp.ClientError, TimeoutError):
            return None
