"""Asks nodes over HTTP whether they are up, and how busy."""

import asyncio
import contextlib
import functools

from firedamp.spec.keys import Keys
from firedamp.spec.target import Node, Target
from firedamp.wire import engine
from firedamp.wire.client import Client

_WORK_WITHIN_S = 2.0


class NodeHealth:
    def __init__(self, target: Target, keys: Keys) -> None:
        self._connect = functools.partial(Client.to, target, keys)
        self._key = keys.of(keys.first_tenant)

    async def serves(self, node: Node) -> bool:
        """Whether the node's health route says that it is up. A node with no URL counts as up."""
        if not node.url:
            return True
        async with self._connect(node.url) as client:
            return await engine.is_healthy(client, self._key)

    async def work_on(self, node: Node) -> int | None:
        """Returns how many requests the node holds, waiting a moment for there to be any. None if it doesn't say."""
        if not node.url:
            return None
        work = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WORK_WITHIN_S), self._connect(node.url) as client:
                while (work := await engine.requests_held(client, self._key)) == 0:
                    await asyncio.sleep(0.02)
        return work
