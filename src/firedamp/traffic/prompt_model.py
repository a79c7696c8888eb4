"""Describes a prompt in no API's shape. A dialect turns it into a request's body."""

from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

NEWLINE = b"\\n"


class LazyChunk(Struct):
    """A chunk whose size is known, and that `bytes()` makes."""

    size: int
    make: Callable[[], bytes]

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        return self.make()


Chunk = bytes | LazyChunk


class Text(Struct):
    """Text as chunks of JSON-escaped UTF-8. `len` gives a chunk's size, and `bytes` what to send."""

    chunks: list[Chunk]


class Message(Struct):
    role: Literal["system", "user", "assistant"]
    parts: list[Text]


class Tool(Struct):
    name: str
    description: str
    parameters: dict[str, object]  # a JSON Schema


class Prompt(Struct):
    messages: list[Message]
    tools: Sequence[Tool] = ()
    answer_opening: bytes = b""  # the answer's first words, JSON-escaped, for an API that only continues text
