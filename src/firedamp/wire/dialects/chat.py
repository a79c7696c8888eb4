"""The body of a request to either completions endpoint."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec

# Those that a gateway may reject, and that a request can do without.
OPTIONAL_FIELDS = ("stream_options", "temperature", "max_tokens")
_ROLES = (b"assistant", b"user")


class Body(NamedTuple):
    """Bytes whose length is known before they are made. The chunks can be read once."""

    size: int
    chunks: Iterable[bytes]
    stall_at: int | None = None  # after so many bytes the upload stands still, until the caller hangs up
    on_sent: Callable[[], object] = lambda: None  # called when the upload is done, or has stalled
    on_begun: Callable[[], object] = lambda: None  # called once there is a connection


def joined(turns: Sequence[Sequence[bytes]], *, as_prompt: bool) -> list[bytes]:
    """The user's and the assistant's turns as one prompt for `chat_body`. Each break closes a message and opens one."""
    breaks = [b"Answer: ", b"\\n"] if as_prompt else [b'"},{"role":"%s","content":"' % role for role in _ROLES]
    chunks = list(turns[0])
    for at, turn in enumerate(turns[1:]):
        chunks += [breaks[at % 2], *turn]
    return chunks


def chat_body(
    prompt_size: int,
    prompt: Iterable[bytes],
    *,
    model: str,
    max_tokens: int,
    stream: bool,
    temperature: float,
    extra: Mapping[str, object],
    omitted: Collection[str] = (),
    as_prompt: bool = False,
) -> Body:
    """The messages around `prompt`, which is `prompt_size` bytes and already JSON-escaped.

    `extra` adds fields or overrides any but `messages`. `omitted` names optional fields to leave out, and `as_prompt`
    sends bare text, for /v1/completions.
    """
    fields: dict[str, object] = {"model": model, "max_tokens": max_tokens, "temperature": temperature, "stream": stream}
    if stream:
        fields["stream_options"] = {"include_usage": True}
    if "max_tokens" in omitted:
        fields["max_completion_tokens"] = max_tokens
    fields = {name: value for name, value in fields.items() if name not in omitted} | dict(extra)
    fields.pop("messages", None)
    opening, tail = (b',"prompt":"', b'"}') if as_prompt else (b',"messages":[{"role":"user","content":"', b'"}]}')
    head = msgspec.json.encode(fields).removesuffix(b"}") + opening
    return Body(len(head) + prompt_size + len(tail), chain([head], prompt, [tail]))
