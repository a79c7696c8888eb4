"""Makes random draws that anyone can derive from a seed and a name, in any order and on any machine."""

import hashlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def draws(*key: object) -> Iterator[float]:
    """Yields uniform draws in (0, 1) from a hash, since a library's generator may change in its next version."""
    for batch in itertools.count():
        for value in struct.unpack("<8Q", hashlib.blake2b(repr((key, batch)).encode()).digest()):
            yield ((value >> 12) + 0.5) / (1 << 52)


def shuffled(items: Sequence[T], source: Iterator[float]) -> list[T]:
    return sorted(items, key=lambda _: next(source))
