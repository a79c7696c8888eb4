"""One completion on its way out, streamed or whole."""

import time
import uuid
from typing import Literal

import msgspec
from aiohttp import web

from firedamp.lab.protocol import ID_HEADER, STREAM_END, TEXT_PATH, Chat, event
from firedamp.lab.settings import MODEL_NAME

Channel = Literal["reasoning_content", "content"]


class Reply:
    """As in SGLang, no header goes out before the first token, so any earlier refusal has a status of its own."""

    def __init__(self, request: web.Request, chat: Chat, prompt_tokens: int, *, reports_cache: bool = True) -> None:
        self.id = uuid.uuid4().hex
        self.tokens: list[bytes] = []
        self.cached_tokens = 0
        self._reports_cache = reports_cache
        self._request = request
        self._chat = chat
        self._bare = request.path == TEXT_PATH
        self.prompt_tokens = prompt_tokens
        self._reasoning_tokens = 0
        self._head = {"id": self.id, "created": int(time.time()), "model": MODEL_NAME}
        self._stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", ID_HEADER: self.id})

    async def add(self, channel: Channel, token: bytes) -> None:
        self.tokens.append(token)
        self._reasoning_tokens += channel == "reasoning_content"
        if self._chat.stream:
            await self._send(self._delta({channel: token.decode(errors="replace")}))

    async def finish(self, reason: str) -> web.StreamResponse:
        if not self._chat.stream:
            return web.Response(body=msgspec.json.encode(self._whole(reason)), content_type="application/json")
        ending = self._delta({}, reason)
        if self._chat.stream_options and self._chat.stream_options.include_usage:
            ending += self._chunk([], self._usage())
        await self._send(ending + STREAM_END)
        return self._stream

    async def _send(self, events: bytes) -> None:
        if not self._stream.prepared:
            await self._stream.prepare(self._request)
            events = self._delta({"role": "assistant", "content": ""}) + events
        await self._stream.write(events)

    def _delta(self, delta: dict[str, str], reason: str | None = None) -> bytes:
        # A bare completion has one channel, so reasoning is part of its text.
        text = delta.get("reasoning_content") or delta.get("content", "")
        said = {"text": text} if self._bare else {"delta": delta}
        return self._chunk([{"index": 0, **said, "finish_reason": reason}], None)

    def _chunk(self, choices: list[object], usage: object) -> bytes:
        kind = "text_completion" if self._bare else "chat.completion.chunk"
        return event({**self._head, "object": kind, "choices": choices, "usage": usage})

    def _whole(self, reason: str) -> dict[str, object]:
        message = {
            "role": "assistant",
            "content": b"".join(self.tokens[self._reasoning_tokens :]).decode(errors="replace"),
            "reasoning_content": b"".join(self.tokens[: self._reasoning_tokens]).decode(errors="replace") or None,
        }
        said = {"text": b"".join(self.tokens).decode(errors="replace")} if self._bare else {"message": message}
        choice = {"index": 0, **said, "finish_reason": reason}
        kind = "text_completion" if self._bare else "chat.completion"
        return {**self._head, "object": kind, "choices": [choice], "usage": self._usage()}

    def _usage(self) -> dict[str, object]:
        details = {"prompt_tokens_details": {"cached_tokens": self.cached_tokens}} if self._reports_cache else {}
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": len(self.tokens),
            "total_tokens": self.prompt_tokens + len(self.tokens),
            **details,
            "reasoning_tokens": self._reasoning_tokens,
        }
