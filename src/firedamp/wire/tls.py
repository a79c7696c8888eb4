"""Makes TLS contexts whose connections can still be read after the event loop has given them up."""

import contextlib
import functools
import ssl
import weakref
from typing import Any

_INCOMING: weakref.WeakKeyDictionary[ssl.SSLObject, ssl.MemoryBIO] = weakref.WeakKeyDictionary()


@functools.cache
def context_trusting(ca_pem: str | None) -> ssl.SSLContext:
    """Returns a context that trusts only these certificates, as with curl's --cacert, or else the system's."""
    context = ssl.create_default_context(cadata=ca_pem)
    context.set_alpn_protocols(["http/1.1"])
    wrap_bio = context.wrap_bio

    def noting_incoming(incoming: ssl.MemoryBIO, *arguments: Any, **options: Any) -> ssl.SSLObject:
        connection = wrap_bio(incoming, *arguments, **options)
        _INCOMING[connection] = incoming
        return connection

    context.wrap_bio = noting_incoming  # type: ignore[method-assign]
    return context


def decrypt(connection: ssl.SSLObject, data: bytes) -> bytes:
    """Decrypts the whole records among bytes that were read straight from the connection's socket."""
    plain = bytearray()
    with contextlib.suppress(ssl.SSLError):  # How it says that it wants more, or that the connection has ended.
        _INCOMING[connection].write(data)
        while record := connection.read(2**14):
            plain += record
    return bytes(plain)
