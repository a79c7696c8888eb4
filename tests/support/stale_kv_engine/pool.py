"""The decode pool: pages of keys and values that nothing ever wipes."""

from collections import deque

import torch

PAGE_TOKENS = 16


def pages_for(tokens):
    return -(-tokens // PAGE_TOKENS)


class Pool:
    """As in vLLM, a request's pages join the back of the free queue, tail first, and the next are taken from its front.

    So after a flood the pool holds the last few conversations, whole.
    """

    def __init__(self, cache):
        self._cache = cache
        self._free = deque(range(cache.shape[3] // PAGE_TOKENS))
        # Whose prompt or answer each page holds. Only the ledger reads this.
        self._owners = [None] * len(self._free)

    def allocate(self, tokens):
        """None if there is no room yet."""
        count = pages_for(tokens)
        return [self._free.popleft() for _ in range(count)] if count <= len(self._free) else None

    def read(self, pages):
        """A copy in one piece, which spares each step a gather. Nobody else can touch these pages meanwhile."""
        return self._cache[:, :, :, _slots(pages)]

    def free(self, pages, copy):
        self._cache[:, :, :, _slots(pages)] = copy
        self._free.extend(reversed(pages))

    def label(self, pages, owner):
        for page in pages:
            self._owners[page] = owner

    def owners(self, pages=None):
        held = self._owners if pages is None else [self._owners[page] for page in pages]
        return sorted(set(held) - {None})


def _slots(pages):
    return (torch.tensor(pages)[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()
