"""`borrowed-parser`: a request that joins a batch resets the parser that is reading another's tool call.

A node keeps one tool parser warm, and builds it anew when a request with tools comes through another API. A request
takes a copy of its own only some time after it starts. Until then, a reset turns the rest of its call to text.
"""

import random
from collections.abc import Sequence

from firedamp.lab.generation import Generation
from firedamp.lab.pool import Pool
from firedamp.lab.races.hooks import DecodeRace, Window
from firedamp.lab.settings import Defect


class BorrowedParser(DecodeRace):
    defect = Defect.BORROWED_PARSER

    def draw(self, rng: random.Random) -> None:
        self.window = Window.drawn(rng, start_ms=(5, 25), width_ms=(40, 60))

    def joined(self, request: Generation, others: Sequence[Generation], pool: Pool) -> None:
        if not request.chat.tools:
            return
        for other in others:
            is_calling = other.reply.output.of("call")
            if is_calling and other.reply.api.path != request.reply.api.path and self.window.is_open(other.since_s):
                for index, tokens in other.pending.items():
                    other.pending[index] = (("content", token) for _, token in tokens)
