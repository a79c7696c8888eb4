"""OpenAI's chat completions and completions, as SGLang serves them."""

import time
from collections.abc import Sequence
from typing import Self

from firedamp.lab.apis import logprobs
from firedamp.lab.apis.api import Api, Block, Json, Output
from firedamp.lab.protocol import Chat, Message, Refusal, TopCount, event, parse
from firedamp.lab.settings import MODEL_NAME

_STREAM_END = b"data: [DONE]\n\n"


class _Text(Chat, kw_only=True):
    prompt: str = ""
    logprobs: bool | TopCount | None = None  # type: ignore[assignment]

    @property
    def top_count(self) -> int | None:
        """This API gives the count in `logprobs` itself."""
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)


class ChatApi(Api):
    path = "/v1/chat/completions"
    objects = "chat.completion", "chat.completion.chunk"

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._head = {"id": output.id, "created": int(time.time()), "model": MODEL_NAME}

    @staticmethod
    def read(body: bytes) -> Chat:
        return parse(body, Chat).holding("messages")

    @staticmethod
    def error(refusal: Refusal) -> Json:
        return refusal.body()

    @staticmethod
    def error_events(refusal: Refusal) -> bytes:
        return event({"error": refusal.body()}) + _STREAM_END

    def whole(self, reason: str) -> Json:
        choices = [api._whole_choice(api.output.reason or reason) for api in self._each_choice()]
        return {**self._head, "object": self.objects[0], "choices": choices, "usage": self._usage()}

    def opening(self) -> bytes:
        return b"".join(api._choice({"role": "assistant", "content": ""}) for api in self._each_choice())

    def begin(self, block: Block) -> bytes:
        return self._choice({"tool_calls": [self._call(block, "")]}) if block.kind == "call" else b""

    def delta(self, block: Block, text: str) -> bytes:
        if block.kind == "call":
            return self._choice({"tool_calls": [{"index": self._number(block), "function": {"arguments": text}}]})
        delta: Json = {"content" if block.kind == "content" else "reasoning_content": text}
        return self._choice(delta, tokens=[text] if self._is_scored(block) else [])

    def end(self, block: Block) -> bytes:
        return b""

    def ending(self, reason: str, *, with_usage: bool) -> bytes:
        endings = b"".join(api._choice({}, api.output.reason or reason) for api in self._each_choice())
        return endings + (self._chunk([], self._usage()) if with_usage else b"") + _STREAM_END

    def _each_choice(self) -> list[Self]:
        return [self, *map(type(self), self.output.forks)]

    def _whole_choice(self, reason: str) -> Json:
        tokens = [piece for block in self.output.blocks if self._is_scored(block) for piece in block.pieces]
        return self._described(self._said_whole(), reason, tokens)

    def _described(self, said: Json, reason: str | None, tokens: Sequence[str]) -> Json:
        output = self.output
        choice = {"index": output.index, **said, "finish_reason": reason}
        if output.top_count is not None:
            choice["logprobs"] = self._logprobs(list(tokens), output.top_count) if tokens else None
        if reason and output.matched_stop:
            choice["matched_stop"] = output.matched_stop
        return choice

    def _is_scored(self, block: Block) -> bool:
        return block.kind == "content"

    def _logprobs(self, tokens: list[str], top: int) -> Json:
        return {"content": logprobs.entries(tokens, top)}

    def _said_whole(self) -> Json:
        output = self.output
        content, reasoning = ("".join(block.text for block in output.of(kind)) for kind in ("content", "reasoning"))
        message: Json = {"role": "assistant", "content": content, "reasoning_content": reasoning or None}
        if calls := output.of("call"):
            message["tool_calls"] = [self._call(block, block.text) for block in calls]
        return {"message": message}

    def _said(self, delta: Json) -> Json:
        return {"delta": delta}

    def _number(self, call: Block) -> int:
        return sum(block.index < call.index for block in self.output.of("call"))

    def _call(self, block: Block, arguments: str) -> Json:
        function = {"name": block.name, "arguments": arguments}
        return {
            "index": self._number(block),
            "id": self.output.call_id(block),
            "type": "function",
            "function": function,
        }

    def _choice(self, delta: Json, reason: str | None = None, tokens: Sequence[str] = ()) -> bytes:
        return self._chunk([self._described(self._said(delta), reason, tokens)], None)

    def _chunk(self, choices: list[object], usage: object) -> bytes:
        return event({**self._head, "object": self.objects[1], "choices": choices, "usage": usage})

    def _usage(self) -> Json:
        output = self.output
        choices = [output, *output.forks]
        tokens = sum(choice.tokens for choice in choices)
        details = {"prompt_tokens_details": {"cached_tokens": output.cached_tokens}}
        return {
            "prompt_tokens": output.prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": output.prompt_tokens + tokens,
            **({} if output.cached_tokens is None else details),
            "reasoning_tokens": sum(choice.reasoning_tokens for choice in choices),
        }


class TextApi(ChatApi):
    """A bare completion has one channel, so reasoning is part of its text."""

    path = "/v1/completions"
    objects = "text_completion", "text_completion"

    @staticmethod
    def read(body: bytes) -> Chat:
        """The model knows only conversations, so a bare prompt becomes one turn of the user's."""
        text = parse(body, _Text)
        text.messages, text.tools = [Message("user", text.prompt)] if text.prompt else [], None
        return text.holding("prompt")

    def _is_scored(self, block: Block) -> bool:
        return True

    def _logprobs(self, tokens: list[str], top: int) -> Json:
        return logprobs.columns(tokens, top)

    def _said_whole(self) -> Json:
        return {"text": "".join(block.text for block in self.output.blocks)}

    def _said(self, delta: Json) -> Json:
        return {"text": delta.get("reasoning_content") or delta.get("content", "")}
