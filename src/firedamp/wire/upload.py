"""Sends a body in slices, so that megabytes of prompt neither stall the event loop nor pile up in memory."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator

from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import StreamWriter
from aiohttp.payload import Payload

from firedamp.wire.dialect import Body
from firedamp.wire.early_reply import EarlyReply

_SLICE_BYTES = 2**18
_SURELY_BUFFERED_BYTES = 2**16  # a smaller body is written before any refusal can come


class Upload(Payload):
    _autoclose = True

    def __init__(self, body: Body) -> None:
        super().__init__(body, content_type="application/json")
        self._size = body.size
        self._body = body
        self._transport: asyncio.Transport | None = None
        self.early_reply = EarlyReply()
        # aiohttp reports a failure to make the body as a broken connection, which would blame the target.
        self.own_error: Exception | None = None

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("an upload can only be sent")

    async def write(self, writer: AbstractStreamWriter) -> None:
        assert isinstance(writer, StreamWriter)
        self._transport = writer.transport
        if self._body.size > _SURELY_BUFFERED_BYTES:
            self.early_reply.hold(writer)
        self._body.on_begun()
        try:
            await self._send(writer)
        except ConnectionError:
            self.early_reply.deliver()
            raise

    async def _send(self, writer: StreamWriter) -> None:
        stall_at, sent = self._body.stall_at, 0
        for number, piece in enumerate(self._pieces()):
            if number:
                await asyncio.sleep(0)
            if stall_at is not None and sent + len(piece) >= stall_at:
                await writer.write(piece[: stall_at - sent])
                self._body.on_sent()
                await asyncio.Event().wait()
            await writer.write(piece)
            sent += len(piece)
        self._body.on_sent()

    def drop_unsent(self) -> None:
        """Frees a closing connection, which would otherwise wait for a stalled server to take what is buffered."""
        self.early_reply.release()
        if self._transport is not None and self._transport.is_closing():
            with contextlib.suppress(AttributeError):  # How asyncio's transports say that they are already gone.
                self._transport.abort()

    def _pieces(self) -> Iterator[bytes | memoryview]:
        sent = 0
        try:
            for piece in _slices(self._body.chunks):
                sent += len(piece)
                if sent > self._body.size:
                    break
                yield piece
            if sent != self._body.size:
                raise ValueError(f"the body's chunks do not add up to its size of {self._body.size} bytes")
        except Exception as error:
            self.own_error = error
            raise


def _slices(chunks: Iterable[bytes]) -> Iterator[bytes | memoryview]:
    """Joins small chunks, since each write is a system call, and cuts big ones without copying them."""
    held: list[bytes] = []
    held_bytes = 0
    for chunk in chunks:
        big = len(chunk) >= _SLICE_BYTES
        if not big:
            held.append(chunk)
            held_bytes += len(chunk)
        if held_bytes >= (1 if big else _SLICE_BYTES):
            yield b"".join(held)
            held, held_bytes = [], 0
        if big:
            view = memoryview(chunk)
            step = len(view) // (len(view) // _SLICE_BYTES) + 1
            yield from (view[start : start + step] for start in range(0, len(view), step))
    if held_bytes:
        yield b"".join(held)
