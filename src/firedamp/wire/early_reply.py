"""Saves a reply that came just before the connection broke under our upload.

A server that refuses early closes on our upload. If our next write comes before our next read, it fails, and the loop
discards the socket with the refusal still in it, turning a 413 into a transport error. No check before the write can
rule that out. So we hold a second descriptor, and give aiohttp what is left in it before aiohttp hears of the failure.
"""

import contextlib
import socket
import ssl

from aiohttp.http import StreamWriter

from firedamp.wire.open_files import SPARES
from firedamp.wire.tls import decrypt

_MOST_BYTES = 2**18


class EarlyReply:
    def __init__(self) -> None:
        self._held: tuple[socket.socket, ssl.SSLObject | None, StreamWriter] | None = None

    def hold(self, writer: StreamWriter) -> None:
        """Takes a second descriptor, which keeps the connection open until `release`, whoever else closes it."""
        transport, protocol = writer.transport, writer.protocol
        if transport is None or (original := transport.get_extra_info("socket")) is None:
            return
        if not SPARES.take(self):
            return
        try:
            self._held = original.dup(), transport.get_extra_info("ssl_object"), writer
        except OSError:  # With no descriptor to spare, the request is still worth sending.
            SPARES.release(self)
            return
        connection_lost = protocol.connection_lost

        def deliver_first(error: BaseException | None) -> None:
            try:
                if error is not None:
                    self.deliver()
            finally:
                connection_lost(error)

        protocol.connection_lost = deliver_first  # type: ignore[method-assign, assignment]

    def deliver(self) -> None:
        """Gives aiohttp the bytes that are left in a broken connection."""
        if self._held is None:
            return
        spare, tls, writer = self._held
        data = b""
        with contextlib.suppress(OSError):
            data = spare.recv(_MOST_BYTES, socket.MSG_DONTWAIT)
        self.release()
        if data := decrypt(tls, data) if tls else data:
            writer.protocol.data_received(data)

    def release(self) -> None:
        if self._held is not None:
            spare, _, writer = self._held
            self._held = None
            spare.close()
            SPARES.release(self)
            del writer.protocol.connection_lost
