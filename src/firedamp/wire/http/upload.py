"""Sends a request in slices, so that megabytes of prompt neither stall the event loop nor pile up in memory."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator, Mapping

from firedamp.wire.dialect import Body
from firedamp.wire.http.connection import Connection

_SLICE_BYTES = 2**20
_SMALL_BYTES = 2**16  # up to which a copy costs less than a write


def head_of(method: str, asked: str, headers: Mapping[str, str]) -> bytes:
    lines = [f"{method} {asked} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    if not all(map(str.isprintable, lines)):
        raise ValueError("a header of the request is not one line of text")
    return "\r\n".join([*lines, "\r\n"]).encode()


async def upload(connection: Connection, head: bytes, body: Body) -> bool:
    """Returns whether the request was sent whole. One that is to stall stops at that byte."""
    size = len(head) + body.size
    stop_at, sent = size if body.stall_at is None else len(head) + body.stall_at, 0
    for piece in _slices(itertools.chain([head], body.chunks)):
        if sent + len(piece) > size:
            sent += len(piece)
            break
        if not sent:  # only now, since making the first piece took time
            body.on_begun()
        elif sent >= _SMALL_BYTES and len(piece) >= _SMALL_BYTES:
            await asyncio.sleep(0)  # lets other requests have a turn
        if not await connection.send(piece[: stop_at - sent]):
            return False
        if (sent := sent + len(piece)) >= stop_at and stop_at < size:
            body.on_sent()
            return False
    if sent != size:
        raise ValueError(f"the body's chunks do not add up to its size of {body.size} bytes")
    body.on_sent()
    return True


def _slices(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Joins small chunks, since each write is a system call, and cuts big ones without copying them."""
    held: list[bytes | memoryview] = []
    held_bytes = 0
    for chunk in chunks:
        big = len(chunk) >= _SMALL_BYTES
        if not big:
            held.append(chunk)
            held_bytes += len(chunk)
        if held_bytes >= (1 if big else _SLICE_BYTES):
            yield b"".join(held)
            held, held_bytes = [], 0
        if big:
            view = memoryview(chunk)
            step = len(view) // max(1, len(view) // _SLICE_BYTES) + 1
            yield from (view[start : start + step] for start in range(0, len(view), step))
    if held_bytes:
        yield b"".join(held)
