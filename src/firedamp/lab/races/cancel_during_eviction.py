"""`cancel-during-eviction`: a cancelled prefill frees a prefix that another prompt still needs.

Eviction walks the cache with its reference counts lowered, and restores them once the prompts that it made room for
are computed. A cancel in between takes the count of a shared prefix to zero. The prefix is freed with all that hangs
from it, and the survivor's page table now leads to the pages that were being evicted.
"""

import random
from collections.abc import Sequence
from itertools import cycle

from firedamp.lab.cache import PrefixCache
from firedamp.lab.races.hooks import Prefilling, PrefillRace, Window
from firedamp.lab.settings import Defect


class CancelDuringEviction(PrefillRace):
    defect = Defect.CANCEL_DURING_EVICTION

    def draw(self, rng: random.Random) -> None:
        self.window = Window.drawn(rng, start_ms=(10, 40), width_ms=(40, 60))
        self.shared_pages = rng.randint(1, 4)
        self.cache_pages = rng.randint(256, 512)

    def prepare(self, cache: PrefixCache) -> None:
        """Gives the cache a quota, since filling the default pool takes seconds."""
        cache.most_pages = self.cache_pages

    def cancelled(self, prompt: Prefilling, others: Sequence[Prefilling]) -> None:
        if not self.window.is_open(prompt.since_s):
            return
        for other in others:
            evicted = other.lease.evicted or prompt.lease.evicted
            if evicted and self._share_prefix(prompt, other):
                other.misread |= zip(range(len(other.texts)), cycle(evicted))

    def _share_prefix(self, one: Prefilling, other: Prefilling) -> bool:
        keys = one.lease.keys[: self.shared_pages]
        return len(keys) == self.shared_pages and keys == other.lease.keys[: self.shared_pages]
