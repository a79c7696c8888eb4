"""Serves `/metrics`."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app, start_http_server
from prometheus_client.registry import Collector

from firedamp.runner.events import Watcher
from firedamp.spec.errors import InputError

_LONGEST_LINGER_S = 65.0
_SLACK_S = 1.0
_MOST_SCRAPERS = 64


def address_of(text: str) -> tuple[str, int]:
    """Reads `9464`, `:9464` or `HOST:9464`. Without a host it is loopback."""
    try:
        parts = urlsplit(f"//{text.strip()}" if ":" in text else f"//:{text.strip()}")
        if parts.port is None or parts.path:
            raise ValueError
    except ValueError:
        raise ValueError(
            f"{text!r} is not a port; write it like 9464, or 0.0.0.0:9464 to serve beyond loopback"
        ) from None
    return parts.hostname or "127.0.0.1", parts.port


class _Scraper(NamedTuple):
    began_at: float  # its latest scrape
    awaited_s: float  # how long after that another may be expected
    answered: bool = False


class _Scrapes:
    """Tells scrapers apart, or a second Prometheus or a person with curl would make the first seem quicker."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._scrapers: dict[tuple[str, str], _Scraper] = {}

    def around(self, app: WSGIApplication) -> WSGIApplication:
        def noting(request: WSGIEnvironment, start_response: StartResponse) -> Iterator[bytes]:
            who, now = (request["REMOTE_ADDR"], request.get("HTTP_USER_AGENT", "")), self._clock()
            with self._changed:
                if before := self._scrapers.pop(who, None):
                    awaited_s = min(_LONGEST_LINGER_S, 2 * (now - before.began_at) + _SLACK_S)
                else:  # Prometheus, which sends this header, will be back
                    awaited_s = _LONGEST_LINGER_S if "HTTP_X_PROMETHEUS_SCRAPE_TIMEOUT_SECONDS" in request else 0.0
                self._scrapers[who] = scraper = _Scraper(now, awaited_s)
                if len(self._scrapers) > _MOST_SCRAPERS:
                    del self._scrapers[next(iter(self._scrapers))]
            yield from app(request, start_response)
            with self._changed:
                if self._scrapers.get(who) is scraper:
                    self._scrapers[who] = scraper._replace(answered=True)
                self._changed.notify_all()

        return noting

    def await_last(self, watcher: Watcher) -> None:
        """Waits until whoever has been scraping has the final counts, which may hold the one forbidden answer."""
        ended_at = self._clock()
        with self._changed:
            due = {who: scraper.began_at + scraper.awaited_s for who, scraper in self._scrapers.items()}

        def has_them(who: tuple[str, str]) -> bool:
            scraper = self._scrapers.get(who)
            return not scraper or (scraper.answered and scraper.began_at >= ended_at)

        if max(due.values(), default=ended_at) > ended_at:
            watcher.say("Waiting for a last scrape of /metrics.")
            with contextlib.suppress(KeyboardInterrupt), self._changed:
                for who, due_at in due.items():
                    self._changed.wait_for(functools.partial(has_them, who), due_at - self._clock())


@contextlib.contextmanager
def exporting(
    address: tuple[str, int], watcher: Watcher, *collectors: Collector, clock: Callable[[], float] = time.monotonic
) -> Iterator[None]:
    registry, scrapes = CollectorRegistry(), _Scrapes(clock)
    for collector in collectors:
        registry.register(collector)
    ProcessCollector(registry=registry)
    host, port = address
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise InputError(f"--metrics: cannot listen on {host}:{port}: {error.strerror}") from None
    try:
        server.set_app(scrapes.around(make_wsgi_app(registry)))
        watcher.say(f"Metrics: http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics")
        yield
        scrapes.await_last(watcher)
    finally:
        server.shutdown()
        server.server_close()
