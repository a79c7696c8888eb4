"""Keeps a driver's keys fresh. Each source is asked by one thread at a time, and a failure keeps the old key."""

import asyncio
import math
import time

from firedamp.spec.errors import InputError
from firedamp.spec.key_sources import KeySource
from firedamp.spec.keys import Keys

AFTER_REFUSAL_EVERY_S = 5.0  # a revoked key must not set its command off once a request
_LONGEST_WAIT_S = 5.0


class Refresher:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._fetching: dict[KeySource, asyncio.Task[None]] = {}
        self._refused_at: dict[KeySource, float] = {}
        self._failures: dict[KeySource, str] = {}

    async def before_sending(self, tenant: str) -> None:
        """Refreshes a key that is due. Only after a lull, in which the key may have expired, is that waited for."""
        source = self._keys.sources.get(tenant)
        if source and (age_s := time.time() - source.asked_at) >= source.refresh_every_s:
            fetching = self._fetch(source)
            if age_s >= 2 * source.refresh_every_s:
                await asyncio.wait([fetching], timeout=_LONGEST_WAIT_S)

    async def after_refusal(self, tenant: str, key: str | None) -> None:
        """Waits for a new key, so that whatever the caller sends next has it."""
        source = self._keys.sources.get(tenant)
        if not source or source.refresh_every_s == math.inf or source.key != key:
            return
        if time.monotonic() - self._refused_at.get(source, -math.inf) >= AFTER_REFUSAL_EVERY_S:
            self._refused_at[source] = time.monotonic()
            self._fetch(source)
        if source in self._fetching:
            await asyncio.wait([self._fetching[source]], timeout=_LONGEST_WAIT_S)

    async def supersede(self, tenant: str, key: str) -> None:
        """Fetches a key to replace `key`, unless a new one was just fetched for another driver."""
        source = self._keys.sources[tenant]
        if source.key == key or time.time() - source.asked_at >= source.refresh_every_s:
            await asyncio.shield(self._fetch(source))

    def failure(self, tenant: str) -> str | None:
        """Returns why the last fetch of the tenant's key failed, if it did."""
        source = self._keys.sources.get(tenant)
        return self._failures.get(source) if source else None

    def _fetch(self, source: KeySource) -> asyncio.Task[None]:
        if source not in self._fetching:
            self._fetching[source] = asyncio.create_task(self._refresh(source))
        return self._fetching[source]

    async def _refresh(self, source: KeySource) -> None:
        try:
            self._keys.renew(source, await asyncio.to_thread(source.fetch))
            self._failures.pop(source, None)
        except (InputError, OSError) as error:
            self._failures[source] = self._keys.redact(str(error))
        finally:
            source.asked_at = time.time()
            del self._fetching[source]
