"""The prefix cache: full pages that stay in the pool after their request, until the room is needed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, islice, takewhile

from firedamp.lab.offload import HostTier
from firedamp.lab.pool import NOBODY, Pool


@dataclass(frozen=True)
class Lease:
    """A request's hold on pages: those that it found in the cache, then those that it must fill."""

    reused: list[int]
    fresh: list[int]
    keys: list[int]
    host_keys: list[int]
    # How many of the pages hold their text already: the reused, and any fresh ones reloaded from the host tier.
    hits: int
    # The text of the cached pages that made room for it.
    evicted: list[bytes]

    @property
    def pages(self) -> list[int]:
        return self.reused + self.fresh


class PrefixCache:
    def __init__(
        self,
        pool: Pool,
        host: HostTier,
        *,
        enabled: bool = True,
        salts_pool: bool = True,
        salts_host: bool = True,
        checks_text: bool = True,
    ) -> None:
        self._pool = pool
        self._host = host
        self._enabled = enabled
        self._checks_text = checks_text
        self._salts_pool = salts_pool
        self._salts_host = salts_host
        self._page_by_key: dict[int, int] = {}
        # A cached page's key in the pool, and the one that it will have in the host tier.
        self._keys_by_page: dict[int, tuple[int, int]] = {}
        self._readers = [0] * len(pool.texts)
        # Cached pages that nobody is reading, least recently used first.
        self._idle: dict[int, None] = {}
        # By key, pages that decode wrote, the oldest first. They wait outside the pool until a prompt has them.
        self._decoded: dict[int, bytes] = {}
        # A quota: idle pages are evicted until the cached and a new prompt's own are no more than this.
        self.most_pages = len(pool.texts)
        self.evicted_pages = 0
        self.reloaded_pages = 0

    @property
    def evictable_pages(self) -> int:
        return len(self._idle)

    @contextmanager
    def lease(self, texts: Sequence[bytes], salt: str, adapter: str = "") -> Iterator[Lease]:
        # The last page is always computed, to yield a first token.
        cacheable = texts[:-1] if self._enabled else []
        keys = _keys(cacheable, (salt if self._salts_pool else "", adapter))
        # The host tier takes the pool's keys over, unless it works out its own from the tokens alone.
        host_keys = keys if self._salts_host else _keys(cacheable, ("", adapter))
        reused = self._match(keys, texts)
        reloaded = self._host.load(host_keys[len(reused) :])
        self.reloaded_pages += len(reloaded)
        following = takewhile(self._decoded.__contains__, keys[len(reused) + len(reloaded) :])
        reloaded += map(self._decoded.__getitem__, following)
        needed = len(texts) - len(reused)
        evicted = self._evict(needed - min(self._pool.free_pages, self.most_pages - len(self._keys_by_page)))
        self.evicted_pages += len(evicted)
        lease = Lease(reused, self._pool.allocate(needed), keys, host_keys, len(reused) + len(reloaded), evicted)
        self._pool.write(lease.fresh, reloaded, NOBODY)
        try:
            yield lease
        finally:
            self._release(lease)

    def publish(self, lease: Lease) -> None:
        """Offer a lease's pages to later requests, once they are written."""
        first = len(lease.reused)
        for key, host_key, page in zip(lease.keys[first:], lease.host_keys[first:], lease.fresh, strict=False):
            if self._page_by_key.setdefault(key, page) == page:
                self._keys_by_page[page] = key, host_key
                self._readers[page] = 1

    def add_decoded(self, key: int, texts: Sequence[bytes], contents: Sequence[bytes]) -> None:
        """Keeps what pages hold that follow this key, under the keys of their texts."""
        self._decoded.update(zip(_keys_after(key, texts), contents, strict=False))
        for oldest in list(islice(self._decoded, max(0, len(self._decoded) - len(self._readers)))):
            del self._decoded[oldest]

    def flush(self) -> None:
        self._decoded.clear()
        self._evict(len(self._idle))
        self._host.clear()

    def _match(self, keys: Sequence[int], texts: Sequence[bytes]) -> list[int]:
        pages = []
        for key, text in zip(keys, texts, strict=False):
            page = self._page_by_key.get(key)
            if page is None or (self._checks_text and self._pool.texts[page] != text):
                break
            self._readers[page] += 1
            self._idle.pop(page, None)
            pages.append(page)
        return pages

    def _release(self, lease: Lease) -> None:
        uncached = []
        # Tail first, so that eviction shortens a prefix rather than beheading it.
        for page in reversed(lease.pages):
            if page not in self._keys_by_page:
                uncached.append(page)
                continue
            self._readers[page] -= 1
            if not self._readers[page]:
                self._idle[page] = None
        self._pool.free(uncached[::-1])

    def _evict(self, count: int) -> list[bytes]:
        """Frees the idle pages that were used longest ago, and returns their text with each prefix in its order."""
        pages = list(islice(self._idle, max(count, 0)))
        for page in pages:
            del self._idle[page]
            key, host_key = self._keys_by_page.pop(page)
            del self._page_by_key[key]
            self._host.store(host_key, self._pool.texts[page])
        texts = self._pool.read(reversed(pages))
        self._pool.free(pages)
        return texts


def _keys(texts: Sequence[bytes], namespace: tuple[str, str]) -> list[int]:
    """A page's key covers the salt, the adapter and all the text up to the page's end."""
    return _keys_after(hash(namespace), texts)


def _keys_after(first: int, texts: Sequence[bytes]) -> list[int]:
    return list(accumulate(texts, lambda key, text: hash((key, text)), initial=first))[1:]
