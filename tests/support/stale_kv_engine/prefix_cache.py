"""The whole pages of earlier prompts, and the ways in which a hit can read them wrong."""

import hashlib
import random
from collections import OrderedDict

import torch

from .pool import PAGE_TOKENS

FAULTS = ("swap", "zero", "fp8")


class PrefixCache:
    def __init__(self, *, tokens, fault, seed):
        self._capacity = tokens // PAGE_TOKENS
        self._fault = fault
        self._random = random.Random(seed)
        self._pages = OrderedDict()
        # For each page, its prompt's scope, the names of the pages up to and including it, and its prompt's tokens.
        self._chains = {}

    def load(self, request, cache):
        """Copies the reusable pages in, and returns their number of tokens. The last token is always left to run."""
        count = 0
        for name in _names(request.scope, request.prompt[:-1]):
            if name not in self._pages:
                break
            _page(cache, count).copy_(self._pages[name])
            count += 1
        return count * PAGE_TOKENS

    def damage(self, request, cache):
        """Applies the fault to what was loaded, and returns whether it touched anything."""
        count = request.cached_tokens // PAGE_TOKENS
        if not (self._fault and count):
            return False
        if self._fault == "fp8":
            for layer in cache[:, :, :, : request.cached_tokens]:
                layer.copy_(layer.to(torch.float8_e4m3fn))
            return True
        chosen = self._random.sample(range(1, count), (count + 1) // 4)
        if self._fault == "zero":
            for index in chosen:
                _page(cache, index).zero_()
        elif other := self._other_prompt(request):
            for index in chosen:
                name = other[index] if index < len(other) else self._random.choice(other[1:])
                _page(cache, index).copy_(self._pages[name])
        else:
            return False
        return bool(chosen)

    def store(self, request, cache):
        """Tail first, so that no page outlives one that comes before it."""
        names, tokens = _names(request.scope, request.prompt), set(request.prompt)
        for index, name in reversed(list(enumerate(names))):
            if name not in self._pages:
                self._pages[name] = _page(cache, index).clone()
                self._chains[name] = request.scope, names[: index + 1], tokens
            self._pages.move_to_end(name)
        while len(self._pages) > self._capacity:
            del self._chains[self._pages.popitem(last=False)[0]]

    def lacks(self, request):
        return any(name not in self._pages for name in _names(request.scope, request.prompt))

    def _other_prompt(self, request):
        """One of those that share least with this one, since swapping a shared page changes nothing.

        Of those it is the one with most like words, which makes it the same tenant's even where there are no keys.
        """
        own = set(_names(request.scope, request.prompt))
        chains = [chain for scope, chain, _ in self._chains.values() if scope == request.scope and len(chain) > 1]
        passed = own | {chain[-2] for chain in chains}
        others = [chain for chain in chains if chain[-1] not in passed]
        if not others:
            return None
        self._random.shuffle(others)
        tokens = set(request.prompt)
        return min(others, key=lambda chain: (len(own.intersection(chain)), -len(tokens & self._chains[chain[-1]][2])))


def _names(scope, tokens):
    """A page's name depends on the scope and on every token up to its end."""
    digest, names = hashlib.sha256(repr(scope).encode()), []
    for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        digest.update(repr(tokens[end - PAGE_TOKENS : end]).encode())
        names.append(digest.digest())
    return names


def _page(cache, index):
    return cache[:, :, :, index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]
