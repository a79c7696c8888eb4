"""After the first token, bytes are held and parsed in batches. None may be lost, and each keeps its own time."""

import asyncio
import contextlib
import gzip
import itertools
import random
import time
from types import SimpleNamespace

import pytest
import uvloop
from aiohttp import web
from wire.helpers import CHAT, ask, body_of, delta, http_server

from firedamp.wire.client import Client
from firedamp.wire.reply import DEFAULT_LIMITS, ReplyParser


def exchange(goes_on, parser, clock=time.monotonic):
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
        async with http_server(handler) as url, Client(url, clock=clock) as client:
            return await asyncio.wait_for(ask(client, parser=parser), 30)

    return uvloop.run(both())


def test_held_tokens_keep_the_time_at_which_they_came():
    clock, parser, parsed = SimpleNamespace(now=0.0, last_read=None), ReplyParser(CHAT), []

    def read_clock():
        clock.last_read = clock.now
        return clock.now

    async def goes_on(_, response):
        clock.now = 0.125
        await response.write(delta(content=" second"))
        while clock.last_read != clock.now:
            await asyncio.sleep(0.001)
        parsed.append(parser.chunks)
        clock.now = 9.0
        await response.write(delta("stop"))

    reply = exchange(goes_on, parser, read_clock)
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

    reply = exchange(goes_on, parser := ReplyParser(CHAT, DEFAULT_LIMITS._replace(chunks=50)))
    assert (parser.has_enough, reply.refusal) == (True, None)


def in_pieces(pieces, pause_s=0):
    """Returns the reply of a server that sends each of these pieces by itself, and then closes."""

    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.readuntil(b"}]}")
            for piece in pieces:
                writer.write(piece)
                await asyncio.sleep(0.002)

    async def both():
        async with (
            await asyncio.start_server(answer, "127.0.0.1", 0) as server,
            Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as client,
            asyncio.timeout(30),
        ):
            parser = ReplyParser(CHAT)
            await client.chat(body_of(b"hi"), parser, key=None, request_id="r", started_at=0, read_pause_s=pause_s)
            return parser.finish(0)

    return uvloop.run(both())


def chunk(data, extension=b""):
    return b"%X%s\r\n%s\r\n" % (len(data), extension, data)


HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize("seed", range(20))
def test_the_body_is_the_same_however_it_is_cut_into_chunks_and_reads(seed):
    draw, pieces = random.Random(seed), [HEAD]
    for number in range(12):
        event = delta(content=f"{number} ").replace(b"\n", draw.choice([b"\n", b"\r\n"]))
        cut = draw.choice([0, 0, draw.randrange(len(event))])
        framed = b"".join(chunk(part, draw.choice([b"", b"", b";a=b"])) for part in (event[:cut], event[cut:]) if part)
        cut = draw.choice([0, 1, 3, 4, -4, -2, -1, draw.randrange(len(framed))])
        pieces[-1:] = [pieces[-1] + framed[:cut], framed[cut:]] if draw.random() < 0.5 else [pieces[-1], framed]
    reply = in_pieces([*pieces, chunk(delta("stop")) + chunk(b"")])
    assert (reply.content, reply.error, reply.refusal) == ("".join(f"{n} " for n in range(12)), "", None)


def test_text_that_looks_like_a_chunk_is_not_taken_for_one():
    first, inner = delta(content="a"), b"2\r\nhi\r\n"
    reply = in_pieces([HEAD, b"%x\r\n%s" % (len(first + inner), first), inner, b"\r\n" + chunk(b"")])
    assert (reply.content, reply.error) == ("a", "2\nhi")


@pytest.mark.parametrize("pause_s", [0, 0.05], ids=["fast reader", "slow reader"])
@pytest.mark.parametrize("ending", [b"", b"not a size\r\n"], ids=["closed", "malformed"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "gzip"])
def test_every_reader_keeps_what_came_just_before_a_break(pause_s, ending, is_packed):
    head = HEAD.replace(b"OK", b"OK\r\nContent-Encoding: gzip") if is_packed else HEAD
    first, second = (chunk((gzip.compress if is_packed else bytes)(delta(content=text))) for text in "ab")
    reply = in_pieces([head, first, second + ending], pause_s)
    assert (reply.content, reply.refusal) == ("ab", "transport")
