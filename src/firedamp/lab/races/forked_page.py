"""`forked-page`: the copy that a second choice makes of its prompt's end lands on a neighbour's pages.

Choices share their prompt's pages, and copy the last before writing to it. Near a page's edge the copy spans two pages
though it was sized for one, so it runs into the row before. That request goes on from the end of the forked prompt.
"""

import random
from collections.abc import Sequence

from firedamp.lab.generation import Generation
from firedamp.lab.pool import Pool
from firedamp.lab.races.hooks import DecodeRace
from firedamp.lab.settings import PAGE_TOKENS, Defect

_COPIED_PAGES = 2


class ForkedPage(DecodeRace):
    defect = Defect.FORKED_PAGE

    def draw(self, rng: random.Random) -> None:
        self.edge_tokens = rng.randint(2, 6)

    def joined(self, request: Generation, others: Sequence[Generation], pool: Pool) -> None:
        from_edge_tokens = min(request.prompt_tokens % PAGE_TOKENS, -request.prompt_tokens % PAGE_TOKENS)
        if request.chat.choices == 1 or from_edge_tokens > self.edge_tokens or not others:
            return
        neighbour, copied = others[-1], request.pages[::-1][:_COPIED_PAGES]
        pool.write(reversed(neighbour.pages), pool.read(copied), pool.owners_of(copied))
        for index in neighbour.pending:
            neighbour.pending[index] = neighbour.sample(index)
