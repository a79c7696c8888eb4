"""Anthropic's Messages API."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from firedamp.lab.apis.api import Api, Block, Json
from firedamp.lab.protocol import (
    ABORTED,
    Call,
    Chat,
    Common,
    Count,
    Function,
    Message,
    Part,
    Refusal,
    Tool,
    named_event,
    parse,
)
from firedamp.lab.settings import MODEL_NAME

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ABORT = Refusal(ABORTED, "The request was aborted.")


class _Block(msgspec.Struct):
    type: str
    text: str = ""
    name: str = ""
    input: Json = {}
    content: str | list[Part] = ""


class _Turn(msgspec.Struct):
    role: str
    content: str | list[_Block]

    def as_chat(self) -> Iterator[Message]:
        blocks = [_Block("text", self.content)] if isinstance(self.content, str) else self.content
        yield from (Message("tool", block.content) for block in blocks if block.type == "tool_result")
        uses = [block for block in blocks if block.type == "tool_use"]
        calls = [Call(Function(use.name, msgspec.json.encode(use.input).decode())) for use in uses]
        if (parts := [Part(block.text) for block in blocks if block.type == "text"]) or calls:
            yield Message(self.role, parts, calls)


class _Tool(msgspec.Struct):
    name: str
    input_schema: Json
    description: str = ""


class _Choice(msgspec.Struct):
    type: str


class _Request(Common, kw_only=True):
    max_tokens: Count
    messages: list[_Turn]
    system: str | list[Part] | None = None
    tools: tuple[_Tool, ...] = ()
    tool_choice: _Choice | None = None
    stop_sequences: list[str] | None = None


class MessagesApi(Api):
    path = "/v1/messages"

    @staticmethod
    def read(body: bytes) -> Chat:
        request = parse(body, _Request)
        turns = [message for turn in request.messages for message in turn.as_chat()]
        return request.as_chat(
            messages=[Message("system", request.system), *turns] if request.system and turns else turns,
            tools=[Tool.of(tool.name, tool.description, tool.input_schema) for tool in request.tools],
            tool_choice=request.tool_choice and request.tool_choice.type,
            max_tokens=request.max_tokens,
            stop=request.stop_sequences,
        ).holding("messages")

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = "invalid_request_error" if refusal.status == 400 else "api_error"
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}

    @staticmethod
    def error_events(refusal: Refusal) -> bytes:
        return named_event("error", error=MessagesApi.error(refusal)["error"])

    def whole(self, reason: str) -> Json:
        if reason == "abort":  # for which the API has no stop reason
            return self.error(_ABORT)
        content = [self._block(block, block.text) for block in self.output.blocks]
        return self._message(content) | self._stop(reason)

    def opening(self) -> bytes:
        return named_event("message_start", message=self._message([])) + named_event("ping")

    def begin(self, block: Block) -> bytes:
        return named_event("content_block_start", index=block.index, content_block=self._block(block, ""))

    def delta(self, block: Block, text: str) -> bytes:
        kind, name = {
            "reasoning": ("thinking_delta", "thinking"),
            "content": ("text_delta", "text"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        return named_event("content_block_delta", index=block.index, delta={"type": kind, name: text})

    def end(self, block: Block) -> bytes:
        return named_event("content_block_stop", index=block.index)

    def ending(self, reason: str, *, with_usage: bool) -> bytes:
        if reason == "abort":
            return self.error_events(_ABORT)
        usage = {"output_tokens": self.output.tokens} if with_usage else None
        return named_event("message_delta", delta=self._stop(reason), usage=usage) + named_event("message_stop")

    def _stop(self, reason: str) -> Json:
        matched = self.output.matched_stop
        return {"stop_reason": "stop_sequence" if matched else _STOP_REASONS[reason], "stop_sequence": matched}

    def _block(self, block: Block, text: str) -> Json:
        if block.kind != "call":
            kind = "text" if block.kind == "content" else "thinking"
            return {"type": kind, kind: text}
        arguments = {}
        with suppress(msgspec.DecodeError):  # those that the budget cut off are lost
            arguments = msgspec.json.decode(text)
        return {"type": "tool_use", "id": self.output.call_id(block), "name": block.name, "input": arguments}

    def _message(self, content: list[Json]) -> Json:
        output = self.output
        usage = {"input_tokens": output.prompt_tokens - (output.cached_tokens or 0), "output_tokens": output.tokens}
        if output.cached_tokens is not None:
            usage["cache_read_input_tokens"] = output.cached_tokens
        head = {"id": output.id, "type": "message", "role": "assistant", "model": MODEL_NAME}
        return {**head, "content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}
