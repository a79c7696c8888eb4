"""`shifted-offset`: a prompt that joins a chunked prefill moves the place at which the next chunk is read.

A request for log-probabilities records where its cached prefix ends, in a field that the batch also uses for the offset
of its chunked prompt. That prompt's remaining chunks are then read so many pages early, and its end is lost.
"""

import random
from collections.abc import Sequence

from firedamp.lab.races.hooks import Prefilling, PrefillRace, Window
from firedamp.lab.settings import Defect


class ShiftedOffset(PrefillRace):
    defect = Defect.SHIFTED_OFFSET

    def draw(self, rng: random.Random) -> None:
        self.window = Window.drawn(rng, start_ms=(5, 30), width_ms=(40, 60))
        self.cached_pages = rng.randint(1, 4)

    def started(self, prompt: Prefilling, others: Sequence[Prefilling]) -> None:
        shift = prompt.lease.hits
        if prompt.chat.top_count is None or shift < self.cached_pages:
            return
        for other in others:
            if other.chunks > 1 and self.window.is_open(other.since_s):
                other.misread |= {at: other.texts[max(at - shift, 0)] for at in range(len(other.texts))}
