"""`crossed-buffers`: a request that ends flushes the text that is held back for a neighbour.

A stream with stop strings has its text searched in a buffer, ahead of what it has sent. An unstreamed request has no
such buffer, but flushes its row's when it ends. For a while after a stream joins, that row number is the stream's.
"""

import random
from collections.abc import Sequence
from itertools import islice

from firedamp.lab.generation import Generation
from firedamp.lab.races.hooks import DecodeRace, Window
from firedamp.lab.settings import Defect


class CrossedBuffers(DecodeRace):
    defect = Defect.CROSSED_BUFFERS

    def draw(self, rng: random.Random) -> None:
        self.window = Window.drawn(rng, start_ms=(0, 20), width_ms=(40, 60))
        self.buffer_tokens = rng.randint(32, 64)

    async def finished(self, request: Generation, others: Sequence[Generation]) -> None:
        if request.chat.stream:
            return
        for other in others:
            if other.chat.stream and other.chat.stops and 0 in other.pending and self.window.is_open(other.since_s):
                for _, token in list(islice(other.pending[0], self.buffer_tokens)):
                    await request.reply.add("content", token)
                return
