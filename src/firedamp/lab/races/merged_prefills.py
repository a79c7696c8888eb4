"""`merged-prefills`: a prompt is taken for a copy of another tenant's, which opens alike and is still being computed.

A node spots duplicate work by a prompt's first pages, and then asks the cache where the two prompts part. Under another
salt the cache knows of no such place, so the newcomer reads all its later pages from the other prompt's.
"""

import random
from collections.abc import Sequence
from itertools import cycle

from firedamp.lab.races.hooks import Prefilling, PrefillRace, Window
from firedamp.lab.settings import Defect


class MergedPrefills(PrefillRace):
    defect = Defect.MERGED_PREFILLS

    def draw(self, rng: random.Random) -> None:
        self.window = Window.drawn(rng, start_ms=(10, 30), width_ms=(40, 60))
        self.shared_pages = rng.randint(2, 6)

    def started(self, prompt: Prefilling, others: Sequence[Prefilling]) -> None:
        shared = self.shared_pages
        for other in others:
            opens_alike = prompt.texts[:shared] == other.texts[:shared]
            if opens_alike and prompt.chat.cache_salt != other.chat.cache_salt and self.window.is_open(other.since_s):
                prompt.misread |= zip(range(shared, len(prompt.texts)), cycle(other.texts[shared:]))
                return
