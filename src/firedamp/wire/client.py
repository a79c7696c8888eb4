"""Sends HTTP requests to one target, each once, and adds no limit of its own."""

import asyncio
import functools
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Self

import msgspec
from yarl import URL

from firedamp.spec.extras import merged_headers
from firedamp.spec.keys import Keys
from firedamp.spec.proxies import Proxies
from firedamp.spec.redaction import with_public_query
from firedamp.spec.target import Target
from firedamp.spec.urls import is_azure, route
from firedamp.wire.dialect import DIALECTS, Body, bearer_headers
from firedamp.wire.http.connector import Connector
from firedamp.wire.http.errors import NotSent, StaleConnection, TransportError
from firedamp.wire.http.pool import Pool
from firedamp.wire.http.proxy import check_forwarded
from firedamp.wire.http.response import OnHead, Reader, Response
from firedamp.wire.http.upload import head_of, upload
from firedamp.wire.reply import ReplyParser

MAX_GET_BYTES = 8 * 2**20

# A compressing proxy holds tokens back, which would spoil their times.
_USUAL_HEADERS = {"User-Agent": "firedamp", "Accept": "*/*", "Accept-Encoding": "identity"}


class _Page:
    """Reads a reply that is no answer to a prompt."""

    answering = False

    def __init__(self, most_bytes: int) -> None:
        self.status, self.body, self._most_bytes = 0, bytearray(), most_bytes

    @property
    def has_enough(self) -> bool:
        return len(self.body) >= self._most_bytes

    def start(self, status: int, _: Mapping[str, str]) -> None:
        self.status = status

    def feed(self, data: bytes, at_s: float, since_s: float | None = None) -> None:
        self.body += data[: self._most_bytes - len(self.body)]

    def feed_each(self, pieces: list[bytes], times_s: list[float]) -> None:
        self.feed(b"".join(pieces), 0.0)


@functools.lru_cache(maxsize=1024)
def _host_and_path(url: str) -> tuple[str, str]:
    return (parsed := URL(url)).host_port_subcomponent or "", parsed.raw_path_qs


