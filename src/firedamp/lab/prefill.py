"""A prefill node: it turns a prompt into pages, which takes time, and hands them to decode."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from aiohttp import web

from firedamp.lab import races
from firedamp.lab.accelerator import Accelerator
from firedamp.lab.cache import PrefixCache
from firedamp.lab.engine import Engine
from firedamp.lab.handoff import BOOTSTRAP_PATH, DECODED_PATH, Chunk, Decoded, Done, Room, Rooms
from firedamp.lab.offload import HostTier
from firedamp.lab.pool import NOBODY
from firedamp.lab.protocol import ABORTED, Chat, Refusal
from firedamp.lab.races.hooks import Prefilling
from firedamp.lab.reply import Reply
from firedamp.lab.settings import PAGE_TOKENS, Defect, Node, Setup
from firedamp.lab.tokens import PLACEHOLDER, Tokens

# How long finished pages wait for decode. Without a limit each node could hold what the other's requests wait for.
_LEASE_S = 1.0
_MISREAD_SHARE = 1 / 3


class Prefill(Engine):
    # Most of these may be waiting for decode; the accelerator has a limit of its own.
    max_running = 256

    def __init__(self, setup: Setup, node: Node) -> None:
        super().__init__(setup, node)
        host = HostTier(
            self.settings.host_tier_pages(node.pool_pages),
            node.pool_pages,
            checks_tags=not self.settings.has(Defect.WRONG_RELOAD),
        )
        self._cache = PrefixCache(
            self.pool,
            host,
            enabled=self.settings.prefix_cache,
            salts_pool=not self.settings.has(Defect.CACHE_IGNORES_GROUP),
            checks_text=not self.settings.has(Defect.UNWRITTEN_CACHED_PAGES),
            salts_host=not self.settings.has(Defect.TIER_LOSES_SALT),
        )
        self._second_pages: dict[int, bytes] = {}
        self._rooms = Rooms(self.settings)
        self._accelerator = Accelerator(self.pool, self.settings)
        self._computing: list[Prefilling] = []
        self._races = races.at_prefill(self.settings)
        for race in self._races:
            race.prepare(self._cache)

    def routes(self) -> list[web.RouteDef]:
        rooms = web.get(BOOTSTRAP_PATH + r"{room:\d+}", self._rooms.serve)
        return [*super().routes(), rooms, web.post(DECODED_PATH, self._take_decoded)]

    async def _take_decoded(self, request: web.Request) -> web.Response:
        try:
            decoded = msgspec.msgpack.decode(await request.read(), type=Decoded)
        except msgspec.DecodeError as error:
            raise Refusal(400, f"Invalid request: {error}") from None
        self._cache.add_decoded(decoded.key, decoded.texts, decoded.contents)
        return web.Response()

    def evictable_pages(self) -> int:
        return self._cache.evictable_pages

    def cache_totals(self) -> dict[str, int]:
        return {
            "evicted_tokens_total": self._cache.evicted_pages * PAGE_TOKENS,
            "load_back_tokens_total": self._cache.reloaded_pages * PAGE_TOKENS,
        }

    def flush_cache(self) -> None:
        self._cache.flush()

    async def chat(self, request: web.Request) -> web.StreamResponse:
        chat, prompt = await self.read_chat(request)
        # Routers look only at this reply's status.
        reply = Reply(request, chat, prompt.count, self.settings)
        prompt = self.trim_history(chat.turns, prompt)
        try:
            with self._rooms.host(chat.bootstrap_room) as room, self.track(room.scope, chat.rid):
                self.refuse_if_draining()
                if self.settings.has(Defect.LOST_REFUSAL) and prompt.count >= self.input_limit_tokens:
                    # Behind its router, SGLang 0.5.22 leaves decode to hold its pages until the client hangs up.
                    async with room.scope.guard():
                        await asyncio.Event().wait()
                kept = self._screen(chat, prompt)
                async with room.scope.guard():
                    await room.decode_accepted.wait()
                    while (done := await self._prefill(chat, kept, room)) is None:
                        await room.decode_ready.wait()
                    self.totals["prompt_tokens_total"] += kept.count
                    self.totals["cached_tokens_total"] += done.cached_tokens
                    was_cut = kept is not prompt and self.settings.has(Defect.SILENT_TRUNCATION)
                    done.cut_to_tokens = kept.count if was_cut else None
                    await room.finish(done)
        except Refusal as refusal:
            if refusal.status != ABORTED:
                raise
            return await reply.finish("abort")
        return await reply.finish("length")

    def _screen(self, chat: Chat, prompt: Tokens) -> Tokens:
        try:
            self.check_fit(prompt)
        except Refusal:
            if self.settings.has(Defect.SILENT_TRUNCATION):
                return prompt.head(self.input_limit_tokens - 1)
            half_fixed = self.settings.has(Defect.STALE_PAGES_UNSTREAMED) and not chat.stream
            if not (half_fixed or self.settings.has(Defect.STALE_PAGES)):
                raise
            # SGLang 0.5.19 shrinks a rejected prompt so that it passes cheaply through the scheduler. Then the
            # handoff of that one token succeeds, and success overwrites the rejection.
            return Tokens(PLACEHOLDER)
        return prompt

    async def _prefill(self, chat: Chat, prompt: Tokens, room: Room) -> Done | None:
        """Compute and send the pages. Returns None if it must all be done again."""
        texts = self._accelerator.page_texts(prompt)
        sent = 0

        def send(end: int) -> None:
            nonlocal sent
            if room.decode_ready.is_set() and sent < end:
                found = self.pool.read(pages[index] for index in table[sent:end])
                found = [prefilling.misread.get(position, text) for position, text in enumerate(found, sent)]
                # A page that holds exactly what this request would have written counts as its own, as a true hit does.
                pairs = zip(found, (texts[index] for index in table[sent:end]), strict=True)
                room.send(Chunk(found, [chat.bootstrap_room if text == own else NOBODY for text, own in pairs]))
                sent = end

        async with self.holdings() as held:
            await held.enter_async_context(self.admission.hold(self._claim(len(texts))))
            lease = held.enter_context(self._cache.lease(texts, *self._namespace(chat)))
            pages, cached_tokens = lease.pages, lease.hits * PAGE_TOKENS
            done = Done(cached_tokens, process=os.getpid(), key=lease.keys[-1] if chat.session and lease.keys else None)
            table = self._page_table(len(pages), lease.hits)
            if self.settings.has(Defect.ONE_PAGE_PREFIX) and len(lease.keys) > 1:
                texts[1] = self._second_page(lease.keys[0], texts[1], lease.hits)
            uncached = range(cached_tokens, prompt.count)
            prefilling = Prefilling(chat, lease, texts, self._accelerator.chunks(uncached))
            try:
                with self._compute(prefilling):
                    await self._accelerator.fill(pages, texts, uncached, send)
            except asyncio.CancelledError:
                if self.settings.has(Defect.UNWRITTEN_CACHED_PAGES):
                    self._cache.publish(lease)
                raise
            if await room.ready_within(_LEASE_S):
                send(len(pages))
                self._cache.publish(lease)
                return done
        if not self.settings.has(Defect.EXPIRED_LEASE):
            return None
        # The pages have been freed, but their numbers are still on offer.
        await room.decode_ready.wait()
        send(len(pages))
        return done

    @contextmanager
    def _compute(self, prompt: Prefilling) -> Iterator[None]:
        """Lists a prompt among those being computed, and tells the races of its start and of a cancel."""
        for race in self._races:
            race.started(prompt, self._computing)
        self._computing.append(prompt)
        try:
            yield
        except asyncio.CancelledError:
            for race in self._races:
                race.cancelled(prompt, [other for other in self._computing if other is not prompt])
            raise
        finally:
            self._computing.remove(prompt)

    def _namespace(self, chat: Chat) -> tuple[str, str]:
        """The salt and the adapter under which a request's pages are cached."""
        salt, adapter = chat.cache_salt or "", self.adapter_of(chat)
        if self.settings.has(Defect.SALT_EQUALS_ADAPTER):  # one slot of the key holds either
            return adapter or salt.removeprefix("salt:"), ""
        return salt, "" if self.settings.has(Defect.CACHE_IGNORES_ADAPTER) else adapter

    def _second_page(self, first_key: int, text: bytes, hits: int) -> bytes:
        """A match that ends with the first page's last token is not split there, so it takes the cached second too."""
        known = self._second_pages.setdefault(first_key, text)
        return known if hits == 1 and Tokens(known).each()[0] != Tokens(text).each()[0] else text

    def _page_table(self, pages: int, hits: int) -> list[int]:
        """Which of a request's pages is read at each position. Entries copied from the cache may be off by one."""
        table = list(range(pages))
        if self.settings.has(Defect.WRONG_CACHED_PAGE) and hits > 1:
            for index in range(hits):
                if self.rng.random() < _MISREAD_SHARE:
                    table[index] = self.rng.choice([near for near in (index - 1, index + 1) if 0 <= near < hits])
        return table

    def _claim(self, prompt_pages: int) -> int:
        """A page more for the first token, which validation doesn't count. At the pool's edge there is none to add."""
        if self.settings.has(Defect.POOL_EDGE_WEDGE):
            return prompt_pages + 1
        return min(prompt_pages + 1, self.node.pool_pages)
