"""A prefill node's one GPU: the time that a prompt takes, and the writes that fill its pages."""

import asyncio
import time
from collections.abc import Callable, Sequence

from firedamp.lab.pool import NOBODY, Pool
from firedamp.lab.settings import PAGE_TOKENS, Defect, Settings
from firedamp.lab.tokens import Tokens

_CHUNK_S = 0.025
_FEWEST_CHUNK_PAGES = 4
_PROMPTS_AT_ONCE = 16
# Attention's share: a token this far into a prompt costs twice what the first one does.
_DOUBLE_COST_TOKENS = 4 << 20


class Accelerator:
    """Prompts take turns a chunk at a time, so a long one doesn't hold up the short."""

    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool = pool
        self._settings = settings
        self._chunk_tokens = max(round(settings.prefill_tokens_per_s * _CHUNK_S), 1)
        self._turns = asyncio.Semaphore(_PROMPTS_AT_ONCE)
        self._booked_until_s = 0.0
        # By page, the writes that were launched and have yet to land.
        self._launched: dict[int, list[bytes]] = {}

    def page_texts(self, prompt: Tokens) -> list[bytes]:
        """What each page of a prompt will hold, once it is computed."""
        texts = prompt.pages()
        if not self._settings.has(Defect.CHUNK_BOUNDARY):
            return texts
        # The kernel's chunks are a power of two long. At both ends of one its offset is a page too far in.
        chunk_pages = max((1 << self._chunk_tokens.bit_length() - 1) // PAGE_TOKENS, _FEWEST_CHUNK_PAGES)
        for boundary in range(chunk_pages, len(texts), chunk_pages):
            texts[boundary - 1] = texts[boundary - 2]
            texts[boundary] = texts[boundary + 1 if boundary + 1 < len(texts) else boundary - 1]
        return texts

    def chunks(self, tokens: range) -> int:
        return len(tokens[:: self._chunk_tokens])

    async def fill(
        self, pages: Sequence[int], texts: Sequence[bytes], tokens: range, progress: Callable[[int], None]
    ) -> None:
        """Compute these tokens of a prompt. After each chunk, `progress` hears how many of its pages are complete."""
        filled = tokens.start // PAGE_TOKENS
        for page, text in zip(pages[filled:], texts[filled:], strict=True):
            self._launched.setdefault(page, []).append(text)
        try:
            async with self._turns:
                for position in tokens[:: self._chunk_tokens]:
                    end = min(position + self._chunk_tokens, tokens.stop)
                    await self._spend(position, end)
                    complete = len(pages) if end == tokens.stop else end // PAGE_TOKENS
                    self._land(pages[filled:complete])
                    filled = complete
                    progress(filled)
        finally:
            # A cancelled prompt is about to give its pages up, so what it launched must never land.
            if not self._settings.has(Defect.LATE_WRITE):
                for page in pages[filled:]:
                    del self._launched[page]

    async def _spend(self, position: int, end: int) -> None:
        cost_s = (end - position) / self._settings.prefill_tokens_per_s * (1 + position / _DOUBLE_COST_TOKENS)
        now_s = time.monotonic()
        self._booked_until_s = max(self._booked_until_s, now_s) + cost_s
        await asyncio.sleep(self._booked_until_s - now_s)

    def _land(self, pages: Sequence[int]) -> None:
        for page in pages:
            # The running prompt goes first, and a write that nobody waits for after it.
            for text in reversed(self._launched.pop(page)):
                self._pool.write([page], [text], NOBODY)
