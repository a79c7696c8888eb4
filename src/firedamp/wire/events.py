"""Decodes one JSON event of a stream, or one whole unstreamed reply.

Nearly every event fits the types below and is decoded in one call. The rest are read loosely and bent into the same
types field by field, so that one odd field does not cost the text beside it.
"""

from typing import Any

import msgspec

from firedamp.wire.values import as_count, as_list, as_name, dig, load_object, text_in


class Delta(msgspec.Struct, gc=False):
    content: str | None = None
    refusal: str | None = None  # The model's own words of refusal: generated text, like any other.
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: Any = None
    reasoning_details: Any = None  # OpenRouter's parts
    tool_calls: Any = None
    function_call: Any = None


class Choice(msgspec.Struct, gc=False):
    index: int = 0
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    error: Any = None


class Event(msgspec.Struct, gc=False):
    id: Any = None
    model: Any = None
    choices: list[Choice] | None = None
    usage: Any = None
    error: Any = None
    # SGLang and Dynamo put an error's fields at the top level.
    object: Any = None
    message: Any = None
    code: Any = None

    @property
    def is_error(self) -> bool:
        if self.error or self.object == "error":
            return True
        return not self.choices and isinstance(self.message, str) and (as_count(self.code) or 0) >= 400


_decode_typed = msgspec.json.Decoder(Event).decode


def decode_event(data: bytes) -> tuple[Event | None, bool]:
    """The event, if `data` is a JSON object, and whether every place that should hold text could be read."""
    try:
        return _decode_typed(data), True
    except (msgspec.DecodeError, ValueError, RecursionError):
        fields = load_object(data)
    if fields is None:
        return None, False
    choices = as_list(fields.get("choices"))
    event = Event(**{name: fields.get(name) for name in Event.__struct_fields__})
    if event.choices is not None:
        event.choices = [_loose_choice(choice) for choice in choices if isinstance(choice, dict)]
    holders = [*choices, *(dig(choice, name) for choice in choices for name in ("delta", "message"))]
    return event, all(holder is None or isinstance(holder, dict) for holder in holders)


def _loose_choice(fields: dict[str, Any]) -> Choice:
    reason = fields.get("finish_reason")
    return Choice(
        index=as_count(fields.get("index")) or 0,
        delta=_loose_delta(fields.get("delta")),
        message=_loose_delta(fields.get("message")),
        text=text_in(fields.get("text")),
        finish_reason=as_name(reason) or as_name(dig(reason, "type")),
        error=fields.get("error"),
    )


def _loose_delta(fields: object) -> Delta:
    return Delta(
        content=text_in(dig(fields, "content")),
        refusal=text_in(dig(fields, "refusal")),
        reasoning=text_in(dig(fields, "reasoning")),
        reasoning_content=text_in(dig(fields, "reasoning_content")),
        thinking=dig(fields, "thinking"),
        reasoning_details=dig(fields, "reasoning_details"),
        tool_calls=dig(fields, "tool_calls"),
        function_call=dig(fields, "function_call"),
    )
