"""Defines `Dialect`, which holds all that differs between APIs. Each is one file in dialects/, and does no I/O."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal, NamedTuple, Protocol

import msgspec

from firedamp.spec.registry import Registry
from firedamp.spec.target import ENDPOINTS
from firedamp.traffic.prompt_model import Chunk, LazyChunk, Message, Prompt
from firedamp.wire.transcript import Transcript

# An event that is anything but "understood" is kept whole in the reply's `error`, which is searched for marks too.
EventStatus = Literal["understood", "error", "unknown", "not_json"]
# Among the omitted fields, it says that the target takes tools only if the model is told to call none.
AUTO_TOOL_CHOICE = "tool_choice=auto"


class RequestOptions(msgspec.Struct):
    model: str
    output_tokens: int
    stream: bool
    temperature: float
    extra: Mapping[str, object] = {}  # fields to send as they are, over the dialect's own
    omitted: Collection[str] = ()  # those of the dialect's optional fields that the target rejects

    @property
    def forbids_calls(self) -> bool:
        return AUTO_TOOL_CHOICE in self.omitted

    def fields(self, **own: object) -> dict[str, object]:
        """Returns the fields that every API has and a dialect's `own`, less the omitted ones, under the extra ones."""
        fields = {"model": self.model, "temperature": self.temperature, "stream": self.stream} | own
        return {name: value for name, value in fields.items() if name not in self.omitted} | dict(self.extra)


class Body(NamedTuple):
    """A request's bytes, in chunks that are read once and add up to `size`."""

    size: int
    chunks: Iterable[bytes | memoryview]
    stall_at: int | None = None  # after so many bytes the upload stands still, until the caller hangs up
    on_sent: Callable[[], object] = lambda: None  # called when the upload is done, or has stalled
    on_begun: Callable[[], object] = lambda: None  # called once there is a connection


def json_body(fields: Mapping[str, object], name: bytes, value: list[Chunk]) -> Body:
    """Builds a JSON object of `fields` and one more, `name`, whose `value` is chunks of JSON, made as they are sent."""
    chunks: list[Chunk] = [msgspec.json.encode(fields)[:-1] + (b',"%s":' if fields else b'"%s":') % name, *value, b"}"]
    return Body(sum(map(len, chunks)), (each.make() if isinstance(each, LazyChunk) else each for each in chunks))


def json_array(items: Iterable[list[Chunk]]) -> list[Chunk]:
    chunks: list[Chunk] = []
    for item in items:
        chunks += [b",", *item]
    return [b"[", *chunks[1:], b"]"]


def with_text(fields: Mapping[str, object], name: bytes, message: Message) -> list[Chunk]:
    """Builds a JSON object of `fields`, of which there must be some, and of the message's text under `name`."""
    chunks: list[Chunk] = [b'%s,"%s":"' % (msgspec.json.encode(fields)[:-1], name)]
    for part in message.parts:
        chunks += part.chunks
    chunks.append(b'"}')
    return chunks


def with_images(
    fields: Mapping[str, object], images: Iterable[object], text_type: str, message: Message
) -> list[Chunk]:
    """Builds a JSON object of `fields`, whose `content` is these parts and then the message's text."""
    parts: list[list[Chunk]] = [[msgspec.json.encode(image)] for image in images]
    parts.append(with_text({"type": text_type}, b"text", message))
    return [msgspec.json.encode(fields)[:-1] + b',"content":', *json_array(parts), b"}"]


def stated(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}


def bearer_headers(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


class Dialect(Protocol):
    """One API. A single instance serves every request, so it keeps no state."""

    name: str  # as a target file's `endpoint` gives it, in lower case
    path: str
    optional_fields: tuple[str, ...] = ()  # that a gateway may reject, and that a request can do without
    least_output_tokens: int = 1  # that it lets a request ask for
    takes_tools: bool = False
    takes_images: bool = False
    continues_text: bool = False  # it has no chat template, so `check` tries it only as a target's own API
    hides_spent_budget: bool = False  # servers may say of an answer that its budget cut off that it stopped

    def headers(self, key: str | None) -> dict[str, str]:
        """Returns the headers that present the key, and any that the API always needs."""
        return bearer_headers(key)

    def asking_for(self, choices: int | None, logprobs: int | None, stop: list[str] | None) -> dict[str, object]:
        """Returns the fields that ask for those of these that are given, and that the API has."""
        return {}

    def body(self, prompt: Prompt, options: RequestOptions) -> Body: ...

    def read_event(self, data: bytes, transcript: Transcript) -> EventStatus:
        """Adds one event of a stream, or a whole unstreamed reply, to the transcript. It must never raise."""


def options_of(dialect: Dialect) -> set[str]:
    """Returns which of `choices`, `logprobs` and `stop` an API has."""
    fields = {
        "choices": dialect.asking_for(2, None, None),
        "logprobs": dialect.asking_for(None, 1, None),
        "stop": dialect.asking_for(None, None, ["."]),
    }
    return {option for option in fields if fields[option]}


DIALECTS: Registry[Dialect] = ENDPOINTS


def register_dialect(dialect: Dialect) -> None:
    DIALECTS.add(dialect.name, dialect)
