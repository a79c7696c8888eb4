"""A prefill node: it turns a prompt into pages, which takes time, and hands them to decode."""

import asyncio
import time

from aiohttp import web

from firedamp.lab.cache import PrefixCache
from firedamp.lab.engine import Engine
from firedamp.lab.handoff import BOOTSTRAP_PATH, Room, Rooms, Transfer
from firedamp.lab.protocol import ABORTED, Chat, Refusal
from firedamp.lab.reply import Reply
from firedamp.lab.settings import PAGE_TOKENS, Defect, Layout, Node
from firedamp.lab.tokens import PLACEHOLDER, Tokens, pages_for

_CHUNK_S = 0.025
# Attention's share: a token this far into a prompt costs twice what the first one does.
_DOUBLE_COST_TOKENS = 4 << 20


class Accelerator:
    """Time on the node's one GPU. Prompts take turns a chunk at a time, so a long one doesn't hold up the short."""

    def __init__(self, tokens_per_s: float) -> None:
        self._tokens_per_s = tokens_per_s
        self._chunk_tokens = max(round(tokens_per_s * _CHUNK_S), 1)
        self._booked_until_s = 0.0

    async def compute(self, first_token: int, end_token: int) -> None:
        for position in range(first_token, end_token, self._chunk_tokens):
            tokens = min(self._chunk_tokens, end_token - position)
            cost_s = tokens / self._tokens_per_s * (1 + position / _DOUBLE_COST_TOKENS)
            now_s = time.monotonic()
            self._booked_until_s = max(self._booked_until_s, now_s) + cost_s
            await asyncio.sleep(self._booked_until_s - now_s)


class Prefill(Engine):
    max_running = 16

    def __init__(self, layout: Layout, node: Node) -> None:
        super().__init__(layout, node)
        self._cache = PrefixCache(self.pool)
        self._rooms = Rooms()
        self._accelerator = Accelerator(self.settings.prefill_tokens_per_s)

    def routes(self) -> list[web.RouteDef]:
        return [*super().routes(), web.get(BOOTSTRAP_PATH + r"{room:\d+}", self._rooms.serve)]

    def evictable_pages(self) -> int:
        return self._cache.evictable_pages

    def flush_cache(self) -> None:
        self._cache.flush()

    async def chat(self, request: web.Request) -> web.StreamResponse:
        chat, prompt = await self.read_chat(request)
        # Routers look only at this reply's status.
        reply = Reply(request, chat, prompt.count)
        try:
            with self._rooms.host(chat.bootstrap_room) as room, self.track(room.scope, chat.rid):
                self.refuse_if_draining()
                prompt = self._screen(prompt)
                async with room.scope.guard():
                    await room.decode_ready.wait()
                    await self._prefill(chat, prompt, room)
        except Refusal as refusal:
            if refusal.status != ABORTED:
                raise
            return await reply.finish("abort")
        return await reply.finish("length")

    def _screen(self, prompt: Tokens) -> Tokens:
        try:
            self.check_fit(prompt)
        except Refusal:
            if not self.settings.has(Defect.STALE_PAGES):
                raise
            # SGLang 0.5.19 shrinks a rejected prompt so that it passes cheaply through the scheduler. Then the
            # handoff of that one token succeeds, and success overwrites the rejection.
            return Tokens(PLACEHOLDER)
        return prompt

    async def _prefill(self, chat: Chat, prompt: Tokens, room: Room) -> None:
        async with self.admission.hold(pages_for(prompt.count)):
            texts = prompt.pages()
            with self._cache.lease(texts, chat.cache_salt or "") as lease:
                hits = len(lease.reused)
                await self._accelerator.compute(hits * PAGE_TOKENS, prompt.count)
                self.pool.write(lease.fresh, texts[hits:], chat.bootstrap_room)
                self._cache.publish(lease)
                self.totals["prompt_tokens_total"] += prompt.count
                self.totals["cached_tokens_total"] += hits * PAGE_TOKENS
                # A true hit holds exactly what this request would have written, so it counts as the request's own.
                owners = [chat.bootstrap_room] * hits + self.pool.owners_of(lease.fresh)
                await room.deliver(Transfer(self.pool.read(lease.reused + lease.fresh), owners, hits * PAGE_TOKENS))
