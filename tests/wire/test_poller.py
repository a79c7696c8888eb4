"""A crowd of streams is read less often while that blurs none of their gaps."""

import asyncio
import socket
import struct
import time

import pytest

from firedamp.wire.http import poller as polling


class Stream:
    """A socket that always has a chunk to read, which the kernel has stamped just now."""

    def __init__(self, clock, is_stamped=True, goes_on=True):
        self._clock, self._is_stamped, self._goes_on = clock, is_stamped, goes_on
        self._ours, self._theirs = socket.socketpair()
        self._theirs.send(b".")
        self.fileno, self.setsockopt = self._ours.fileno, self._ours.setsockopt

    def recvmsg(self, *_):
        stamp = struct.pack("@ll", *divmod(round(self._clock.time() * 1e9), 10**9))
        return b".", [(0, 0, stamp)] * self._is_stamped, 0, None

    def received(self, *_, **__):
        return self._goes_on

    received_late = received

    def close(self):
        self._ours.close()
        self._theirs.close()


class Clock:
    def __init__(self):
        self.now = time.monotonic()
        self.time = self.monotonic = lambda: self.now


@pytest.mark.parametrize(
    ("gaps_s", "manner", "every_s"),
    [
        ([0.02] * 30, {}, 0.01),
        ([0.01] * 30, {}, 0.002),
        ([0.02] * 30 + [0.01], {}, 0.002),
        ([0.01] * 5 + [0.02] * 30, {}, 0.01),
        ([0.02] * 30, {"is_stamped": False}, 0.002),
        ([0.02] * 30, {"goes_on": False}, 0.002),
    ],
    ids=["slow", "fast", "sped up", "slowed down", "with no stamps", "whole replies"],
)
def test_the_pace_of_polls_follows_that_of_the_chunks(gaps_s, manner, every_s, monkeypatch):
    monkeypatch.setattr(polling, "time", clock := Clock())
    streams, timers = [Stream(clock, **manner) for _ in range(40)], []

    async def main():
        poller = polling.Poller()
        monkeypatch.setattr(asyncio.get_running_loop(), "call_later", lambda *timer: timers.append(timer))
        for stream in streams:
            poller.watch(stream, stream)
        poller.count_awaited(len(streams))
        for gap_s in gaps_s:
            clock.now += gap_s
            timers[-1][1]()
        poller.close()
        monkeypatch.undo()

    asyncio.run(main())
    for stream in streams:
        stream.close()
    assert timers[-1][0] == every_s
