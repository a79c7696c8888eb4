"""Kept connections must save handshakes, and hide neither a replica nor a fault."""

import asyncio
from collections import Counter

import pytest
import uvloop
from aiohttp import web
from wire.helpers import ask, delta, http_server

from firedamp.wire.client import Client
from firedamp.wire.http.errors import StaleConnection


def served(requests, mishap=None, **how):
    """Returns how each request ended, and how many each connection carried. `mishap` meets those that reuse one."""
    carried, endings = Counter(), []

    async def handler(request):
        await request.read()
        carried[request.transport] += 1
        if mishap and carried[request.transport] > 1:
            await mishap(request)
        return web.Response(body=delta("stop", content="hi"))

    async def send():
        async with http_server(handler) as url, Client(url) as client:
            for _ in range(requests):
                try:
                    endings.append((await ask(client, **{"keep_alive": True} | how)).refusal)
                except StaleConnection:
                    endings.append("stale")

    uvloop.run(send())
    return Counter(endings), list(carried.values())


def test_connections_are_reused_but_a_short_run_still_has_many():
    endings, carried = served(100)
    assert endings == {None: 100}
    assert (carried[:8], len(carried), max(carried)) == ([1] * 7 + [2], 36, 5)


def test_a_request_that_keeps_none_has_a_new_one():
    assert served(20, keep_alive=False)[1] == [1] * 20


def test_a_connection_that_closes_as_it_is_reused_is_stale_and_ends_the_reuse():
    async def drop(request):
        request.transport.abort()

    endings, carried = served(40, drop)
    assert (endings, carried.count(2)) == ({None: 39, "stale": 1}, 1)


@pytest.mark.parametrize("said", [b"", b"HTTP/1.1 2"], ids=["after a while", "after some bytes"])
def test_a_server_that_dies_at_work_on_a_kept_connection_is_blamed(said):
    async def die(request):
        request.transport.write(said)
        await asyncio.sleep(0 if said else 1)
        request.transport.close()

    assert served(9, die)[0] == {None: 8, "transport": 1}
