"""Keeps connections alive between requests, in ways that hide nothing of the target."""

import time
from collections import deque

from firedamp.wire.http.connection import Connection
from firedamp.wire.http.connector import Connector

_IDLE_S = 4.0  # uvicorn and llama.cpp close one after five
# A balancer that spreads connections would keep a short run on a few replicas. So the first serve one request each,
# the next two, and so on.
_OPENED_PER_REQUEST, _MOST_REQUESTS = 8, 100
_REQUESTS_PER_STALE = 1000
_STALE_WITHIN_S, _STALE_WITHIN_TRIPS = 0.05, 2
_LONGEST_TRIP_S = 0.3  # a handshake that took longer had waited for a busy server


class Pool:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._idle: deque[Connection] = deque()
        self._opened = self._requests = self._stale = 0

    async def take(self, *, may_reuse: bool) -> Connection:
        """A new connection takes the place of an idle one, which may hold one of the server's few threads."""
        self._requests += may_reuse
        # A server that drops requests at once looks like one whose connections go stale. On new ones it can't.
        reuses = may_reuse and self._stale * _REQUESTS_PER_STALE <= self._requests
        while self._idle:
            connection = self._idle.popleft()
            if reuses and time.monotonic() - connection.idle_since < _IDLE_S and connection.is_quiet():
                return connection
            connection.close()
            if not reuses:
                break
        self._opened += may_reuse
        return await self._connector.connect()

    def give_back(self, connection: Connection) -> None:
        if connection.requests >= min(_MOST_REQUESTS, 1 + self._opened // _OPENED_PER_REQUEST):
            connection.close()
        else:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)

    def went_stale(self, connection: Connection, used_at: float) -> bool:
        """Whether a connection that ended with no reply was already closing. One that ended later may have crashed."""
        within_s = _STALE_WITHIN_S + _STALE_WITHIN_TRIPS * min(connection.round_trip_s, _LONGEST_TRIP_S)
        is_stale = connection.requests > 1 and connection.open_at - used_at <= within_s
        self._stale += is_stale
        return is_stale

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        self._connector.close()
