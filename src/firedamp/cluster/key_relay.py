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


class Answer(NamedTuple):
    key: str
    failure: str | None


class _FromRun(KeySource):
    relay: "Relay"

    def __init__(self, tenant: str, source: KeySource) -> None:
        self.name, self.key, self.refresh_every_s = source.name, source.key, source.refresh_every_s
        self.tenant, self.age_s = tenant, time.time() - source.asked_at

    def _read(self) -> str:
        return self.relay.fetch(KeyRequest(self.tenant, self.key))


def for_travel(keys: Keys) -> Keys:
    """A copy with the keys as they are now, whose sources ask the run."""
    relayed = {source: _FromRun(tenant, source) for tenant, source in keys.sources.items()}
    travelling = copy.copy(keys)
    travelling.sources = {tenant: relayed[source] for tenant, source in keys.sources.items()}
    return travelling


class Relay:
    """The driver's end."""

    def __init__(self, keys: Keys) -> None:
        self._loop = asyncio.get_running_loop()
        self._wants: asyncio.Queue[tuple[KeyRequest, Future[Answer]]] = asyncio.Queue()
        self._asked: Future[Answer] = Future()
        for source in keys.sources.values():
            assert isinstance(source, _FromRun)
            source.relay, source.asked_at = self, time.time() - source.age_s

    def fetch(self, want: KeyRequest) -> str:
        """From a thread."""
        asked: Future[Answer] = Future()
        self._loop.call_soon_threadsafe(self._wants.put_nowait, (want, asked))
        try:
            answer = asked.result(_ANSWER_WITHIN_S)
        except TimeoutError:
            raise InputError(f"the run sent no key in {_ANSWER_WITHIN_S} s") from None
        if answer.failure:
            raise InputError(answer.failure)
        return answer.key

    async def next_want(self, answer: Answer | None) -> KeyRequest:
        """Takes the answer to the last."""
        if answer:
            self._asked.set_result(answer)
        want, self._asked = await self._wants.get()
        return want


async def serve(next_want: Callable[[Answer | None], Awaitable[KeyRequest]], keys: Keys, refresher: Refresher) -> None:
    """The run's end, until the driver is gone."""
    answer = None
    while True:
        tenant, old_key = await next_want(answer)
        await refresher.supersede(tenant, old_key)
        key = keys.sources[tenant].key
        answer = Answer(key, refresher.failure(tenant) if key == old_key else None)
