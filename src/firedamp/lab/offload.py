"""The cache's second tier: a ring of host memory that keeps the pages evicted last."""

from collections import OrderedDict
from collections.abc import Iterable

_INDEXED_POOLS = 4


class HostTier:
    """The index outlives the slots that it points to, so each slot is tagged with the key of what it holds now."""

    def __init__(self, pages: int, pool_pages: int, *, checks_tags: bool = True) -> None:
        self._slots = [(0, b"")] * pages
        self._next_slot = 0
        self._slot_by_key: OrderedDict[int, int] = OrderedDict()
        self._most_keys = pages + _INDEXED_POOLS * pool_pages
        self._checks_tags = checks_tags

    def store(self, key: int, text: bytes) -> None:
        if not self._slots:
            return
        self._slots[self._next_slot] = key, text
        self._slot_by_key[key] = self._next_slot
        self._slot_by_key.move_to_end(key)
        self._next_slot = (self._next_slot + 1) % len(self._slots)
        if len(self._slot_by_key) > self._most_keys:
            self._slot_by_key.popitem(last=False)

    def load(self, keys: Iterable[int]) -> list[bytes]:
        """The pages under these keys, up to the first that is missing."""
        texts = []
        for key in keys:
            if key not in self._slot_by_key:
                break
            tag, text = self._slots[self._slot_by_key[key]]
            if self._checks_tags and tag != key:
                break
            texts.append(text)
        return texts

    def clear(self) -> None:
        self._slot_by_key.clear()
