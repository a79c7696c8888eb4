"""A decode node: it reserves pages for the prompt that it counted, has prefill fill them, and generates from them."""

import asyncio
import random
import time
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import chain, islice
from pathlib import Path

import msgspec
from aiohttp import web

from firedamp.lab import handoff, model
from firedamp.lab.engine import Engine
from firedamp.lab.protocol import ABORTED, Chat, Refusal
from firedamp.lab.reply import Channel, Reply
from firedamp.lab.scope import Scope
from firedamp.lab.tokens import Tokens, pages_for

_DEFAULT_OUTPUT_TOKENS = 4096


class Decode(Engine):
    max_running = 512

    async def chat(self, request: web.Request) -> web.StreamResponse:
        chat, prompt = await self.read_chat(request)
        reply = Reply(request, chat, prompt.count)
        scope = Scope()
        try:
            with self.track(scope, reply.id, chat.rid):
                async with handoff.connect(self.session, chat, scope) as link:
                    self.refuse_if_draining()
                    self.check_fit(prompt)
                    reason = await self._decode(chat, prompt, link, reply)
        except Refusal as refusal:
            if refusal.status != ABORTED:
                raise
            reason = "abort"
        return await reply.finish(reason)

    async def _decode(self, chat: Chat, prompt: Tokens, link: handoff.Link, reply: Reply) -> str:
        budget = self._output_budget(chat, prompt)
        async with self._pages(pages_for(prompt.count + budget)) as pages:
            boundary = pages_for(prompt.count)
            prompt_pages, output_pages = pages[:boundary], pages[boundary:]
            # Like SGLang, decode trusts that a transfer which succeeded has filled all the pages that it offered.
            transfer = await link.fetch()
            self.pool.write(prompt_pages, transfer.texts, transfer.owners)
            reply.cached_tokens = transfer.cached_tokens
            self.totals["prompt_tokens_total"] += prompt.count
            self.totals["cached_tokens_total"] += transfer.cached_tokens

            rng = random.Random(f"{self.settings.seed}/{zlib.crc32(prompt.text)}")
            draft = model.write(self.pool.read(prompt_pages), rng)
            if budget:
                self._account(reply.id, chat.bootstrap_room, prompt_pages)
            await self._emit(islice(self._sample(chat, draft), budget), reply)
            self.pool.write(output_pages, Tokens(b"".join(reply.tokens)).pages(), chat.bootstrap_room)
        return "length" if len(reply.tokens) == budget else "stop"

    def _output_budget(self, chat: Chat, prompt: Tokens) -> int:
        asked = chat.output_budget
        if asked is None:
            asked = max(_DEFAULT_OUTPUT_TOKENS, chat.min_tokens or 0)
        # Near a limit SGLang clips the budget without saying so.
        return min(asked, self.max_request_tokens - prompt.count - 2)

    @asynccontextmanager
    async def _pages(self, count: int) -> AsyncIterator[list[int]]:
        async with self.admission.hold(count):
            pages = self.pool.allocate(count)
            try:
                yield pages
            finally:
                self.pool.free(pages)

    def _sample(self, chat: Chat, draft: model.Draft) -> Iterator[tuple[Channel, bytes]]:
        reasoning_tokens = self.settings.reasoning_tokens
        for token in islice(draft.reasoning, reasoning_tokens):
            yield "reasoning_content", token
        shortfall = max((chat.min_tokens or 0) - reasoning_tokens - len(draft.answer), 0)
        for token in chain(draft.answer, islice(draft.more, None if chat.ignore_eos else shortfall)):
            yield "content", token

    async def _emit(self, tokens: Iterator[tuple[Channel, bytes]], reply: Reply) -> None:
        due_s = time.monotonic()
        for channel, token in tokens:
            due_s += self.settings.token_s
            await asyncio.sleep(max(due_s - time.monotonic(), 0))
            await reply.add(channel, token)
            self.totals["generation_tokens_total"] += 1

    def _account(self, completion_id: str, room: int, pages: list[int]) -> None:
        """Enter a request in the ledger if any page that it reads was not written for it, whatever the cause."""
        if self.settings.ledger is None:
            return
        foreign_pages = len(pages) - self.pool.owners_of(pages).count(room)
        if foreign_pages:
            entry = {"id": completion_id, "node": self.node.name, "pages": len(pages), "foreign_pages": foreign_pages}
            with Path(self.settings.ledger).open("ab") as ledger:
                ledger.write(msgspec.json.encode(entry) + b"\n")
