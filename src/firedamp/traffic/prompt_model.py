"""Describes a prompt in no API's shape. A dialect turns it into a request's body."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct


class Text(Struct):
    """Text as chunks that are ready to send: UTF-8, JSON-escaped, and shared between requests, so never copied."""

    chunks: list[bytes]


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
