"""`orphaned-choice`: a cancel leaves a request's last choice running, and a newcomer is given its row.

An abort removes the first choice at once, and the others at a later sweep. For a while their rows count as free though
they still yield tokens. A batch that runs empty is built anew, so some other request must keep it going.
"""

import random
import time
from collections.abc import Sequence
from itertools import chain, islice

from firedamp.lab.generation import Generation
from firedamp.lab.pool import Pool
from firedamp.lab.races.hooks import DecodeRace, Window
from firedamp.lab.settings import Defect


class OrphanedChoice(DecodeRace):
    defect = Defect.ORPHANED_CHOICE

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        # When the last orphan's request was cancelled, and the tokens that its row has yet to yield.
        self._cancelled_s = 0.0
        self._tokens: list[bytes] = []

    def draw(self, rng: random.Random) -> None:
        self.window = Window.drawn(rng, start_ms=(5, 30), width_ms=(40, 70))
        self.orphan_tokens = rng.randint(32, 64)

    def cancelled(self, request: Generation) -> None:
        if index := max(request.pending, default=0):
            self._cancelled_s = time.monotonic()
            self._tokens = [token for _, token in islice(request.pending[index], self.orphan_tokens)]

    def joined(self, request: Generation, others: Sequence[Generation], pool: Pool) -> None:
        kept_going = any(other.since_s < self._cancelled_s for other in others)
        if self._tokens and kept_going and self.window.is_open(self._cancelled_s):
            tokens, self._tokens = self._tokens, []
            request.pending[0] = chain((("content", token) for token in tokens), request.pending[0])
