"""How an engine that runs on its own stays in touch with its router. `registry` is the router's side."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from firedamp.lab.fleet import FROZEN_AFTER_S
from firedamp.lab.protocol import NODE_HEADER, REGISTER_PATH, ROUTER_HEADER, Refusal
from firedamp.lab.settings import Node

_REGISTER_EVERY_S = 0.5
_REGISTER_WITHIN_S = 1.5

_log = logging.getLogger(__name__)


class Membership:
    def __init__(self, node: Node, router_url: str) -> None:
        self._node = node
        self._router_url = router_url.rstrip("/")
        self._accepted = False
        # By the router's name: while one replaces another, both have requests here.
        self._heard_s: dict[str, float] = {}
        self._router_by_connection: dict[asyncio.Transport, str] = {}

    def install(self, app: web.Application) -> None:
        app.middlewares.append(self._attend)
        app.on_response_prepare.append(self._sign)
        app.cleanup_ctx.append(self._in_touch)

    @web.middleware
    async def _attend(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        router, connection = request.headers.get(ROUTER_HEADER), request.transport
        if router is None or connection is None:
            # The router's own probe is let through, since it accepts only a node that it has found healthy.
            if request.path == "/health" and not self._accepted:
                raise Refusal(503, f"The router at {self._router_url} has not accepted this node yet.")
            return await handler(request)
        self._heard_s[router] = time.monotonic()
        self._router_by_connection[connection] = router
        try:
            return await handler(request)
        finally:
            del self._router_by_connection[connection]

    async def _sign(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers[NODE_HEADER] = self._node.name

    async def _in_touch(self, app: web.Application) -> AsyncIterator[None]:
        # A connection that was kept open would stay with the old router when its Service moves to a new one.
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
            task = asyncio.create_task(self._keep_in_touch(session))
            yield
            task.cancel()

    async def _keep_in_touch(self, session: aiohttp.ClientSession) -> None:
        reported = None
        while True:
            problem = await self._register(session)
            if problem and problem != reported:
                _log.warning("cannot register with %s, and will keep trying: %s", self._router_url, problem)
            reported = problem
            self._hang_up_on_silent_routers()
            await asyncio.sleep(_REGISTER_EVERY_S if self._accepted else _REGISTER_EVERY_S / 5)

    async def _register(self, session: aiohttp.ClientSession) -> str | None:
        """Returns what went wrong, if anything did."""
        url, body = self._router_url + REGISTER_PATH, msgspec.to_builtins(self._node)
        try:
            async with (
                asyncio.timeout(_REGISTER_WITHIN_S),
                session.post(url, json=body, allow_redirects=False) as response,
            ):
                if response.status not in (200, 202):
                    return f"{response.status} {await response.text(errors='replace'):.300}"
                self._accepted |= response.status == 200
        except (aiohttp.ClientError, TimeoutError) as error:
            return str(error) or "no answer"
        return None

    def _hang_up_on_silent_routers(self) -> None:
        """A router probes for as long as it has requests here. Those of one that vanished would keep their pages."""
        now_s = time.monotonic()
        self._heard_s = {router: at_s for router, at_s in self._heard_s.items() if now_s - at_s < FROZEN_AFTER_S}
        for connection, router in list(self._router_by_connection.items()):
            if router not in self._heard_s:
                connection.abort()
