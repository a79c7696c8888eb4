"""The moments at which a node lets a race act, and what the race sees of the node then."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

from firedamp.lab.cache import Lease, PrefixCache
from firedamp.lab.generation import Generation
from firedamp.lab.pool import Pool
from firedamp.lab.protocol import Chat
from firedamp.lab.settings import Defect


class Window(NamedTuple):
    """A stretch of time, counted from some event."""

    start_s: float
    end_s: float

    @classmethod
    def drawn(cls, rng: random.Random, *, start_ms: tuple[int, int], width_ms: tuple[int, int]) -> Self:
        start = rng.randint(*start_ms)
        return cls(start / 1000, (start + rng.randint(*width_ms)) / 1000)

    def is_open(self, event_s: float) -> bool:
        """Whether the present lies in the window of an event at this monotonic time."""
        return self.start_s <= time.monotonic() - event_s <= self.end_s


class Race:
    defect: ClassVar[Defect]

    def __init__(self, seed: int) -> None:
        """Every node of a lab draws the same numbers."""
        self.draw(random.Random(f"{seed}/{self.defect}"))

    def draw(self, rng: random.Random) -> None:
        """Chooses the race's windows and sizes."""


@dataclass(eq=False)
class Prefilling:
    """A prompt that holds its pages, and is being computed."""

    chat: Chat
    lease: Lease
    texts: Sequence[bytes]
    chunks: int
    since_s: float = field(default_factory=time.monotonic)
    # By position, what the transfer will find where the page table no longer leads to the prompt's own page.
    misread: dict[int, bytes] = field(default_factory=dict)


class PrefillRace(Race):
    def prepare(self, cache: PrefixCache) -> None:
        """The node is starting."""

    def started(self, prompt: Prefilling, others: Sequence[Prefilling]) -> None:
        """A prompt has got its pages, while the others are being computed."""

    def cancelled(self, prompt: Prefilling, others: Sequence[Prefilling]) -> None:
        """A prompt was given up before its last chunk."""


class DecodeRace(Race):
    def joined(self, request: Generation, others: Sequence[Generation], pool: Pool) -> None:
        """A request has joined the others' batch."""

    def cancelled(self, request: Generation) -> None:
        """A request was given up before its last token."""

    async def finished(self, request: Generation, others: Sequence[Generation]) -> None:
        """A request has had its last token, and its reply has yet to end."""
