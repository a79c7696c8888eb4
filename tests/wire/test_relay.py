"""After the first token, bytes are held and parsed in batches. None may be lost, and each keeps its own time."""

import asyncio
import contextlib
import itertools
from types import SimpleNamespace

import uvloop
from aiohttp import web
from wire.helpers import CHAT, ask, delta, http_server

from firedamp.wire import relay
from firedamp.wire.client import Client
from firedamp.wire.reply import ReplyParser


def exchange(goes_on, parser):
    """The server sends a first token, and `goes_on` once the client has it."""

    async def handler(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(delta(content="first"))
        while not parser.answering:
            await asyncio.sleep(0.001)
        with contextlib.suppress(ConnectionError):
            await goes_on(request, response)
        return response

    async def both():
        async with http_server(handler) as url, Client(url) as client:
            return await asyncio.wait_for(ask(client, parser=parser), 30)

    reply = uvloop.run(both())
    assert not relay._Tapped.taps
    return reply


def test_held_tokens_keep_the_time_at_which_they_came(monkeypatch):
    clock, parser, parsed = SimpleNamespace(now=0.0), ReplyParser(CHAT), []
    monkeypatch.setattr(relay, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def goes_on(_, response):
        clock.now = 0.125
        await response.write(delta(content=" second"))
        while not any(tap._held for tap in relay._Tapped.taps.values()):
            await asyncio.sleep(0.001)
        parsed.append(parser.chunks)
        clock.now = 9.0
        await response.write(delta("stop"))

    reply = exchange(goes_on, parser)
    assert (reply.content, parsed, round(reply.last_token_s - reply.first_token_s, 6)) == ("first second", [1], 0.125)


def test_what_is_held_when_the_connection_breaks_is_kept():
    async def goes_on(request, response):
        await response.write(delta(content=" leak"))
        request.transport.close()

    reply = exchange(goes_on, ReplyParser(CHAT))
    assert (reply.content, reply.refusal) == ("first leak", "transport")


def test_an_endless_stream_is_cut():
    async def goes_on(_, response):
        for _ in itertools.count():
            await response.write(delta(content=" more"))
            await asyncio.sleep(0)

    reply = exchange(goes_on, parser := ReplyParser(CHAT, most_chunks=50))
    assert (parser.has_enough, reply.refusal) == (True, None)
