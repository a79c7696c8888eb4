"""One socket, with any layers of TLS, which carries one request at a time.

A server that refuses early closes on our upload, so a write fails. The socket is still read to its end, where the
refusal is.
"""

import asyncio
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from firedamp.wire.http.poller import MOST_READS, READ_BYTES, Poller
from firedamp.wire.http.response import Response
from firedamp.wire.http.tls import Tls


class Connection:
    def __init__(self, sock: socket.socket, poller: Poller, round_trip_s: float) -> None:
        self._sock, self._poller, self._loop = sock, poller, asyncio.get_running_loop()
        self._layers: list[Tls] = []  # from the outermost
        self._response: Response | None = None
        self._pause_s, self._is_sending = 0.0, False
        self._woken: asyncio.Future[None] | None = None
        self._resuming: asyncio.TimerHandle | None = None
        self.round_trip_s = round_trip_s
        self.is_open = True
        self.requests = 0
        self.idle_since = 0.0
        self.open_at = 0.0  # once it is lost: when it was last seen to be open

    # Before it is watched

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        tls, received, is_done, began_at = Tls(context, host), b"", False, time.monotonic()
        while not is_done:
            answer, is_done = tls.shake_hands(received)
            await self.send_plainly(answer)
            received = b"" if is_done else await self.read_plainly()
        self._layers.append(tls)
        self.round_trip_s = max(self.round_trip_s, time.monotonic() - began_at)  # a proxy is nearer than the target

    async def send_plainly(self, data: bytes) -> None:
        if data:
            await self._loop.sock_sendall(self._sock, self._encrypted(data))

    async def read_plainly(self) -> bytes:
        while received := await self._loop.sock_recv(self._sock, READ_BYTES):
            if data := self._decrypted(received):
                return data
        raise ConnectionResetError

    def watch(self) -> None:
        self._poller.watch(self._sock, self)

    # For each request

    def is_quiet(self) -> bool:
        """Whether nothing has come since its last reply, not even its end."""
        try:
            self._sock.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @contextmanager
    def awaiting(self, response: Response, pause_s: float) -> Iterator[None]:
        """Gives the response whatever comes. A slow reader pauses after each read, from the first token on."""
        self._response, self._pause_s = response, pause_s
        self.requests += 1
        self._poller.count_awaited(1)
        try:
            yield
        finally:
            self._poller.count_awaited(-1)
            self._read_the_rest(response)
            self._response = None
            response.close()

    def _read_the_rest(self, response: Response) -> None:
        """What had come when we hung up may hold a leak."""
        with suppress(OSError):
            for _ in range(MOST_READS):
                if response.is_over or not (data := self._sock.recv(READ_BYTES)):
                    return
                response.received_late(self._decrypted(data), 0.0, time.monotonic(), is_stamped=False)

    async def send(self, data: bytes | memoryview) -> bool:
        """Returns whether it was all sent. It is not if the connection breaks, or the reply ends first."""
        assert self._response
        self._is_sending = True  # so nothing may come between its records
        try:
            left = memoryview(self._encrypted(data))
            while left and not self._response.is_over:
                try:
                    left = left[self._sock.send(left) :]
                except BlockingIOError:
                    await self._until_writable()
        except OSError:
            return False
        finally:
            self._is_sending = False
        return not left

    async def until_over(self) -> None:
        assert self._response
        while not self._response.is_over:
            self._woken = self._loop.create_future()
            await self._woken

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            if self._resuming:
                self._resuming.cancel()
            self._poller.unwatch(self._sock)
            self._sock.close()

    async def _until_writable(self) -> None:
        self._woken, number = self._loop.create_future(), self._sock.fileno()
        self._loop.add_writer(number, self._wake)
        try:
            await self._woken
        finally:
            self._loop.remove_writer(number)

    def _wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    def _encrypted(self, data: bytes | memoryview) -> bytes | memoryview:
        for layer in reversed(self._layers):
            data = layer.encrypt(data)
        return data

    def _decrypted(self, data: bytes) -> bytes:
        for depth, layer in enumerate(self._layers):
            data = layer.decrypt(data)
            if not self._is_sending and (answer := layer.answer()):
                for outer in reversed(self._layers[:depth]):
                    answer = outer.encrypt(answer)
                with suppress(OSError):
                    self._sock.send(answer)
        return data

    # What the poller calls

    def received(self, data: bytes, at: float) -> bool:
        if not (response := self._response) or response.is_over or self._pause_s:
            return self.received_late(data, at, at, is_stamped=False)
        response.received(self._decrypted(data) if self._layers else data, at)
        return self._goes_on(response, at) if self._layers or response.is_over else True

    def received_late(self, data: bytes, since: float, by: float, *, is_stamped: bool) -> bool:
        if not (response := self._response) or response.is_over:  # so nothing more was to come
            self.lost(None, since)
            return False
        if self._pause_s:  # its bytes may have waited for any time
            response.received_late(self._decrypted(data), 0.0, by, is_stamped=False)
        else:
            response.received_late(self._decrypted(data), since, by, is_stamped=is_stamped)
        if (goes_on := self._goes_on(response, since)) and self._pause_s and response.reader.answering:
            self._poller.unwatch(self._sock)
            self._resuming = self._loop.call_later(self._pause_s, self.watch)
            return False
        return goes_on

    def _goes_on(self, response: Response, since: float) -> bool:
        if ended := next((layer for layer in self._layers if layer.has_ended), None):
            self.lost(ended.error, since)
        elif response.is_over:
            self._response_ended(response)
        return not response.is_over

    def lost(self, error: OSError | None, since: float) -> None:
        self.open_at = since
        if response := self._response:
            response.lost(error)
            response.keeps_alive = False
            self._response_ended(response)
        else:
            self.close()

    def _response_ended(self, response: Response) -> None:
        if not response.keeps_alive:
            self._poller.unwatch(self._sock)  # its task closes it, which may be waiting to write
        self._wake()
