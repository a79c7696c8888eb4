"""Opens connections to one origin, directly or through its proxy."""

import asyncio
import errno
import os
import socket
import ssl
import time
from typing import Any

from aiohappyeyeballs import start_connection
from yarl import URL

from firedamp.spec.proxies import Proxy
from firedamp.wire.http.connection import Connection
from firedamp.wire.http.errors import OutOfResources, ProxyFailure, TransportError
from firedamp.wire.http.poller import Poller
from firedamp.wire.http.proxy import open_tunnel
from firedamp.wire.http.tls import context_trusting

_CONNECT_TIMEOUT_S = 10
_ADDRESSES_KEPT_S = 10
_NEXT_ADDRESS_AFTER_S = 0.25
_OUR_ERRNOS = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.EADDRNOTAVAIL})


class Connector:
    def __init__(self, url: URL, proxy: Proxy | None, ca_pem: str | None) -> None:
        self._url, self._proxy, self._ca_pem = url, proxy, ca_pem
        self._first_hop = URL(proxy.url) if proxy else url
        self._poller: Poller | None = None
        self._addresses: list[Any] = []
        self._looked_up_at = 0.0
        self._looking_up: asyncio.Task[None] | None = None

    async def connect(self) -> Connection:
        url, proxy, connection = self._url, self._proxy, None
        try:
            try:
                addresses = await self._next_addresses()
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                    await self._secure(connection := await self._open(addresses), self._first_hop)
            except OSError as error:
                if error.errno in _OUR_ERRNOS and not isinstance(error, ssl.SSLError | socket.gaierror):
                    raise OutOfResources(error.strerror) from None
                if proxy:
                    raise ProxyFailure(f"{proxy} can't be reached ({_in_words(error)})") from None
                raise
            if proxy and url.scheme == "https":
                await open_tunnel(connection, proxy, f"{url.host_subcomponent}:{url.port}")
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                    await self._secure(connection, url)
            connection.watch()
        except BaseException as error:
            if connection:
                connection.close()
            if isinstance(error, OSError):
                raise TransportError(_in_words(error)) from None
            raise
        return connection

    def close(self) -> None:
        if self._looking_up:
            self._looking_up.cancel()
        if self._poller:
            self._poller.close()

    async def _open(self, addresses: list[Any]) -> Connection:
        self._poller = self._poller or Poller()
        began_at = time.monotonic()
        sock = await start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S)
        connection = Connection(sock, self._poller, time.monotonic() - began_at)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    async def _next_addresses(self) -> list[Any]:
        """Returns the host's addresses, each first in its turn, since a name may stand for several replicas."""
        is_due = not self._addresses or time.monotonic() - self._looked_up_at > _ADDRESSES_KEPT_S
        if not self._looking_up or (is_due and self._looking_up.done()):
            self._looking_up, self._looked_up_at = asyncio.create_task(self._look_up()), time.monotonic()
            self._looking_up.add_done_callback(lambda task: task.cancelled() or task.exception())
        if not self._addresses:  # or else the old ones serve meanwhile
            await asyncio.shield(self._looking_up)
        addresses, self._addresses = self._addresses, self._addresses[1:] + self._addresses[:1]
        return addresses

    async def _look_up(self) -> None:
        host, port = self._first_hop.raw_host, self._first_hop.port
        self._addresses = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)

    async def _secure(self, connection: Connection, url: URL) -> None:
        if url.scheme == "https":
            await connection.start_tls(context_trusting(self._ca_pem), url.raw_host or "")


def _in_words(error: OSError) -> str:
    match error:
        case socket.gaierror():
            return "its host name does not resolve"
        case ssl.SSLCertVerificationError():
            return "its TLS certificate is not trusted; name a private CA with ca_file in a target file"
        case ssl.SSLError():
            return "the TLS handshake failed; does it speak plain http?"
        case TimeoutError():
            return "the connection timed out"
    return os.strerror(error.errno).lower() if error.errno else "the connection was refused or failed"
