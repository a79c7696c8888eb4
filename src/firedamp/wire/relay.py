"""Passes a reply's bytes to its parser, each with the time at which it came.

A stream is hundreds of small reads, and waking a task to parse each one costs more than all the rest of a request. So
we take the bytes as aiohttp unframes them and note the time. After the first token, several are parsed at once.
"""

import asyncio
import time
from typing import ClassVar

from aiohttp import ClientResponse, StreamReader

from firedamp.wire.reply import ReplyParser

_HELD_FOR_S = 0.25
_HELD_BYTES = 2**14


async def relay(response: ClientResponse, parser: ReplyParser, started_at: float, pause_s: float) -> None:
    content = response.content
    # A slow reader and a compressed body need aiohttp's flow control, which a tap goes round.
    may_tap = not pause_s and "Content-Encoding" not in response.headers
    try:
        while not parser.has_enough:
            if may_tap and not (content._buffer or content.is_eof() or content.exception()):
                await _Tap(content, parser, started_at).until_end()
                return
            if not (data := await content.readany()):
                return
            parser.feed(data, time.monotonic() - started_at)
            if pause_s and parser.answering:
                await asyncio.sleep(pause_s)
    except BaseException:
        # Once the connection has broken, aiohttp's public reads withhold what came just before. It may hold a leak.
        if data := b"".join(content._buffer):
            parser.feed(data, time.monotonic() - started_at)
        raise


class _ReplyLimitReached(Exception):
    pass


class _Tap:
    def __init__(self, content: StreamReader, parser: ReplyParser, started_at: float) -> None:
        self._content, self._parser, self._started_at = content, parser, started_at
        self._held: list[tuple[bytes, float]] = []
        self._held_bytes = 0
        self._due_at = 0.0

    async def until_end(self) -> None:
        content = self._content
        content.__class__, _Tapped.taps[content] = _Tapped, self
        self._hold_from(time.monotonic())
        try:
            await content.wait_eof()
        except _ReplyLimitReached:
            pass
        finally:
            del _Tapped.taps[content]
            self._parse()

    def take(self, data: bytes) -> None:
        self._held.append((data, now := time.monotonic()))
        self._held_bytes += len(data)
        if now >= self._due_at or self._held_bytes > _HELD_BYTES:
            self._parse()
            self._hold_from(now)
            if self._parser.has_enough:
                self._content.set_exception(_ReplyLimitReached())

    def _hold_from(self, now: float) -> None:
        self._due_at = now + _HELD_FOR_S if self._parser.answering else 0.0

    def _parse(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        for data, at in held:
            self._parser.feed(data, at - self._started_at)


class _Tapped(StreamReader):
    """A reader that passes its bytes to a `_Tap`. aiohttp's own is turned into one, so it can have no new field."""

    __slots__ = ()
    taps: ClassVar[dict[StreamReader, _Tap]] = {}

    def feed_data(self, data: bytes, size: int = 0) -> bool:
        if tap := self.taps.get(self):
            tap.take(data)
        return False

    # Each is called for every chunk, and a built-in does nothing sooner than a method can.
    begin_http_chunk_receiving = end_http_chunk_receiving = tuple  # type: ignore[assignment]
