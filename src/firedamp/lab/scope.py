"""Ending a request from outside, wherever it happens to be waiting."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from firedamp.lab.protocol import Refusal


class Scope:
    """`interrupt` makes the block under `guard` raise a refusal, even if that block has yet to start."""

    def __init__(self) -> None:
        self._reason: Refusal | None = None
        self._timeout: asyncio.Timeout | None = None

    def interrupt(self, reason: Refusal) -> None:
        if self._reason is None:
            self._reason = reason
            if self._timeout is not None:
                self._timeout.reschedule(0)

    @asynccontextmanager
    async def guard(self) -> AsyncIterator[None]:
        if self._reason is not None:
            raise self._reason
        try:
            # A timeout already knows how to tell its own cancellation from that of a client hanging up.
            async with asyncio.timeout(None) as self._timeout:
                yield
        except TimeoutError:
            if self._reason is None:
                raise
            raise self._reason from None
        finally:
            self._timeout = None
