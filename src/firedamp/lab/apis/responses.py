"""OpenAI's Responses API. Only the router can store a response, and continue one."""

import time

import msgspec

from firedamp.lab.apis import logprobs
from firedamp.lab.apis.api import Api, Block, Json
from firedamp.lab.protocol import (
    Call,
    Chat,
    Common,
    Count,
    Function,
    Message,
    Part,
    Refusal,
    Tool,
    TopCount,
    named_event,
    parse,
)
from firedamp.lab.settings import MODEL_NAME

_STATUSES = {"stop": "completed", "tool_calls": "completed", "length": "incomplete", "abort": "cancelled"}
# For each kind of block: the middle of its events' names.
_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class _Item(msgspec.Struct):
    type: str = "message"
    role: str = "user"
    content: str | list[Part] = ""
    name: str = ""
    arguments: str = ""
    output: str | list[Part] = ""


class _Tool(msgspec.Struct):
    name: str
    description: str = ""
    parameters: Json = {}


class _Request(Common, kw_only=True):
    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    previous_response_id: str | None = None
    tools: tuple[_Tool, ...] = ()
    tool_choice: str | Json | None = None
    include: list[str] | None = None
    top_logprobs: TopCount | None = None
    stop: str | list[str] | None = None  # which SGLang adds to the API


def _as_chat(items: list[_Item]) -> list[Message]:
    messages: list[Message] = []
    for item in items:
        if item.type == "function_call":
            if not (messages and messages[-1].role == "assistant"):
                messages.append(Message("assistant"))
            messages[-1].tool_calls = [*(messages[-1].tool_calls or []), Call(Function(item.name, item.arguments))]
        elif item.type == "function_call_output":
            messages.append(Message("tool", item.output))
        elif item.type == "message":
            messages.append(Message(item.role, item.content))
    return messages


class ResponsesApi(Api):
    path = "/v1/responses"

    @staticmethod
    def read(body: bytes) -> Chat:
        request = parse(body, _Request)
        if request.previous_response_id:
            raise Refusal(400, "Invalid request: `previous_response_id` needs a response store")
        turns = _as_chat([_Item(content=request.input)] if isinstance(request.input, str) else request.input)
        return request.as_chat(
            messages=[Message("system", request.instructions), *turns] if request.instructions and turns else turns,
            tools=[Tool.of(tool.name, tool.description, tool.parameters) for tool in request.tools],
            tool_choice=request.tool_choice,
            max_tokens=request.max_output_tokens,
            stop=request.stop,
            logprobs="message.output_text.logprobs" in (request.include or ()),
            top_logprobs=request.top_logprobs,
        ).holding("input")

    @staticmethod
    def error(refusal: Refusal) -> Json:
        return {"error": refusal.body()}

    @staticmethod
    def error_events(refusal: Refusal) -> bytes:
        return named_event("error", code=str(refusal.status), message=refusal.message, param=None)

    def whole(self, reason: str) -> Json:
        output = self.output
        usage = {
            "input_tokens": output.prompt_tokens,
            "input_tokens_details": None if output.cached_tokens is None else {"cached_tokens": output.cached_tokens},
            "output_tokens": output.tokens,
            "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
            "total_tokens": output.prompt_tokens + output.tokens,
        }
        return self._response(_STATUSES[reason]) | {
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "output": [self._item(block, block.text) for block in output.blocks],
            "usage": usage,
        }

    def opening(self) -> bytes:
        return named_event("response.created", response=self._response("in_progress"))

    def begin(self, block: Block) -> bytes:
        return named_event("response.output_item.added", output_index=block.index, item=self._item(block, ""))

    def delta(self, block: Block, text: str) -> bytes:
        scores = self._logprobs(block, [text])
        return named_event(f"response.{_EVENTS[block.kind]}.delta", **self._place(block), delta=text, **scores)

    def end(self, block: Block) -> bytes:
        text = {"arguments" if block.kind == "call" else "text": block.text}
        done = named_event(f"response.{_EVENTS[block.kind]}.done", **self._place(block), **text)
        return done + named_event(
            "response.output_item.done", output_index=block.index, item=self._item(block, block.text)
        )

    def ending(self, reason: str, *, with_usage: bool) -> bytes:
        response = self.whole(reason) | ({} if with_usage else {"usage": None})
        return named_event("response.incomplete" if reason == "length" else "response.completed", response=response)

    def _response(self, status: str) -> Json:
        head = {"id": self.output.id, "object": "response", "created_at": int(time.time()), "model": MODEL_NAME}
        return {**head, "status": status, "output": []}

    def _logprobs(self, block: Block, tokens: list[str]) -> Json:
        top = self.output.top_count
        return {} if top is None or block.kind != "content" else {"logprobs": logprobs.entries(tokens, top)}

    def _place(self, block: Block) -> Json:
        return {"item_id": f"item_{self.output.id[:8]}{block.index}", "output_index": block.index, "content_index": 0}

    def _item(self, block: Block, text: str) -> Json:
        item = {"id": self._place(block)["item_id"], "status": "completed" if text else "in_progress"}
        if block.kind == "call":
            call = {"call_id": self.output.call_id(block), "name": block.name, "arguments": text}
            return item | {"type": "function_call", **call}
        scores = self._logprobs(block, block.pieces)
        content = [{"type": _EVENTS[block.kind], "text": text, "annotations": [], **scores}] if text else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}
