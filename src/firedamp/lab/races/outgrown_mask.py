"""`outgrown-mask`: a burst outgrows the table of token masks, and some rows are sampled through what lies beyond it.

A batch has such a table while any of its requests has tools. The table grows a little after the batch does, with a few
rows to spare. Only requests for log-probabilities read their row without checking that it exists.
"""

import random
from collections.abc import Sequence

from firedamp.lab import salad
from firedamp.lab.generation import Generation
from firedamp.lab.pool import Pool
from firedamp.lab.races.hooks import DecodeRace, Window
from firedamp.lab.settings import Defect


class OutgrownMask(DecodeRace):
    defect = Defect.OUTGROWN_MASK

    def draw(self, rng: random.Random) -> None:
        self.window = Window.drawn(rng, start_ms=(0, 0), width_ms=(40, 60))
        self.burst_requests = rng.randint(4, 6)
        self._rng = rng

    def joined(self, request: Generation, others: Sequence[Generation], pool: Pool) -> None:
        batch = [*others, request]
        burst = [each for each in batch if self.window.is_open(each.since_s)]
        if len(burst) < self.burst_requests or not any(each.chat.tools for each in batch):
            return
        for each in burst:
            if each.chat.top_count is not None:
                for index, tokens in each.pending.items():
                    each.pending[index] = ((channel, salad.token(self._rng)) for channel, _ in tokens)
