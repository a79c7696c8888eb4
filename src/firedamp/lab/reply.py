"""One completion on its way out, streamed or whole, in the API that it was asked in."""

import uuid
from typing import Literal

import msgspec
from aiohttp import web

from firedamp.lab.apis import APIS
from firedamp.lab.apis.api import Api, Block, Output
from firedamp.lab.protocol import ID_HEADER, Chat
from firedamp.lab.settings import Defect, Settings

# A `call` token is a tool's name, and opens a call whose `arguments` follow.
Channel = Literal["reasoning", "content", "call", "arguments"]

_HELD_TOKENS = 3  # of a call's arguments, in case they turn out to open the tag that ends it


class Choice:
    """Sorts one choice's tokens into blocks, and makes the events that stream them."""

    def __init__(self, api: Api, chat: Chat, settings: Settings) -> None:
        self.api = api
        self.output = api.output
        self.tokens: list[bytes] = []
        self._streams = bool(chat.stream)
        self._flushes_arguments = not settings.has(Defect.CUT_TOOL_ARGUMENTS)
        self._held: list[bytes] = []

    def add(self, channel: Channel, token: bytes) -> bytes:
        self.tokens.append(token)
        self.output.tokens += 1
        blocks, events = self.output.blocks, b""
        kind = "call" if channel == "arguments" else channel
        if channel == "call" or not blocks or blocks[-1].kind != kind:
            events = self.end_block()
            blocks.append(Block(kind, len(blocks), token.decode(errors="replace") if channel == "call" else ""))
            events += self.api.begin(blocks[-1])
        if channel != "call":
            self._held.append(token)
            events += self._release(_HELD_TOKENS if channel == "arguments" and self._streams else 0)
        return events

    def end_block(self) -> bytes:
        if not self.output.blocks:
            return b""
        if not self._flushes_arguments:
            self._held.clear()
        return self._release(0) + self.api.end(self.output.blocks[-1])

    def _release(self, kept: int) -> bytes:
        """Passes on all but so many of the tokens that are held."""
        block, events = self.output.blocks[-1], b""
        while len(self._held) > kept:
            block.tokens.append(token := self._held.pop(0))
            events += self.api.delta(block, token.decode(errors="replace")) if self._streams else b""
        return events


class Reply:
    """As in SGLang, no header goes out before the first token, so any earlier refusal has a status of its own."""

    def __init__(self, request: web.Request, chat: Chat, prompt_tokens: int, settings: Settings) -> None:
        name = uuid.uuid4().hex
        outputs = [Output(name, prompt_tokens, top_count=chat.top_count, index=at) for at in range(chat.choices)]
        self.output, self.output.forks = outputs[0], outputs[1:]
        self.choices = [Choice(APIS[request.path](output), chat, settings) for output in outputs]
        self.api = self.choices[0].api
        self._request = request
        self._chat = chat
        self._stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", ID_HEADER: name})

    async def add(self, channel: Channel, token: bytes, index: int = 0) -> None:
        events = self.choices[index].add(channel, token)
        if self._chat.stream and events:
            await self._send(events)

    async def finish(self, reason: str) -> web.StreamResponse:
        """Ends the reply. The reason is for the choices that have none yet."""
        for output in (choice.output for choice in self.choices):
            own = output.reason or reason
            output.reason = "tool_calls" if own == "stop" and output.of("call") else own
        reason = self.output.reason or reason
        if not self._chat.stream:
            return web.Response(body=msgspec.json.encode(self.api.whole(reason)), content_type="application/json")
        with_usage = bool(self._chat.stream_options and self._chat.stream_options.include_usage)
        ends = b"".join(choice.end_block() for choice in self.choices)
        await self._send(ends + self.api.ending(reason, with_usage=with_usage))
        return self._stream

    async def _send(self, events: bytes) -> None:
        if not self._stream.prepared:
            await self._stream.prepare(self._request)
            events = self.api.opening() + events
        await self._stream.write(events)
