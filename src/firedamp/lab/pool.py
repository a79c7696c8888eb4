"""A paged KV pool. Where a GPU would hold keys and values, a page holds the text of its tokens."""

from collections.abc import Iterable, Sequence
from itertools import repeat

NOBODY = -1


class Pool:
    """The last pages freed are the first reused. Unless they are wiped, that makes stale reads legible."""

    def __init__(self, pages: int, *, wipes: bool = False) -> None:
        self._wipes = wipes
        self.texts = [b""] * pages
        # The request that each page was written for. The engine never consults this; only the ledger does.
        self.owners = [NOBODY] * pages
        self._free = list(reversed(range(pages)))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        kept = len(self._free) - count
        assert kept >= 0, "admission let in more than the pool holds"
        pages = self._free[kept:][::-1]
        del self._free[kept:]
        return pages

    def free(self, pages: Sequence[int]) -> None:
        if self._wipes:
            self.write(pages, repeat(b""), NOBODY)
        self._free += reversed(pages)

    def write(self, pages: Iterable[int], texts: Iterable[bytes], owners: int | Iterable[int]) -> None:
        """Fill as many of the pages as there are texts."""
        each_owner = repeat(owners) if isinstance(owners, int) else owners
        for page, text, owner in zip(pages, texts, each_owner, strict=False):
            self.texts[page] = text
            self.owners[page] = owner

    def read(self, pages: Iterable[int]) -> list[bytes]:
        return [self.texts[page] for page in pages]

    def owners_of(self, pages: Iterable[int]) -> list[int]:
        return [self.owners[page] for page in pages]
