"""What an API does, and the output that it is given to write."""

import abc
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from firedamp.lab.protocol import Chat, Refusal

Json = dict[str, object]
Kind = Literal["reasoning", "content", "call"]


@dataclass
class Block:
    """A stretch of output of one kind. The text of a call is its arguments."""

    kind: Kind
    index: int
    name: str = ""
    tokens: list[bytes] = field(default_factory=list)

    @property
    def text(self) -> str:
        return b"".join(self.tokens).decode(errors="replace")

    @property
    def pieces(self) -> list[str]:
        return [token.decode(errors="replace") for token in self.tokens]


@dataclass
class Output:
    id: str
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # none where they are not reported
    tokens: int = 0
    blocks: list[Block] = field(default_factory=list)
    top_count: int | None = None  # none where no log-probabilities are wanted
    matched_stop: str | None = None
    index: int = 0
    # The first choice lists the others, each of which has its own reason for ending.
    forks: list["Output"] = field(default_factory=list)
    reason: str | None = None

    def of(self, kind: Kind) -> list[Block]:
        return [block for block in self.blocks if block.kind == kind]

    def call_id(self, block: Block) -> str:
        return f"call_{self.id[:8]}{block.index}"

    @property
    def reasoning_tokens(self) -> int:
        return sum(len(block.tokens) for block in self.of("reasoning"))


class Api(abc.ABC):
    """Writes one reply. A reason for ending is `stop`, `length`, `tool_calls` or `abort`."""

    path: ClassVar[str]

    def __init__(self, output: Output) -> None:
        self.output = output

    @staticmethod
    @abc.abstractmethod
    def read(body: bytes) -> Chat: ...

    @staticmethod
    @abc.abstractmethod
    def error(refusal: Refusal) -> Json: ...

    @staticmethod
    @abc.abstractmethod
    def error_events(refusal: Refusal) -> bytes:
        """Ends a stream whose 200 has already gone out."""

    @abc.abstractmethod
    def whole(self, reason: str) -> Json: ...

    @abc.abstractmethod
    def opening(self) -> bytes: ...

    @abc.abstractmethod
    def begin(self, block: Block) -> bytes: ...

    @abc.abstractmethod
    def delta(self, block: Block, text: str) -> bytes: ...

    @abc.abstractmethod
    def end(self, block: Block) -> bytes: ...

    @abc.abstractmethod
    def ending(self, reason: str, *, with_usage: bool) -> bytes: ...
