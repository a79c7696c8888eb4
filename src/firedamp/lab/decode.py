"""A decode node: it reserves pages for the prompt that it counted, has prefill fill them, and generates from them."""

import asyncio
import os
import random
import time
import zlib
from itertools import islice
from pathlib import Path

import msgspec
from aiohttp import web

from firedamp.lab import handoff, model, races, salad
from firedamp.lab.apis.api import Output
from firedamp.lab.batch import Batch
from firedamp.lab.engine import Engine
from firedamp.lab.generation import Generation
from firedamp.lab.protocol import ABORTED, RELEASE_PATH, Chat, Refusal, Released
from firedamp.lab.reply import Channel, Reply
from firedamp.lab.scope import Scope
from firedamp.lab.settings import Defect, Node, Setup
from firedamp.lab.stopping import Sampled, until_stop
from firedamp.lab.tokens import Tokens, pages_for

_DEFAULT_OUTPUT_TOKENS = 4096
_DECAYS_AFTER_TOKENS = 48


class Decode(Engine):
    max_running = 48

    def __init__(self, setup: Setup, node: Node) -> None:
        super().__init__(setup, node)
        self._batch = Batch(restores_order=not self.settings.has(Defect.BATCH_MIXUP))
        self._peers: dict[tuple[str, int], int] = {}
        self._traits = model.Traits(self.settings.miss_rate, self.settings.slip_rate, self.settings.chatty)
        self._races = races.at_decode(self.settings)
        self._generations: list[Generation] = []

    def routes(self) -> list[web.RouteDef]:
        return [*super().routes(), web.post(RELEASE_PATH + r"{room:\d+}", self._release)]

    async def _release(self, request: web.Request) -> web.Response:
        for scope, names in self._live.items():
            if request.path in names:
                scope.interrupt(Released())
        return web.Response()

    async def chat(self, request: web.Request) -> web.StreamResponse:
        chat, prompt = await self.read_chat(request)
        reply = Reply(request, chat, prompt.count, self.settings)
        prompt = self.trim_history(chat.turns, prompt)
        scope = Scope()
        try:
            with self.track(scope, reply.output.id, f"{RELEASE_PATH}{chat.bootstrap_room}", chat.rid):
                async with handoff.connect(self.session, chat, scope, self.settings) as link:
                    self.refuse_if_draining()
                    self.check_fit(prompt)
                    await self._decode(chat, prompt, link, reply)
        except Refusal as refusal:
            if refusal.status != ABORTED:
                raise
            if not isinstance(refusal, Released):
                return await reply.finish("abort")
        return await reply.finish("stop")

    async def _decode(self, chat: Chat, prompt: Tokens, link: handoff.Link, reply: Reply) -> None:
        budget = self._output_budget(chat, prompt)
        count, boundary = pages_for(prompt.count + budget), pages_for(prompt.count)
        async with self.holdings() as held:
            await held.enter_async_context(self.admission.hold(count, lambda: link.send(handoff.Queued())))
            pages = self.pool.allocate(count)
            held.callback(self.pool.free, pages)
            # The pages freed last go at the end, which a transfer reaches last: a gap there holds recent text.
            in_order = pages[::-1]
            prompt_pages, output_pages = in_order[:boundary], in_order[boundary:]
            # Like SGLang, decode trusts that a transfer which succeeded has filled all the pages that it offered.
            done = await link.fetch(self.pool, prompt_pages)
            self._note_peer(chat, done.process)
            if done.cut_to_tokens is not None:
                reply.output.prompt_tokens = done.cut_to_tokens
                del prompt_pages[pages_for(done.cut_to_tokens) :]
            reply.output.cached_tokens = None if self.settings.has(Defect.DROPPED_HISTORY) else done.cached_tokens
            self.totals["prompt_tokens_total"] += reply.output.prompt_tokens
            self.totals["cached_tokens_total"] += done.cached_tokens

            with self._batch.join(prompt_pages, adapter := self.adapter_of(chat)) as read_pages:
                adapter = self._batch.first_adapter if self.settings.has(Defect.ADAPTER_MIXUP) else adapter
                if budget:
                    self._account(reply.output.id, chat.bootstrap_room, read_pages)

                def sample(index: int) -> Sampled:
                    return self._choose(chat, prompt, read_pages, adapter, reply.choices[index].output, budget)

                pending = {index: sample(index) for index in range(chat.choices)}
                await self._generate(Generation(chat, reply, prompt.count, read_pages, sample, pending), budget)
            answer = b"".join(reply.choices[0].tokens)
            self.pool.write(output_pages, Tokens(answer).pages(), chat.bootstrap_room)
            last_page = self.pool.read(prompt_pages[-1:])[0]
        if done.key is not None:
            await self._offer(chat, done.key, Tokens(last_page + answer).pages())

    def _choose(
        self, chat: Chat, prompt: Tokens, pages: list[int], adapter: str, output: Output, budget: int
    ) -> Sampled:
        """The tokens that a choice gets from what the pages hold now. Choices differ only if they are sampled."""
        seed = f"{self.settings.seed}/{zlib.crc32(prompt.text)}"
        rng = random.Random(f"{seed}/{output.index}" if output.index and chat.temperature else seed)
        story_seed = None if chat.temperature else f"{seed}/{adapter}"
        draft = model.write(self.pool.read(pages), rng, self._traits, budget, story_seed)
        tokens: Sampled = islice(self._sample(chat, draft), budget - output.tokens)
        if self.settings.has(Defect.DECODE_DECAY):
            tokens = self._decayed(tokens)
        if self.settings.has(Defect.BATCH_CORRUPTION) and self.rng.random() < self.settings.corruption_rate:
            tokens = self._overwritten(tokens)
        return until_stop(tokens, chat.stops, output) if chat.stops else tokens

    async def _generate(self, request: Generation, budget: int) -> None:
        for race in self._races:
            race.joined(request, self._generations, self.pool)
        self._generations.append(request)
        try:
            await self._emit(request, budget)
        except (asyncio.CancelledError, ConnectionError):
            for race in self._races:
                race.cancelled(request)
            raise
        finally:
            self._generations.remove(request)
        for race in self._races:
            await race.finished(request, self._generations)

    async def _offer(self, chat: Chat, key: int, pages: list[bytes]) -> None:
        """Offers the full pages from the prompt's last on. Those that decode alone wrote may be copied one off."""
        texts = pages[:-1]
        contents = [pages[0], *pages[2:]] if self.settings.has(Defect.WRONG_DECODED_PAGE) else texts
        if texts:
            await handoff.offer(self.session, chat, handoff.Decoded(key, texts, contents), self.settings)

    def _note_peer(self, chat: Chat, process: int) -> None:
        """What decode knew of a prefill node's memory is void once that node has restarted."""
        known = self._peers.setdefault((chat.bootstrap_host, chat.bootstrap_port), process)
        if known != process and self.settings.has(Defect.RESTART_CRASHES_DECODE):
            os._exit(1)

    def _output_budget(self, chat: Chat, prompt: Tokens) -> int:
        asked = chat.output_budget
        if asked is None:
            asked = max(_DEFAULT_OUTPUT_TOKENS, chat.min_tokens or 0)
        # Near a limit SGLang clips the budget without saying so.
        return min(asked, self.max_request_tokens - prompt.count - 2)

    def _sample(self, chat: Chat, draft: model.Draft) -> Sampled:
        reasoning_tokens = self.settings.reasoning_tokens
        for token in islice(draft.reasoning, reasoning_tokens):
            yield "reasoning", token
        said: list[tuple[Channel, bytes]] = [("content", token) for token in draft.answer]
        for call in draft.calls:
            if chat.tools and chat.tool_choice != "none":
                said.append(("call", call.name))
                said += [("arguments", token) for token in Tokens(call.arguments).each()]
            else:  # no parser looks for it
                said += [("content", token) for token in Tokens(call.as_text()).each()]
        yield from said
        shortfall = max((chat.min_tokens or 0) - reasoning_tokens - len(said), 0)
        for token in islice(draft.more, None if chat.ignore_eos else shortfall):
            yield "content", token

    def _decayed(self, tokens: Sampled) -> Sampled:
        """Keeps sound state for only the start of an answer. Later steps read whatever lies beyond it."""
        sound_tokens = self.settings.reasoning_tokens + _DECAYS_AFTER_TOKENS
        for position, (channel, token) in enumerate(tokens):
            yield channel, token if position < sound_tokens else salad.token(self.rng)

    def _overwritten(self, tokens: Sampled) -> Sampled:
        """Lets another row of the batch write over this request's state, which is read from a random position on."""
        planned = list(tokens)
        spoilt_from = int(self.rng.random() * len(planned))
        has_shared = False
        for position, (channel, token) in enumerate(planned):
            has_shared |= self._batch.is_shared
            yield channel, salad.token(self.rng) if has_shared and position >= spoilt_from else token

    async def _emit(self, request: Generation, budget: int) -> None:
        """Each step gives a token to every choice that has not ended."""
        due_s = time.monotonic()
        while step := _next_tokens(request, budget):
            due_s += self.settings.token_s * self._batch.slowdown
            await asyncio.sleep(max(due_s - time.monotonic(), 0))
            for channel, token, index in step:
                await request.reply.add(channel, token, index)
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


def _next_tokens(request: Generation, budget: int) -> list[tuple[Channel, bytes, int]]:
    """Takes a token for each choice, and ends those that have none left."""
    step = []
    for index, tokens in list(request.pending.items()):
        output = request.reply.choices[index].output
        if output.tokens < budget and (sampled := next(tokens, None)):
            step.append((*sampled, index))
        else:
            del request.pending[index]
            output.reason = "length" if output.tokens >= budget and not output.matched_stop else "stop"
    return step
