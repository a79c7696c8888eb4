"""Serves `/metrics`."""

import contextlib
import threading
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from firedamp.report.progress import Watcher
from firedamp.spec.errors import InputError

_LONGEST_LINGER_S = 65.0


def address_of(text: str) -> tuple[str, int]:
    """`9464`, `:9464` or `HOST:9464`. Without a host it is loopback."""
    try:
        parts = urlsplit(f"//{text.strip()}" if ":" in text else f"//:{text.strip()}")
        if parts.port is None or parts.path:
            raise ValueError
    except ValueError:
        raise ValueError(
            f"{text!r} is not a port; write it like 9464, or 0.0.0.0:9464 to serve beyond loopback"
        ) from None
    return parts.hostname or "127.0.0.1", parts.port


class _Scrapes:
    def __init__(self) -> None:
        self.happened = threading.Event()
        self.times: list[float] = []

    def collect(self) -> list[Metric]:
        self.times = [*self.times[-1:], time.monotonic()]
        self.happened.set()
        return []

    def await_last(self, watcher: Watcher) -> None:
        """Whoever has been scraping gets the final counts, which may hold the one forbidden answer."""
        if len(self.times) == 2:
            self.happened.clear()
            earlier, latest = self.times
            left_s = latest + min(_LONGEST_LINGER_S, 2 * (latest - earlier) + 1) - time.monotonic()
            if left_s > 0:
                watcher.say("Waiting for a last scrape of /metrics.")
                with contextlib.suppress(KeyboardInterrupt):
                    if self.happened.wait(left_s):
                        time.sleep(0.2)  # for its reply to be written


@contextlib.contextmanager
def exporting(address: tuple[str, int], watcher: Watcher, *collectors: Collector) -> Iterator[None]:
    registry, scrapes = CollectorRegistry(), _Scrapes()
    for collector in scrapes, *collectors:
        registry.register(collector)
    ProcessCollector(registry=registry)
    host, port = address
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise InputError(f"--metrics: cannot listen on {host}:{port}: {error.strerror}") from None
    try:
        watcher.say(f"Metrics: http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics")
        yield
        scrapes.await_last(watcher)
    finally:
        server.shutdown()
        server.server_close()
