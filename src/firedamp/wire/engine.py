"""Calls an engine's other routes: its metrics, its health, and its hooks to abort work or drop the cache."""

import asyncio
import contextlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from firedamp.wire.client import Client
from firedamp.wire.engine_profile import EngineProfile, Hook, Strain, owned_by, profiles
from firedamp.wire.http.errors import NotSent, TransportError
from firedamp.wire.refusals import refused_by
from firedamp.wire.values import as_list, dig, load_object

HEALTH_PATH = "/health"
_LISTING_PATH = "/v1/models"  # which an engine answers without its scheduler
_HEALTH_WITHIN_S = 25.0  # SGLang's route waits up to 20 s for a token
_DRAINING_SHOWS_WITHIN_S = 0.2
_MOST_SAMPLES = 2000
_HOOK_TIMEOUT_S = 30


def lines_of(gauges: Iterable[str | None]) -> re.Pattern[bytes]:
    """Makes the pattern that finds these gauges on a metrics page."""
    return re.compile(rf"^(?:{'|'.join(filter(None, gauges))})[{{ ].*$".encode(), re.MULTILINE)


_KV_USE = lines_of(profile.kv_use_gauges for profile in profiles())
_REQUESTS = lines_of(profile.request_gauges for profile in profiles())
_STRAINS = [(strain, re.compile(name)) for profile in profiles() for strain, name in profile.strain_metrics.items()]
_NOT_BUCKETS = lines_of([r"[a-zA-Z_:][\w:]*+(?<!_bucket)"])


class Page(NamedTuple):
    status: int | None = None  # none if nothing came
    body: bytes = b""
    was_sent: bool = True  # not if our own proxy failed, or we ran out of files

    @property
    def is_servers_own(self) -> bool:
        """Whether the server itself replied, and not a proxy that failed to reach it."""
        if self.status is None or self.status in (502, 504):
            return False
        return self.status < 500 or refused_by(self.status, self.body.decode(errors="replace")) != "gateway"


async def _call(client: Client, method: str, path: str, key: str | None, timeout_s: float = 5) -> Page:
    try:
        return Page(*await client.call(method, path, key=key, timeout_s=timeout_s))
    except (TransportError, TimeoutError) as error:
        return Page(was_sent=not isinstance(error, NotSent))


class Health:
    """Asks one server whether it is up. Its health route may be slow, so silence there alone proves nothing."""

    def __init__(self, client: Client, key: str | None, path: str | None = None) -> None:
        self._client, self._key, self._path = client, key, path

    def _is_good(self, page: Page) -> bool:
        """A server that lacks the usual route counts as healthy. One that lacks a route that was named does not."""
        return page.status in (200, 204) or (page.status == 404 and not self._path)

    async def _ask(self, slow_after_s: float, listing_within_s: float, *, waits_if_alive: bool) -> Page | None:
        """Returns the health route's reply, or None for a server that is alive and has yet to give one.

        Once that route is slow, the list of models is asked for too, to tell a busy server from a frozen one.
        """

        async def is_alive() -> bool:
            await asyncio.sleep(slow_after_s)
            return (await _call(self._client, "GET", _LISTING_PATH, self._key, listing_within_s)).is_servers_own

        health = asyncio.create_task(_call(self._client, "GET", self._path or HEALTH_PATH, self._key, _HEALTH_WITHIN_S))
        alive = asyncio.create_task(is_alive())
        try:
            await asyncio.wait([health, alive], return_when=asyncio.FIRST_COMPLETED)
            if health.done() or alive.result() == waits_if_alive:
                return await health
            return None if alive.result() else Page()
        finally:
            health.cancel()
            alive.cancel()

    async def is_healthy(self, silent_after_s: float = 5.0) -> bool:
        page = await self._ask(silent_after_s / 2, silent_after_s / 2, waits_if_alive=True)
        return page is not None and self._is_good(page)

    async def answers(self, *, unless_draining: bool) -> bool:
        """Whether the server gives any reply of its own, even a 503, or can't be asked. The caller bounds the wait."""
        page = await self._ask(_DRAINING_SHOWS_WITHIN_S, _HEALTH_WITHIN_S, waits_if_alive=False)
        return page is None or not page.was_sent or (self._is_good(page) if unless_draining else page.is_servers_own)


