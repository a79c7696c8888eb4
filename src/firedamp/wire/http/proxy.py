"""Opens a proxy's tunnel, and tells the proxy's own failures from the target's.

A proxy that is down, or turns a request away, says nothing of the target. One that can't reach the target does, and
that counts as a refused connection would: its 503 must not pass for the target's honest shedding.
"""

import asyncio
import re
from collections.abc import Mapping
from http import HTTPStatus

from firedamp.spec.proxies import Proxy
from firedamp.wire.http.connection import Connection
from firedamp.wire.http.errors import ProxyFailure, TransportError
from firedamp.wire.http.upload import head_of

_TUNNEL_WITHIN_S = 20
_MOST_HEAD_BYTES = 2**16
_HEAD = re.compile(rb"HTTP/1\.[01] (\d{3})\b.*?\n\r?\n", re.DOTALL)


async def open_tunnel(connection: Connection, proxy: Proxy, authority: str) -> None:
    received, head = b"", None
    try:
        async with asyncio.timeout(_TUNNEL_WITHIN_S):
            await connection.send_plainly(head_of("CONNECT", authority, {"Host": authority, **proxy.headers}))
            while not head and len(received) < _MOST_HEAD_BYTES and b"HTTP/".startswith(received[:5]):
                head = _HEAD.match(received := received + await connection.read_plainly())
    except TimeoutError:
        raise TransportError(f"{proxy} opened no tunnel to the target in {_TUNNEL_WITHIN_S} s") from None
    except OSError:
        pass
    if not head:
        raise ProxyFailure(f"{proxy} gave no HTTP answer to CONNECT")
    if (status := int(head[1])) != HTTPStatus.OK:
        raise _refusal(proxy, status)


def check_forwarded(proxy: Proxy, status: int, headers: Mapping[str, str]) -> None:
    """Raises if the reply to a plain HTTP request is known to be the proxy's own."""
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED or "x-squid-error" in headers:
        raise _refusal(proxy, status)


def _refusal(proxy: Proxy, status: int) -> TransportError:
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        return ProxyFailure(f"{proxy} {'rejected its' if proxy.headers else 'wants a'} user name and password (407)")
    if status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return ProxyFailure(f"{proxy} turned the request away ({status}); to go direct, name the host in $NO_PROXY")
    return TransportError(f"{proxy} got no answer from the target ({status})")
