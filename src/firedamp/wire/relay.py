"""Passes a reply's bytes to its parser, each with the time at which it came.

A `Relay` is an asyncio protocol that stands between a connection and aiohttp's own protocol. So it sees each read, and
the connection's end, before aiohttp does. That gives three things for which aiohttp has no API.

- Little CPU. A stream is hundreds of small reads, and waking a task for each costs more than all the rest of a request.
  We note each read's time, and after the first token parse several at once. Whole HTTP chunks skip aiohttp's reader.
- The bytes that came just before a break, which aiohttp's reads withhold once it has heard of it. They may hold a leak.
- A refusal that is still in the socket when a write fails: see early_reply.py.
"""

import asyncio
import contextlib
from collections.abc import Callable

import aiohttp

from firedamp.wire.early_reply import EarlyReply
from firedamp.wire.reply import ReplyParser

_HELD_FOR_S = 0.25
_HELD_BYTES = 2**14
# The lines that open chunks of a usual size. Looking one up costs less than reading its number.
_CHUNK_SIZES = {form % size: size for form in (b"%x\r\n", b"%X\r\n") for size in range(1, 2**12)}
# A line break that follows an event on the wire, and is not in the body, can only have ended a chunk.
_EVENT_ENDINGS, _CHUNK_ENDINGS = (b"\n\n", b"}\r\n\r\n"), (b"\n\n\r\n", b"}\r\n\r\n\r\n")


class Relay(asyncio.Protocol):
    """Serves one request. Its times count from `started_at`, and a slow reader pauses for `pause_s` after each read."""

    _inner: asyncio.Protocol  # aiohttp's

    def __init__(self, parser: ReplyParser, clock: Callable[[], float], started_at: float, pause_s: float) -> None:
        self._parser, self._clock, self._started_at, self._pause_s = parser, clock, started_at, pause_s
        self.early_reply = EarlyReply()
        self._transport: asyncio.Transport | None = None
        self._content: aiohttp.StreamReader | None = None  # while the body is being read
        self._is_lost = False
        self._wake_reader = asyncio.Event()
        self._may_unframe = self._is_between_chunks = False
        self._last_bytes = b""  # of those that aiohttp was given
        self._held: list[tuple[bytes, float]] = []
        self._held_bytes = 0
        self._due_s = 0.0

    def attach(self, transport: asyncio.Transport | None, *, hold_spare: bool) -> None:
        """Steps in between a new connection and aiohttp."""
        if transport is None or transport.is_closing():
            self._is_lost = True
            return
        self._transport, self._inner = transport, transport.get_protocol()  # type: ignore[assignment]
        transport.set_protocol(self)
        if hold_spare:
            self.early_reply.hold(transport)

    async def read(self, response: aiohttp.ClientResponse) -> None:
        """Feeds the parser until the body ends, or it has had enough. It raises if the body is broken."""
        content, headers, parser = response.content, response.headers, self._parser
        # A slow reader needs aiohttp's flow control, and a compressed body its decoder.
        is_plain = not self._pause_s and "Content-Encoding" not in headers
        self._content, self._may_unframe = content, is_plain and headers.get("Transfer-Encoding") == "chunked"
        # If the last read ended with the head, a chunk comes next. Any of the body that has come says otherwise below.
        self._is_between_chunks = self._may_unframe and self._last_bytes.endswith(b"\r\n\r\n")
        try:
            while True:
                self._wake_reader.clear()
                has_read = self._take_from_aiohttp()
                if parser.has_enough or content.at_eof():
                    return
                if content.exception() or self._is_lost:  # on a malformed chunk, aiohttp only closes the connection
                    raise content.exception() or aiohttp.ClientPayloadError("the body's chunks are malformed")
                is_pausing = self._pause_s and has_read and parser.answering
                await (asyncio.sleep(self._pause_s) if is_pausing else self._wake_reader.wait())
        finally:
            self._take_from_aiohttp()
            self._parse()
            self._content, self._is_between_chunks = None, False

    def deliver_early_reply(self) -> None:
        """Passes on the bytes that are left in a broken connection."""
        if data := self.early_reply.take():
            self.data_received(data)

    def close(self) -> None:
        """Frees a closing connection, which would otherwise wait for a stalled server to take what is buffered."""
        self.early_reply.release()
        if self._transport is not None and self._transport.is_closing():
            with contextlib.suppress(AttributeError):  # How asyncio's transports say that they are already gone.
                self._transport.abort()

    # What the transport calls

    def data_received(self, data: bytes) -> None:
        if self._is_between_chunks:  # a whole chunk would leave aiohttp's parser as it is, so it need not see one
            at, length, now_s = 0, len(data), self._clock() - self._started_at
            while at < length and (size := _CHUNK_SIZES.get(data[at : (start := data.find(b"\n", at) + 1)])):
                if data[(end := start + size) : end + 2] != b"\r\n":
                    break
                self._held.append((data[start:end], now_s))
                at = end + 2
            self._held_bytes += at
            if now_s >= self._due_s or self._held_bytes > _HELD_BYTES:
                self._parse()
            if at == length:
                return
            data = data[at:]
        self._last_bytes, self._is_between_chunks = data[-8:], False
        self._inner.data_received(data)
        if not self._pause_s:
            self._take_from_aiohttp()
        if self._content and (self._pause_s or self._content.is_eof() or self._content.exception()):
            self._wake_reader.set()

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is not None:
            self.deliver_early_reply()
        # If the reply's head has only just come, its task must have a turn first, to begin reading the body.
        asyncio.get_running_loop().call_soon(self._report_loss, exc)

    def _report_loss(self, error: Exception | None) -> None:
        self._take_from_aiohttp()
        self._is_lost = True
        self._wake_reader.set()
        self._inner.connection_lost(error)

    def _take_from_aiohttp(self) -> bool:
        """Parses all of the body that aiohttp has unframed, and says whether there was any."""
        content, last = self._content, b""
        while content and not (self._parser.has_enough or content.exception()) and (data := content.read_nowait()):
            self._held.append((last := data, self._clock() - self._started_at))
            self._parse()
        if last and self._may_unframe:
            self._is_between_chunks = last.endswith(_EVENT_ENDINGS) and self._last_bytes.endswith(_CHUNK_ENDINGS)
        return bool(last)

    def _parse(self) -> None:
        parser, held, self._held, self._held_bytes = self._parser, self._held, [], 0
        for data, at_s in held:
            parser.feed(data, at_s)
        if held and parser.answering:
            self._due_s = held[-1][1] + _HELD_FOR_S
        if parser.has_enough:
            self._wake_reader.set()
