"""TLS as a layer over bytes, so that one can be put on another within a proxy's tunnel."""

import functools
import ssl

_RECORD_BYTES = 2**14


@functools.cache
def context_trusting(ca_pem: str | None) -> ssl.SSLContext:
    """Returns a context that trusts only these certificates, as with curl's --cacert, or else the system's."""
    context = ssl.create_default_context(cadata=ca_pem)
    context.set_alpn_protocols(["http/1.1"])
    return context


class Tls:
    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host.rstrip("."))
        self.has_ended = False
        self.error: ssl.SSLError | None = None

    def shake_hands(self, received: bytes) -> tuple[bytes, bool]:
        """Returns what to send next, and whether the handshake is done."""
        self._incoming.write(received)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return self._outgoing.read(), False
        return self._outgoing.read(), True

    def encrypt(self, plain: bytes | memoryview) -> bytes:
        left = memoryview(plain)
        while left:
            left = left[self._session.write(left) :]
        return self._outgoing.read()

    def answer(self) -> bytes:
        """Returns what a read has made it owe its peer, as when that renews the handshake."""
        return self._outgoing.read() if self._outgoing.pending else b""

    def decrypt(self, received: bytes) -> bytes:
        """Returns the text of the whole records, even if a broken one follows them."""
        self._incoming.write(received)
        records = []
        try:
            while self._incoming.pending or self._session.pending():
                if not (record := self._session.read(_RECORD_BYTES)):
                    self.has_ended = True
                    break
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self.has_ended, self.error = True, None if isinstance(error, ssl.SSLZeroReturnError) else error
        return b"".join(records)
