"""Requests and refusals, as SGLang words them."""

from typing import Annotated, TypeVar

import msgspec
from aiohttp import web

from firedamp.lab.settings import Role

CHAT_PATH = "/v1/chat/completions"
TEXT_PATH = "/v1/completions"
REGISTER_PATH = "/register"
# Tells the lab's router which half of a pair to replace when it retries.
BLAME_HEADER = "x-lab-blame"
# Names a stream's completion, so that the router need not parse what it relays.
ID_HEADER = "x-lab-completion"
# Marks a refusal for length, so that the router need not recognise its wording.
TOO_LONG_HEADER = "x-lab-too-long"
# With `--role`, these name the router on its requests and an engine on its replies.
ROUTER_HEADER = "x-lab-router"
NODE_HEADER = "x-lab-node"
# The status of an operator's abort between nodes. A client sees 200, with `finish_reason: "abort"`.
ABORTED = 499
STREAM_END = b"data: [DONE]\n\n"

_ERROR_TYPES = {400: "BadRequestError", 502: "BadGateway", 503: "ServiceUnavailable"}

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Body = TypeVar("_Body")


class Refusal(Exception):
    def __init__(self, status: int, message: str, blame: Role | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.blame = blame

    def response(self) -> web.Response:
        headers = {BLAME_HEADER: self.blame} if self.blame else None
        return web.json_response(self._body(), status=self.status, headers=headers)

    def event(self) -> bytes:
        """The same, for a stream whose 200 has already gone out."""
        return event({"error": self._body()})

    def _body(self) -> dict[str, object]:
        kind = _ERROR_TYPES.get(self.status, "InternalServerError")
        return {"object": "error", "message": self.message, "type": kind, "param": None, "code": self.status}


class TooLong(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(400, message)

    def response(self) -> web.Response:
        response = super().response()
        response.headers[TOO_LONG_HEADER] = "1"
        return response


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def parse(body: bytes, shape: type[_Body]) -> _Body:
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(400, f"Invalid request: {error}") from None


class Part(msgspec.Struct):
    text: str = ""


class Message(msgspec.Struct):
    role: str
    content: str | list[Part] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content)
        return self.content or ""


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Chat(msgspec.Struct):
    """The fields that the lab honours. Like SGLang it ignores the others, and takes any model name."""

    bootstrap_host: str
    bootstrap_port: Annotated[int, msgspec.Meta(ge=1, le=65_535)]
    bootstrap_room: _Count
    messages: list[Message] = []
    tools: list[dict[str, object]] | None = None
    prompt: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    min_tokens: _Count | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    rid: str | None = None

    def turns(self, path: str) -> list[tuple[str, str]]:
        """The model knows only conversations, so a bare prompt becomes one turn of the user's."""
        if path == TEXT_PATH:
            if not self.prompt:
                raise Refusal(400, "Invalid request: `prompt` is missing or empty")
            return [("user", self.prompt)]
        if not self.messages:
            raise Refusal(400, "Invalid request: `messages` is missing or empty")
        definitions = [("system", msgspec.json.encode(self.tools).decode())] if self.tools else []
        return definitions + [(message.role, message.text) for message in self.messages]

    @property
    def output_budget(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class Abort(msgspec.Struct):
    rid: str = ""
    abort_all: bool = False
