"""What the wire tests share: captures, ways to feed the parser, and loopback servers."""

import asyncio
import contextlib
import http.client
import io
import json
import socket
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from aiohttp import web

from firedamp.traffic.prompt_model import Message, Prompt, Text
from firedamp.wire.dialect import DIALECTS, RequestOptions
from firedamp.wire.reply import DEFAULT_LIMITS, ReplyParser

CAPTURES = Path(__file__).parent.parent / "captures"
CHAT = DIALECTS["chat"]


class Capture(NamedTuple):
    status: int
    headers: dict
    body: bytes
    broken: bool


def capture(name):
    raw = (CAPTURES / f"{name}.http").read_bytes()
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode: io.BytesIO(raw)))
    response.begin()
    try:
        return Capture(response.status, dict(response.headers), response.read(), False)
    except http.client.IncompleteRead as cut:
        return Capture(response.status, dict(response.headers), cut.partial, True)


def parse_pieces(pieces, status=200, headers=None, broken=False, limits=DEFAULT_LIMITS, api="chat"):
    parser = ReplyParser(DIALECTS[api], limits)
    parser.start(status, headers or {})
    for piece in pieces:
        parser.feed(piece, 1.0)
    if broken:
        parser.fail("reset")
    return parser.finish(1.0)


def parse(body, status=200, headers=None, broken=False, limits=DEFAULT_LIMITS, api="chat"):
    """The reply, which must be the same whole and byte by byte."""
    whole = parse_pieces([body], status, headers, broken, limits, api)
    assert parse_pieces([bytes([byte]) for byte in body], status, headers, broken, limits, api) == whole
    return whole


def event(fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def delta(finish_reason=None, index=0, **fields):
    return event({"choices": [{"index": index, "delta": fields, "finish_reason": finish_reason}]})


def body_of(*chunks, stream=True, max_tokens=8, model="smol", extra=None):
    prompt = Prompt([Message("user", [Text(list(chunks))])])
    return CHAT.body(prompt, RequestOptions(model, max_tokens, stream, 0, extra or {}))


async def ask(client, body=None, *, key=None, parser=None, **how):
    parser = parser or ReplyParser(CHAT)
    started_at = time.monotonic()
    await client.chat(body or body_of(b"hi"), parser, key=key, request_id="r-1", started_at=started_at, **how)
    return parser.finish(time.monotonic() - started_at)


@contextlib.asynccontextmanager
async def http_server(handler):
    """Yields the URL of a server that gives every request to `handler`."""
    app = web.Application(client_max_size=2**24)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def raw_server(reply):
    """Yields the URL of a server that reads a small request, sends these bytes and closes."""

    async def answer(reader, writer):
        with contextlib.closing(writer):
            await reader.read(2**16)
            writer.write(reply)

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@contextlib.contextmanager
def refusing_url():
    """A port that is ours, and where nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"
