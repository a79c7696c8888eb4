"""Unframes one HTTP response, and passes its body on with the time at which each piece came.

After a first token, pieces are held and passed on several at once, which is far cheaper. Whatever came before a break
is still passed on, since it may hold a leak.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Protocol

import httptools

from firedamp.wire.http.errors import NotHttp, TransportError

CLOSED_EARLY = "it closed the connection without a whole reply"

_HELD_FOR_S = 1.0
_HELD_BYTES = 2**14
_MOST_FRAMING_BYTES = 2**18  # on end, with nothing of the body among them
_UNPACKED_BYTES = 2**16  # at a time
_GZIP_OR_ZLIB, _RAW_DEFLATE = zlib.MAX_WBITS | 32, -zlib.MAX_WBITS


class Reader(Protocol):
    """Takes a response's body. Its times count from the send."""

    @property
    def answering(self) -> bool: ...

    @property
    def has_enough(self) -> bool: ...

    def feed(self, data: bytes, at_s: float, since_s: float | None = None) -> None:
        """With `since_s`, the bytes are only known to have come between the two times."""

    def feed_each(self, pieces: list[bytes], times_s: list[float]) -> None: ...


OnHead = Callable[[int, Mapping[str, str]], None]


class Response:
    def __init__(self, on_head: OnHead, reader: Reader, started_at: float) -> None:
        self._on_head, self.reader, self._started_at = on_head, reader, started_at
        self._headers: dict[str, str] = {}
        self._has_head = self._ends_with_connection = False
        self._unpacker: _Unpacker | None = None
        self._held: list[float | bytes] = []  # the time of each read, and then its pieces of the body
        self._held_bytes = self._framing_bytes = 0
        self._due_at = -math.inf
        self.has_begun = self.is_over = self.keeps_alive = False
        self.error: Exception | None = None
        self.ended_at: float | None = None  # when its last bytes came, if they ended it
        self.on_body = self._held.append
        self._http = httptools.HttpResponseParser(self)
        self._http.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    def received(self, data: bytes, at: float, since_s: float | None = None) -> None:
        self._held.append(at)
        self._held_bytes += len(data)
        try:
            self._http.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._note_unparsed(error)
        if at >= self._due_at or self.is_over or self._held_bytes > _HELD_BYTES or since_s is not None:
            self.ended_at = at if self.is_over else None
            self.pass_on(since_s)

    def received_late(self, data: bytes, since: float, by: float, *, is_stamped: bool) -> None:
        # One event, with no more than its chunk's framing after it, came when the last packet did.
        is_one_event = data.count(b"data:") == data.count(b"\n\n") == 1 and data.endswith((b"\n\n", b"\n\n\r\n"))
        if is_stamped and is_one_event:
            self.received(data, by)
        else:
            self.pass_on()
            self.received(data, by, max(0.0, since - self._started_at))

    def lost(self, error: OSError | None) -> None:
        self.pass_on()
        if error or not self._ends_with_connection:
            self._end(TransportError(f"{CLOSED_EARLY} ({error.strerror})" if error else CLOSED_EARLY))
        self._end(None)

    def pass_on(self, since_s: float | None = None) -> None:
        """Gives the reader what is held."""
        reader, at_s, has_body = self.reader, 0.0, False
        pieces, times_s = list[bytes](), list[float]()
        for item in self._held:
            if isinstance(item, float):
                at_s = item - self._started_at
            else:
                pieces.append(item)
                times_s.append(at_s)
        try:
            if self._unpacker:
                for piece, piece_at_s in zip(pieces, times_s, strict=True):
                    has_body |= self._unpack(self._unpacker, piece, piece_at_s, since_s)
            elif has_body := bool(pieces):
                if since_s is None:
                    reader.feed_each(pieces, times_s)
                else:
                    for piece in pieces:
                        reader.feed(piece, at_s, since_s)
        except Exception as error:  # it is raised in the request's own task, and spares the other sockets
            self.error, self.is_over, self.keeps_alive = error, True, False
        self._framing_bytes = 0 if has_body else self._framing_bytes + self._held_bytes
        self._held.clear()
        self._held_bytes = 0
        if has_body and reader.answering:
            self._due_at = self._started_at + at_s + _HELD_FOR_S
        if reader.has_enough:
            self._end(None)
        elif self._framing_bytes > _MOST_FRAMING_BYTES:
            self._end(NotHttp("its reply's headers or framing have no end"))

    def close(self) -> None:
        self.pass_on()
        del self._http  # which refers back to this

    def _unpack(self, unpacker: "_Unpacker", packed: bytes, at_s: float, since_s: float | None) -> bool:
        has_body = False
        for data in unpacker.pieces(packed):
            self.reader.feed(data, at_s, since_s)
            has_body = True
            if self.reader.has_enough:
                break
        return has_body

    def _end(self, error: Exception | None) -> None:
        if not self.is_over:
            self.is_over, self.error = True, error

    def _note_unparsed(self, error: Exception) -> None:
        self.has_begun, self.keeps_alive = True, False
        if isinstance(error, httptools.HttpParserCallbackError) and isinstance(error.__context__, Exception):
            self._end(error.__context__)
        self._end(NotHttp("its reply's chunks are malformed" if self._has_head else "its reply is not HTTP"))

    # What httptools calls

    def on_message_begin(self) -> None:
        if self.is_over:
            raise NotHttp("it sent a second reply")
        self.has_begun = True

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode(errors="replace").strip()

    def on_headers_complete(self) -> None:
        headers, self._headers = self._headers, {}
        if (status := self._http.get_status_code()) < HTTPStatus.OK:
            return
        self._has_head = True
        is_chunked = headers.get("transfer-encoding", "").lower().endswith("chunked")
        self._ends_with_connection = not (is_chunked or "content-length" in headers)
        self._on_head(status, headers)
        if (encoding := headers.get("content-encoding", "").lower()) in ("gzip", "x-gzip", "deflate"):
            self._unpacker = _Unpacker()
        elif encoding in ("br", "zstd"):
            raise TransportError(f"its reply is compressed with {encoding}, and only gzip and deflate can be read")

    def on_message_complete(self) -> None:
        if self._has_head:
            self.is_over, self.keeps_alive = True, self._http.should_keep_alive()


class _Unpacker:
    """Decompresses a body of one or several members, in pieces of a bounded size."""

    def __init__(self) -> None:
        self._member: zlib._Decompress | None = None

    def pieces(self, packed: bytes) -> Iterator[bytes]:
        data = b""
        while packed or len(data) == _UNPACKED_BYTES:
            if self._member is None or self._member.eof:
                if not packed:
                    return
                has_header = packed[0] == 0x1F or packed[0] & 0xF == 8  # some servers send `deflate` without one
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB if has_header else _RAW_DEFLATE)
            try:
                data = self._member.decompress(packed, _UNPACKED_BYTES)
            except zlib.error:
                raise TransportError("its reply can't be decompressed") from None
            packed = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            if data:
                yield data
