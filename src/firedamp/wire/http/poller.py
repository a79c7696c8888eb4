"""Reads all of a client's sockets, many in one wake-up, and says when each read's bytes came.

Waking up for each chunk of each stream costs more than all the rest of a request. So while many replies are awaited,
their sockets are read together: every 2 ms, or every 10 ms while nearly all chunks of a stream are further apart than
that. This blurs no time on Linux, whose kernel says when a read's last packet came. Earlier bytes of the read came
after the previous poll, which bounds their time if the tester has stood still.
"""

import asyncio
import contextlib
import math
import selectors
import socket
import struct
import sys
import time
from dataclasses import dataclass
from typing import Protocol

_CROWD = 32  # replies
_FAST_EVERY_S, _SLOW_EVERY_S = 0.002, 0.01
_CLOSE_S = 0.015  # two chunks that are no further apart might share a slow poll
_MANY_READS = 50  # a reply with fewer counts as close, since a slow poll would slow a closed loop of them
_MOST_CLOSE_READS, _OF_READS = 5, 500
_TIMER_SLACK_S = 0.003
READ_BYTES, MOST_READS = 2**16, 16  # of one socket in one poll
_SO_TIMESTAMPNS = 35  # Linux's, which Python does not name
_TIMESPEC = struct.Struct("@ll")
_STAMP_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)


class Receiver(Protocol):
    """Its times are monotonic. A method that takes bytes returns whether the socket should be read on."""

    def received(self, data: bytes, at: float) -> bool: ...

    def received_late(self, data: bytes, since: float, by: float, *, is_stamped: bool) -> bool:
        """The bytes came between these times. If they are stamped, the last of them came at `by`."""

    def lost(self, error: OSError | None, since: float) -> None:
        """The connection has ended, at some time after `since`."""


@dataclass(slots=True)
class _Watched:
    sock: socket.socket
    receiver: Receiver
    reads: int = 0  # of the reply that is under way
    read_at: float = -math.inf  # when its latest bytes came


class Poller:
    def __init__(self) -> None:
        self._loop, self._selector = asyncio.get_running_loop(), selectors.DefaultSelector()
        self._loop.add_reader(self._selector.fileno(), self._poll)
        self._awaited, self._is_crowded = 0, False
        self._reads = self._close_reads = 0
        self._is_sparse = False  # few of the latest reads came close after their socket's last
        self._unread_since: dict[socket.socket, float] = {}  # for those that the last poll did not empty
        self._timer: asyncio.TimerHandle | None = None
        self._polled_at, self._on_time_s = time.monotonic(), _SLOW_EVERY_S + _TIMER_SLACK_S

    def watch(self, sock: socket.socket, receiver: Receiver) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._selector.register(sock.fileno(), selectors.EVENT_READ, _Watched(sock, receiver))

    def unwatch(self, sock: socket.socket) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(sock.fileno())

    def count_awaited(self, more: int) -> None:
        """Notes that so many more replies are awaited, or fewer."""
        self._awaited += more
        if self._awaited and not self._timer:
            self._polled_at, self._timer = time.monotonic(), self._loop.call_later(_SLOW_EVERY_S, self._tick)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(self._selector.fileno())
        self._selector.close()

    def _tick(self) -> None:
        """Polls even a quiet client, or a silent target could not be told from a tester that had stopped."""
        self._poll()
        if self._is_crowded != (is_crowded := self._awaited >= _CROWD):
            self._is_crowded = is_crowded
            if is_crowded:
                self._loop.remove_reader(self._selector.fileno())
            else:
                self._loop.add_reader(self._selector.fileno(), self._poll)
        if self._close_reads > _MOST_CLOSE_READS or self._reads >= _OF_READS:
            self._is_sparse = self._close_reads <= _MOST_CLOSE_READS
            self._reads = self._close_reads = 0
        every_s = _FAST_EVERY_S if is_crowded and not self._is_sparse else _SLOW_EVERY_S
        self._on_time_s = every_s + _TIMER_SLACK_S
        self._timer = self._loop.call_later(every_s, self._tick) if self._awaited else None

    def _poll(self) -> None:
        monotonic, unpack = time.monotonic, _TIMESPEC.unpack
        polled_at, self._polled_at = self._polled_at, monotonic()
        if not (ready := self._selector.select(0)):
            return
        unread_since, self._unread_since, epoch = self._unread_since, {}, time.time() - monotonic()
        self._reads += len(ready)
        for key, _events in ready:
            watched = key.data
            sock, receiver = watched.sock, watched.receiver
            since = unread_since.get(sock, polled_at) if unread_since else polled_at
            for _ in range(MOST_READS):
                try:
                    data, stamps, _flags, _peer = sock.recvmsg(READ_BYTES, _STAMP_BYTES)
                except BlockingIOError:
                    break
                except OSError as error:
                    receiver.lost(error, since)
                    break
                if not data:
                    receiver.lost(None, since)
                    break
                at = monotonic()
                if stamps:
                    whole_s, nanos = unpack(stamps[0][2])
                    if (stamp := whole_s - epoch + nanos * 1e-9) < at:  # or else the calendar was set back
                        at = stamp if stamp > since else since
                if at - since <= self._on_time_s:
                    goes_on = receiver.received(data, at)
                else:
                    goes_on = receiver.received_late(data, since, at, is_stamped=bool(stamps))
                if not goes_on:
                    self._close_reads += watched.reads < _MANY_READS
                    watched.reads, watched.read_at = 0, -math.inf
                    break
                if not stamps or at - watched.read_at < _CLOSE_S:
                    self._close_reads += 1
                watched.reads, watched.read_at = watched.reads + 1, at
                if len(data) < READ_BYTES:
                    break
            else:
                self._unread_since[sock] = since