def metrics_path(listing: object) -> str:
    """Returns where a server with this list of models keeps its Prometheus metrics."""
    owners = (owned_by(dig(entry, "owned_by")) for entry in as_list(dig(listing, "data")))
    return next(filter(None, owners), EngineProfile).metrics_path


class Metrics:
    """Reads one server's Prometheus metrics. It first asks which engine that is, since on some a GET takes data."""

    def __init__(self, client: Client, key: str | None) -> None:
        self._client, self.key = client, key
        self._path: str | None = None
        self._is_json = False

    async def page(self) -> Page:
        if not self._path:
            listing = await _call(self._client, "GET", _LISTING_PATH, self.key)
            if listing.status is None:
                return listing
            self._path = metrics_path(load_object(listing.body))
        if not self._is_json:
            page = await _call(self._client, "GET", self._path, self.key)
            self._is_json = page.status == 200 and page.body.startswith((b"[", b"{"))
        return Page(404) if self._is_json else page

    async def kv_use(self) -> float | None:
        return kv_use_in((await self.page()).body)

    async def requests_held(self) -> int | None:
        gauges = [each.value for each in samples_in((await self.page()).body, _REQUESTS) if 0 <= each.value < 1e9]
        return round(sum(gauges)) if gauges else None


def samples_in(page: bytes, lines: re.Pattern[bytes] = _NOT_BUCKETS) -> list[Sample]:
    samples: list[Sample] = []
    for line in lines.findall(page)[:_MOST_SAMPLES]:
        with contextlib.suppress(ValueError, IndexError):
            families = text_string_to_metric_families(line.decode(errors="replace"))
            samples += [sample for family in families for sample in family.samples]
    return samples


def strain_in(samples: Iterable[Sample]) -> dict[Strain, float]:
    """Sums the metrics that tell of each kind of strain."""
    sums: dict[Strain, float] = {}
    for sample in samples:
        for strain in (strain for strain, name in _STRAINS if name.fullmatch(sample.name)):
            sums[strain] = sums.get(strain, 0.0) + sample.value
    return sums


def kv_use_in(page: bytes) -> float | None:
    """Returns the use, from 0 to 1, of the fullest KV pool on a metrics page."""
    return max((sample.value for sample in samples_in(page, _KV_USE) if 0 <= sample.value <= 1), default=None)


def hooks_for(fault_kind: str) -> list[Hook]:
    return [profile.hooks[fault_kind] for profile in profiles() if fault_kind in profile.hooks]


async def find_hook(client: Client, hooks: Iterable[Hook], key: str | None) -> Hook | None:
    """Finds which of these hooks the engine has with OPTIONS, which triggers nothing but shows if a route exists."""
    absent = (await _call(client, "OPTIONS", "/firedamp-asks-for-no-such-route", key)).status
    for hook in hooks:
        if (await _call(client, "OPTIONS", hook.path, key)).status not in (absent, None):
            return hook
    return None


async def rejects_key(client: Client, hook: Hook, key: str | None) -> bool:
    """Whether the hook is known to refuse this key. OPTIONS doesn't tell, since it passes with any."""
    return bool(hook.key_check_path and (await _call(client, "GET", hook.key_check_path, key)).status == 401)


async def call_hook(client: Client, hook: Hook, key: str | None) -> tuple[bool, str]:
    """Calls a hook, and returns whether the engine says that it succeeded, and its reply."""
    try:
        status, body = await client.call(
            "POST", hook.path + hook.query, key=key, json=hook.body, timeout_s=_HOOK_TIMEOUT_S
        )
    except (TransportError, TimeoutError) as error:
        return False, str(error) or "timed out"
    declined = re.search(rb'"success"\s*:\s*false', body)
    return status == 200 and not declined, " ".join([str(status), *body.decode(errors="replace").split()])
