"""The dialect of Anthropic's Messages API."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from firedamp.traffic.prompt_model import Chunk, Message, Prompt
from firedamp.wire.dialect import (
    Body,
    Dialect,
    EventStatus,
    RequestOptions,
    bearer_headers,
    json_array,
    json_body,
    register_dialect,
    stated,
    with_images,
    with_text,
)
from firedamp.wire.transcript import TextKind, Transcript
from firedamp.wire.values import as_count, as_list, as_name, dig, is_error, load_event, text_in

_FINISHES: dict[str | None, str] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
# By the type of a block or of a delta: what kind of text it holds, and in which field.
_TEXTS: dict[str | None, tuple[TextKind, str]] = {
    "text": ("content", "text"),
    "text_delta": ("content", "text"),
    "thinking": ("reasoning", "thinking"),
    "thinking_delta": ("reasoning", "thinking"),
}
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class Messages(Dialect):
    name = "messages"
    path = "/v1/messages"
    optional_fields = ("temperature",)
    takes_tools = takes_images = True

    def headers(self, key: str | None) -> dict[str, str]:
        """Presents the key both ways, since vLLM and SGLang read only a bearer key."""
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {}) | bearer_headers(key)

    def asking_for(self, choices: int | None, logprobs: int | None, stop: list[str] | None) -> dict[str, object]:
        return stated(stop_sequences=stop)

    def body(self, prompt: Prompt, options: RequestOptions) -> Body:
        fields = options.fields(max_tokens=options.output_tokens)
        if prompt.tools:
            fields["tools"] = [
                {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
                for tool in prompt.tools
            ]
            if options.forbids_calls:
                fields["tool_choice"] = {"type": "none"}
        chunks = json_array(_turns([message for message in prompt.messages if message.role != "system"]))
        if system := [with_text({"type": "text"}, b"text", each) for each in prompt.messages if each.role == "system"]:
            fields.pop("system", None)
            chunks += [b',"system":', *json_array(system)]
        return json_body(fields, b"messages", chunks)

    def read_event(self, data: bytes, transcript: Transcript) -> EventStatus:
        if (event := load_event(data)) is None:
            return "not_json"
        if is_error(event):
            return "error"
        index, is_known = as_count(event.get("index")) or 0, True
        match event.get("type"):
            case "content_block_delta":
                is_known = _read_block(transcript, index, event.get("delta"))
            case "content_block_start":
                is_known = _read_block(transcript, index, event.get("content_block"))
            case "message_start":
                is_known = _read_message(transcript, event.get("message"))
            case "message_delta":
                _note_counts(transcript, event.get("usage"))
                _end(transcript, dig(event, "delta", "stop_reason"))
            case "message":
                is_known = _read_message(transcript, event)
                _end(transcript, event.get("stop_reason"))
            case other:
                is_known = other in ("content_block_stop", "message_stop", "ping")
        return "understood" if is_known else "unknown"


def _turns(messages: Sequence[Message]) -> Iterator[list[Chunk]]:
    """Yields each message as JSON. The results of one turn's calls share a message of the user's."""
    for are_results, alike in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = (
                with_text({"type": "tool_result", "tool_use_id": each.call_id}, b"content", each) for each in alike
            )
            yield [b'{"role":"user","content":', *json_array(results), b"}"]
        else:
            yield from map(_turn, alike)


def _turn(message: Message) -> list[Chunk]:
    if message.images:
        sources = ({"type": "base64", "media_type": "image/png", "data": image.png_base64} for image in message.images)
        return with_images({"role": "user"}, ({"type": "image", "source": each} for each in sources), "text", message)
    if not message.calls:
        return with_text({"role": message.role}, b"content", message)
    blocks = [with_text({"type": "text"}, b"text", message)] if message.parts else []
    for call in message.calls:
        use = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        blocks.append([msgspec.json.encode(use)])
    return [b'{"role":"assistant","content":', *json_array(blocks), b"}"]


def _read_message(transcript: Transcript, message: object) -> bool:
    transcript.identify(dig(message, "id"), dig(message, "model"))
    _note_counts(transcript, dig(message, "usage"))
    known = [_read_block(transcript, *each) for each in enumerate(as_list(dig(message, "content")))]
    return isinstance(message, dict) and all(known)


def _read_block(transcript: Transcript, index: int, block: Any) -> bool:
    """Adds a content block, or a delta of one, and says whether its type is known."""
    kind = as_name(dig(block, "type"))
    if kind in _TEXTS:
        transcript.add_text(_TEXTS[kind][0], index, text_in(block.get(_TEXTS[kind][1])))
    elif kind == "tool_use":  # which opens with an empty input, in a stream
        transcript.add_call(index, block.get("name"), block.get("input") or "")
    elif kind == "input_json_delta":
        transcript.add_call(index, None, block.get("partial_json"))
    else:
        return kind in ("signature_delta", "redacted_thinking")
    return True


def _note_counts(transcript: Transcript, usage: object) -> None:
    """Later counts replace earlier ones, unless they are only the zeros with which some gateways fill the fields."""
    counts = {name: count for name in _PROMPT_COUNTS if (count := as_count(dig(usage, name))) is not None}
    if any(counts.values()):
        transcript.pending_counts.update(counts)
    if (written := as_count(dig(usage, "output_tokens"))) is not None:
        transcript.pending_counts["output_tokens"] = written


def _end(transcript: Transcript, stop_reason: object) -> None:
    """Only now are the counts believed. Dynamo opens a stream with an estimate, which would pass for a cut prompt."""
    if reason := as_name(stop_reason):
        transcript.set_finish_reason(_FINISHES.get(reason, reason))
    if transcript.finish_reason:
        counts = transcript.pending_counts
        transcript.set_usage("prompt_tokens", sum(counts.get(name, 0) for name in _PROMPT_COUNTS) or None)
        transcript.set_usage("cached_tokens", counts.get("cache_read_input_tokens"))
        transcript.set_usage("completion_tokens", counts.get("output_tokens"))


register_dialect(Messages())
