"""The dialect of OpenAI's Responses API.

A stream gives its text in deltas, and then repeats it: as each part ends, as each item ends, and in the whole response.
A repeat is read only where no delta came. One that holds other text is kept as not understood, so it is searched too.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from firedamp.traffic.prompt_model import Chunk, Message, Prompt
from firedamp.wire.dialect import (
    Body,
    Dialect,
    EventStatus,
    RequestOptions,
    json_array,
    json_body,
    register_dialect,
    with_images,
    with_text,
)
from firedamp.wire.transcript import TextKind, Transcript
from firedamp.wire.values import as_count, as_json_text, as_list, as_name, dig, is_error, load_event, text_in

# By the type of a part, which is also the middle of its events' names.
_TEXTS: dict[str | None, TextKind] = {
    "output_text": "content",
    "refusal": "content",
    "reasoning_text": "reasoning",
    "reasoning_summary_text": "reasoning",
    "summary_text": "reasoning",
}
_PARTS = ("content_part", "reasoning_part", "reasoning_summary_part")
_FINISHES = {"completed": "stop", "failed": "error", "max_output_tokens": "length", "max_tokens": "length"}


class Responses(Dialect):
    name = "responses"
    path = "/v1/responses"
    optional_fields = ("store", "temperature")
    least_output_tokens = 16
    takes_tools = takes_images = True
    hides_spent_budget = True

    def body(self, prompt: Prompt, options: RequestOptions) -> Body:
        fields = options.fields(store=False) | {"max_output_tokens": options.output_tokens}
        fields.pop("input", None)
        if prompt.tools:
            fields["tools"] = [{"type": "function", **msgspec.structs.asdict(tool)} for tool in prompt.tools]
            if options.forbids_calls:
                fields["tool_choice"] = "none"
        return json_body(fields, b"input", json_array(item for each in prompt.messages for item in _items(each)))

    def read_event(self, data: bytes, transcript: Transcript) -> EventStatus:
        if (event := load_event(data)) is None:
            return "not_json"
        if event.get("object") == "response":
            return _read_response(transcript, event)
        if is_error(event):
            return "error"
        is_known = True
        match (as_name(event.get("type")) or "").split("."):
            case ["response", kind, "delta"] if kind in _TEXTS:
                transcript.add_text(_TEXTS[kind], _item_of(event), text_in(event.get("delta")))
            case ["response", "function_call_arguments", "delta"]:
                transcript.add_call(_call_of(transcript, event), None, event.get("delta"))
            case ["response", kind, "done"] if kind in _TEXTS:
                is_known = _read_part(transcript, event | {"type": kind})
            case ["response", "function_call_arguments", "done"]:
                is_known = _read_call(transcript, _call_of(transcript, event), event)
            case ["response", kind, "added" | "done"] if kind in _PARTS:
                is_known = _read_part(transcript, event.get("part"))
            case ["response", "output_item", "added"] if dig(event, "item", "type") == "function_call":
                # Its arguments follow as deltas, or else are repeated.
                transcript.add_call(_item_of(event), dig(event, "item", "name"), "")
            case ["response", "output_item", "added" | "done"]:
                is_known = _read_item(transcript, _call_of(transcript, event), event.get("item"))
            case ["response", "created" | "in_progress" | "queued"]:
                transcript.identify(dig(event, "response", "id"), dig(event, "response", "model"))
            case ["response", "completed" | "incomplete" | "failed" | "cancelled" as status]:
                return _read_response(transcript, event.get("response"), status)
            case other:
                is_known = other in (["ping"], ["keepalive"])
        return "understood" if is_known else "unknown"


def _items(message: Message) -> Iterator[list[Chunk]]:
    if message.role == "tool":
        yield with_text({"type": "function_call_output", "call_id": message.call_id}, b"output", message)
    elif message.images:
        images = ({"type": "input_image", "image_url": image.url, "detail": "auto"} for image in message.images)
        yield with_images({"type": "message", "role": "user"}, images, "input_text", message)
    elif message.parts:
        yield with_text({"type": "message", "role": message.role}, b"content", message)
    for call in message.calls:
        item = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments_text}
        yield [msgspec.json.encode(item)]


def _item_of(event: dict[str, Any]) -> int | str | None:
    """Names the item that an event is about. llama.cpp gives no index, and opens a call with no id of its item."""
    if (index := as_count(event.get("output_index"))) is not None:
        return index
    return as_name(event.get("item_id") or dig(event, "item", "id") or dig(event, "item", "call_id"))


def _call_of(transcript: Transcript, event: dict[str, Any]) -> object:
    """Names the call that an event goes on with. One that names none of those begun means the latest."""
    item = _item_of(event)
    is_another = isinstance(item, int) or item in transcript.calls
    return item if is_another else next(reversed(transcript.calls), item)


def _read_response(transcript: Transcript, response: object, event_status: str | None = None) -> EventStatus:
    transcript.identify(dig(response, "id"), dig(response, "model"))
    items, begun = as_list(dig(response, "output")), list(transcript.calls)
    known, was_streamed = [], transcript.chunks > 0
    for index, item in enumerate(items):
        call = begun.pop(0) if begun and dig(item, "type") == "function_call" else ("output", index)
        known.append(_read_item(transcript, call, item, is_new=not was_streamed))
    error = dig(response, "error")
    usage = None if error else dig(response, "usage")  # Dynamo's count for a failed response is far too high
    transcript.set_usage("prompt_tokens", dig(usage, "input_tokens"))
    transcript.set_usage("completion_tokens", dig(usage, "output_tokens"))
    transcript.set_usage("cached_tokens", dig(usage, "input_tokens_details", "cached_tokens"))
    transcript.set_usage("reasoning_tokens", dig(usage, "output_tokens_details", "reasoning_tokens"))
    status = as_name(dig(response, "status"))
    if event_status and (event_status != "completed" or status in (None, "in_progress")):
        status = event_status  # vLLM's `response.completed` may hold a response that is incomplete
    if status == "incomplete":  # with no reason, as from vLLM, the budget was spent
        status = as_name(dig(response, "incomplete_details", "reason")) or "length"
    if status and status not in ("in_progress", "queued"):
        is_call = status == "completed" and transcript.calls
        transcript.set_finish_reason("tool_calls" if is_call else _FINISHES.get(status, status))
    if error:
        transcript.error = as_json_text({"error": error})
    return "error" if error or status == "failed" else "understood" if all(known) else "unknown"


def _read_item(transcript: Transcript, call: object, item: object, *, is_new: bool = False) -> bool:
    """Reads an item of the output, and says whether all of it is now in the transcript."""
    if dig(item, "type") == "function_call":
        return _read_call(transcript, call, item)
    parts = as_list(dig(item, "summary")) + as_list(dig(item, "content"))
    known = [_read_part(transcript, part, is_new=is_new) for part in parts]
    return dig(item, "type") in ("message", "reasoning") and all(known)


def _read_part(transcript: Transcript, part: object, *, is_new: bool = False) -> bool:
    if (kind := _TEXTS.get(as_name(dig(part, "type")))) is None:
        return False
    text, so_far = text_in(dig(part, "text") or dig(part, "refusal")), transcript.run_together(kind)
    if is_new or not so_far:
        transcript.add_text(kind, transcript.chunks, text)
        return True
    return text.strip() in so_far


def _read_call(transcript: Transcript, key: object, call: object) -> bool:
    begun, arguments = transcript.calls.get(key), as_json_text(dig(call, "arguments"))
    transcript.add_call(key, None if begun and begun.name else dig(call, "name"), "")
    if not (begun and begun.arguments):
        transcript.add_call(key, None, arguments)
    elif arguments and arguments != begun.arguments:
        transcript.restate_call(key, arguments)
    return True


register_dialect(Responses())
