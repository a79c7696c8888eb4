"""Requests and refusals, as SGLang words them."""

from typing import Annotated, Any, Self, TypeVar

import msgspec
from aiohttp import web

from firedamp.lab.settings import Role

REGISTER_PATH = "/register"
# Followed by a room's number, this tells decode that the room's request has finished.
RELEASE_PATH = "/release/"
# Tells the lab's router which half of a pair to replace when it retries.
BLAME_HEADER = "x-lab-blame"
# Names a stream's completion, so that the router need not parse what it relays.
ID_HEADER = "x-lab-completion"
# Marks a refusal for length, so that the router need not recognise its wording.
TOO_LONG_HEADER = "x-lab-too-long"
# Names the prefill node on a reply, and chooses it on a request.
REPLICA_HEADER = "x-lab-replica"
# With `--role`, these name the router on its requests and an engine on its replies.
ROUTER_HEADER = "x-lab-router"
NODE_HEADER = "x-lab-node"
# The status of an operator's abort between nodes. A client sees 200, with `finish_reason: "abort"`.
ABORTED = 499

_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 502: "BadGateway", 503: "ServiceUnavailable"}

Count = Annotated[int, msgspec.Meta(ge=0)]
TopCount = Annotated[int, msgspec.Meta(ge=0, le=20)]
_Body = TypeVar("_Body")


class Refusal(Exception):
    def __init__(self, status: int, message: str, blame: Role | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.blame = blame

    def response(self, body: dict[str, object]) -> web.Response:
        headers = {BLAME_HEADER: self.blame} if self.blame else None
        return web.json_response(body, status=self.status, headers=headers)

    def body(self) -> dict[str, object]:
        kind = _ERROR_TYPES.get(self.status, "InternalServerError")
        return {"object": "error", "message": self.message, "type": kind, "param": None, "code": self.status}


class TooLong(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(400, message)

    def response(self, body: dict[str, object]) -> web.Response:
        response = super().response(body)
        response.headers[TOO_LONG_HEADER] = "1"
        return response


class Released(Refusal):
    """Ends a request that the router takes to have finished."""

    def __init__(self) -> None:
        super().__init__(ABORTED, "Released.")


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def named_event(kind: str, /, **fields: object) -> bytes:
    return b"event: %b\n" % kind.encode() + event({"type": kind, **fields})


def parse(body: bytes, shape: type[_Body]) -> _Body:
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(400, f"Invalid request: {error}") from None


class Part(msgspec.Struct):
    text: str = ""


class Function(msgspec.Struct):
    name: str
    arguments: str


class Call(msgspec.Struct):
    function: Function


class Message(msgspec.Struct):
    role: str
    content: str | list[Part] | None = None
    tool_calls: list[Call] | None = None

    @property
    def text(self) -> str:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""
        calls = (call.function for call in self.tool_calls or ())
        return text + "".join(f"<tool_call>{call.name}{call.arguments}</tool_call>" for call in calls)


class Tool(msgspec.Struct):
    type: str = "function"
    function: dict[str, object] = {}

    @classmethod
    def of(cls, name: str, description: str, parameters: dict[str, object]) -> Self:
        return cls(function={"name": name, "description": description, "parameters": parameters})


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Common(msgspec.Struct, kw_only=True):
    """The fields that the lab honours on every API. Like SGLang it ignores unknown ones, and takes any model name."""

    bootstrap_host: str
    bootstrap_port: Annotated[int, msgspec.Meta(ge=1, le=65_535)]
    bootstrap_room: Count
    model: str | None = None
    temperature: float | None = None
    stream: bool | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    rid: str | None = None
    session: str | None = None  # which the router takes from a header

    def as_chat(self, **fields: Any) -> "Chat":
        """For an API whose streams always end with their usage."""
        common = {name: getattr(self, name) for name in Common.__struct_fields__}
        return Chat(**common, **fields, stream_options=StreamOptions(include_usage=True))


class Chat(Common, kw_only=True):
    messages: list[Message] = []
    tools: list[Tool] | None = None
    tool_choice: str | dict[str, object] | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=128)] | None = None
    stop: str | list[str] | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    def holding(self, field: str) -> Self:
        """Refuses a request with no prompt, which its API has in this field."""
        if not self.messages:
            raise Refusal(400, f"Invalid request: `{field}` is missing or empty")
        return self

    @property
    def turns(self) -> list[tuple[str, str]]:
        definitions = [("system", msgspec.json.encode(self.tools).decode())] if self.tools else []
        return definitions + [(message.role, message.text) for message in self.messages]

    @property
    def choices(self) -> int:
        return self.n or 1

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def top_count(self) -> int | None:
        """How many of the likeliest tokens go with each log-probability. None if none are wanted."""
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def output_budget(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class Abort(msgspec.Struct):
    rid: str = ""
    abort_all: bool = False
