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

    def __init__(self, model, tokens, *, keeps):
        """`keeps` is whether anyone will read what a request leaves. If not, the pages are only counted."""
        self._model = model
        self._cache = model.empty_cache(pages_for(tokens) * PAGE_TOKENS).zero_() if keeps else None
        self._free = deque(range(pages_for(tokens)))
        # Whose prompt or answer each page holds. Only the ledger reads this.
        self._owners = [None] * len(self._free)

    def allocate(self, tokens):
        """None if there is no room yet."""
        count = pages_for(tokens)
        return [self._free.popleft() for _ in range(count)] if count <= len(self._free) else None

    def read(self, pages):
        """A copy in one piece, which spares each step a gather. Nobody else can touch these pages meanwhile."""
        if self._cache is None:
            return self._model.empty_cache(len(pages) * PAGE_TOKENS)
        return self._cache[:, :, :, _slots(pages)]

    def free(self, pages, copy):
        if self._cache is not None:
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
