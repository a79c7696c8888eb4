"""The body of a chat completion request."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import NamedTuple

import msgspec


class Body(NamedTuple):
    """Bytes whose length is known before they are made. The chunks can be read once."""

    size: int
    chunks: Iterable[bytes]
    stall_at: int | None = None  # after so many bytes the upload stands still, until the caller hangs up
    on_sent: Callable[[], object] = lambda: None  # called when the upload is done, or has stalled


def chat_body(
    prompt_size: int,
    prompt: Iterable[bytes],
    *,
    model: str,
    max_tokens: int,
    stream: bool,
    temperature: float,
    extra: Mapping[str, object],
) -> Body:
    """One user message around `prompt`, which is `prompt_size` bytes and already JSON-escaped.

    `extra` adds fields or overrides any but `messages`.
    """
    fields: dict[str, object] = {"model": model, "max_tokens": max_tokens, "temperature": temperature, "stream": stream}
    if stream:
        fields["stream_options"] = {"include_usage": True}
    fields.update(extra)
    fields.pop("messages", None)
    head = msgspec.json.encode(fields).removesuffix(b"}") + b',"messages":[{"role":"user","content":"'
    tail = b'"}]}'
    return Body(len(head) + prompt_size + len(tail), chain([head], prompt, [tail]))
