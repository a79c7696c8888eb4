"""Has the run fetch keys for its drivers, since key files, key commands and their variables are on its node only.

A driver can't call the run. So the run keeps one call open on each, which returns when that driver wants a key.
"""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import NamedTuple

from firedamp.drive.key_refresher import Refresher
from firedamp.spec.errors import InputError
from firedamp.spec.key_sources import COMMAND_TIMEOUT_S, KeySource
from firedamp.spec.keys import Keys

_ANSWER_WITHIN_S = COMMAND_TIMEOUT_S + 5


class KeyRequest(NamedTuple):
    tenant: str
    old_key: str


class KeyReply(NamedTuple):
    key: str
    failure: str | None


class _FromRun(KeySource):
    relay: "KeyRelay"

    def __init__(self, tenant: str, source: KeySource) -> None:
        self.name, self.key, self.refresh_every_s = source.name, source.key, source.refresh_every_s
        self.tenant, self.age_s = tenant, time.time() - source.asked_at

    def _read(self) -> str:
        return self.relay.fetch(KeyRequest(self.tenant, self.key))


def for_driver(keys: Keys) -> Keys:
    """A copy with the keys as they are now, whose sources ask the run."""
    relayed = {source: _FromRun(tenant, source) for tenant, source in keys.sources.items()}
    copied = copy.copy(keys)
    copied.sources = {tenant: relayed[source] for tenant, source in keys.sources.items()}
    return copied


class KeyRelay:
    """Queues a driver's requests for keys, until the run collects them."""

    def __init__(self, keys: Keys) -> None:
        self._loop = asyncio.get_running_loop()
        self._requests: asyncio.Queue[tuple[KeyRequest, Future[KeyReply]]] = asyncio.Queue()
        self._asked: Future[KeyReply] = Future()
        for source in keys.sources.values():
            assert isinstance(source, _FromRun)
            source.relay, source.asked_at = self, time.time() - source.age_s

    def fetch(self, request: KeyRequest) -> str:
        """Asks the run for a key. It blocks, so it is called from a thread."""
        asked: Future[KeyReply] = Future()
        self._loop.call_soon_threadsafe(self._requests.put_nowait, (request, asked))
        try:
            answer = asked.result(_ANSWER_WITHIN_S)
        except TimeoutError:
            raise InputError(f"the run sent no key in {_ANSWER_WITHIN_S} s") from None
        if answer.failure:
            raise InputError(answer.failure)
        return answer.key

    async def next_request(self, answer: KeyReply | None) -> KeyRequest:
        """Takes the run's answer to the last request, and waits for the next."""
        if answer:
            self._asked.set_result(answer)
        request, self._asked = await self._requests.get()
        return request


async def serve(
    next_request: Callable[[KeyReply | None], Awaitable[KeyRequest]], keys: Keys, refresher: Refresher
) -> None:
    """Answers a driver's requests for keys, until the driver is gone."""
    answer = None
    while True:
        tenant, old_key = await next_request(answer)
        await refresher.supersede(tenant, old_key)
        key = keys.sources[tenant].key
        answer = KeyReply(key, refresher.failure(tenant) if key == old_key else None)