class Client:
    """Holds the connections to one target, as an async context manager. `url` is in a form of `spec/urls.py`.

    `headers` and `key_headers` serve every call but `chat`, which is given its tenant's and its dialect's.
    """

    def __init__(
        self,
        url: str,
        *,
        key_headers: Callable[[str | None], dict[str, str]] = bearer_headers,
        ca_pem: str | None = None,
        headers: Mapping[str, str] | None = None,
        proxies: Proxies | None = None,
    ) -> None:
        self.url = url if "?" in url else url.rstrip("/")
        self._is_azure = is_azure(self.url)
        self._proxy = (proxies or Proxies()).for_url(url)
        # A proxy reads a plain request's own headers. Within a tunnel, those go on to the target.
        self._forwarder = None if url.lower().startswith("https:") else self._proxy
        self._key_headers = key_headers
        self._ca_pem = ca_pem
        self._headers = headers or {}
        self._pool: Pool | None = None

    @classmethod
    def to(cls, target: Target, keys: Keys | None, node_url: str | None = None) -> Self:
        """Makes a client for the target or a node, with its CA and, given keys, their proxy and first headers."""
        headers, proxies = (keys.headers(keys.first_tenant), keys.proxies) if keys else (None, None)
        key_headers = DIALECTS[target.dialect].headers
        url = node_url or target.url
        return cls(url, key_headers=key_headers, ca_pem=target.ca_pem, headers=headers, proxies=proxies)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None

    async def chat(
        self,
        body: Body,
        parser: ReplyParser,
        *,
        key: str | None,
        request_id: str,
        started_at: float,
        read_pause_s: float = 0,
        headers: Mapping[str, str] | None = None,
        public_query: bool = False,
        read_path: str | None = None,
        keep_alive: bool = False,
    ) -> float | None:
        """Posts `body` in the parser's dialect, and feeds `parser` until the reply ends. Cancel the task to hang up.

        `started_at` is the monotonic time from which the reply's times count. A slow reader pauses for
        `read_pause_s` after each read, from the first token on. `public_query` leaves out the URL's parameters that
        may be credentials. With `read_path`, it gets a stored reply from there, and posts nothing. Raises `NotSent`
        if the request did not get to the target, and with `keep_alive` perhaps `StaleConnection`. Returns when the
        reply's end came, if that is known, which may be before it was read.
        """
        try:
            return await self._request(
                "GET" if read_path else "POST",
                route(with_public_query(self.url) if public_query else self.url, read_path or parser.dialect.path),
                {"X-Request-Id": request_id, **self._with_key(headers or {}, parser.dialect.headers, key)},
                body._replace(size=0, chunks=()) if read_path else body,
                lambda status, named: parser.start(status, named, datetime.now(UTC)),
                parser,
                started_at=started_at,
                pause_s=read_pause_s,
                keep_alive=keep_alive,
            )
        except (NotSent, StaleConnection):
            raise
        except TransportError as error:
            parser.fail(str(error))
            return None

    async def call(
        self,
        method: str,
        path: str,
        *,
        key: str | None,
        json: object = None,
        timeout_s: float = 5,
        most_bytes: int = MAX_GET_BYTES,
    ) -> tuple[int, bytes]:
        """Returns the status, and the body up to `most_bytes`. Raises `TransportError` or `TimeoutError`."""
        page, data = _Page(most_bytes), b"" if json is None else msgspec.json.encode(json)
        headers = self._with_key(self._headers, self._key_headers, key)
        async with asyncio.timeout(timeout_s):
            await self._request(method, route(self.url, path), headers, Body(len(data), [data]), page.start, page)
        return page.status, bytes(page.body)

    async def _request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Body,
        on_head: OnHead,
        reader: Reader,
        *,
        started_at: float = 0.0,
        pause_s: float = 0.0,
        keep_alive: bool = False,
    ) -> float | None:
        def check_head(status: int, named: Mapping[str, str]) -> None:
            if self._forwarder:
                check_forwarded(self._forwarder, status, named)
            on_head(status, named)

        head = self._head(method, url, headers, body.size, keep_alive=keep_alive)
        pool = self._pool = self._pool or Pool(Connector(URL(self.url), self._proxy, self._ca_pem or None))
        connection, is_reusable = await pool.take(may_reuse=keep_alive), False
        response, used_at = Response(check_head, reader, started_at), time.monotonic()
        try:
            with connection.awaiting(response, pause_s):
                is_sent = await upload(connection, head, body)
                await connection.until_over()
            is_reusable = keep_alive and is_sent and response.keeps_alive
        finally:
            if is_reusable:
                pool.give_back(connection)
            else:
                connection.close()
        if response.error and not response.has_begun and pool.went_stale(connection, used_at):
            raise StaleConnection(str(response.error))
        if response.error:
            raise response.error
        return None if pause_s else response.ended_at

    def _head(self, method: str, url: str, stated: Mapping[str, str], size: int, *, keep_alive: bool) -> bytes:
        host, path = _host_and_path(url)
        own = {"Host": host, **_USUAL_HEADERS, **(self._forwarder.headers if self._forwarder else {})}
        own |= {} if keep_alive else {"Connection": "close"}
        own |= {"Content-Type": "application/json"} if size else {}
        own |= {} if method == "GET" else {"Content-Length": str(size)}
        return head_of(method, f"http://{host}{path}" if self._forwarder else path, merged_headers(own, stated))

    def _with_key(
        self, headers: Mapping[str, str], key_headers: Callable[[str | None], dict[str, str]], key: str | None
    ) -> dict[str, str]:
        """Adds the key. Azure reads one from `api-key`, unless it is an Entra token, which is a JWT.

        Any header but the bearer key yields to one that the operator states, such as a gateway's own `x-api-key`.
        """
        stated = {name.lower() for name in headers} - {"authorization"}
        sent = {**headers, **{name: value for name, value in key_headers(key).items() if name.lower() not in stated}}
        if self._is_azure and key and not key.startswith("eyJ") and "api-key" not in map(str.lower, sent):
            sent["api-key"] = key
        return sent
