"""The lines of a document. Each is unique, has an address, and can be recomputed without the others.

    4k7w2m9x: The reference code is CODE.
    0q3d8n1c: We checked the DYE and found a DYE inside.
    7a9j5p3h: She put the DYE next to the old DYE.
    3g6r1s5n: The DYE needs a new DYE before winter.

Four lines are a block. Every block of an owner holds the same words in some order, and addresses alternate digit and
letter, so all blocks cost the same and lengths are exact with no tokenizer. They have the same size in bytes too, so
thousands are made at once as the rows of an array.

A document's addresses step through all 260^4 from a start of its own. So a model can't guess the next, a page of
another prompt always differs from the right one, and an address gives its line back.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from firedamp.traffic.codes import PAIRS
from firedamp.traffic.prompt_model import NEWLINE, Chunk, LazyChunk

BLOCK_LINES = 4
ADDRESS_CHARS = 8
ADDRESS = re.compile(r"(?:[0-9][a-z]){4}")

_MARKED = (
    "The reference code is {code}.",
    "We checked the {0} and found a {1} inside.",
    "She put the {2} next to the old {3}.",
    "The {4} needs a new {5} before winter.",
)
# For public prefixes, which carry nobody's marks. They are three-letter words that every tokenizer knows whole.
PLAIN = (
    "The day was hot and the air dry.",
    "Our old dog ran off for the sea.",
    "One man saw him and got the car.",
    "The boy had tea and ate his egg.",
)
WORDS = frozenset(re.findall(r"[a-z]+", " ".join((*_MARKED, *PLAIN)).lower()))

_ORDERS = list(itertools.permutations(range(6)))[::7]  # of a block's dye words; there are 103, a prime
_HALVES = [one + other for one in PAIRS for other in PAIRS]
_HALF_BYTES = np.frombuffer("".join(_HALVES * 2).encode(), np.uint32)  # twice over, so that a sum needs no modulo
_ADDRESSES = len(_HALVES) ** 2
_STEP = 2_824_251_161  # about 0.618 of the way round, and with no factor of 260
_INVERSE_STEP = pow(_STEP, -1, _ADDRESSES)
_CODE_BLANK = "#" * 16
_CHUNK_BLOCKS = 1152  # some 270 KB, which an upload sends without joining it to another
# How far each line of a chunk is from the chunk's first, by line of its block and then by block.
_STEPS = np.arange(_CHUNK_BLOCKS * BLOCK_LINES).reshape(-1, BLOCK_LINES).T.copy() * _STEP % _ADDRESSES
_BLOCK_STEPS, (_HIGH_STEPS, _LOW_STEPS) = _STEPS[0], np.divmod(_STEPS, len(_HALVES))


class Line(NamedTuple):
    address: str
    text: str

    def __str__(self) -> str:
        return f"{self.address}: {self.text}"


@functools.lru_cache(maxsize=2048)
def _block_templates(dye: tuple[str, ...]) -> tuple[NDArray[np.uint8], list[int], int]:
    """Returns a block for each order of the words, the columns of its addresses, and that of its code, or -1."""
    blocks = [
        [f"{'':{ADDRESS_CHARS}}: {_sentence(dye, order, at, _CODE_BLANK)}".encode() + NEWLINE for at in range(4)]
        for order in range(len(_ORDERS))
    ]
    rows = np.frombuffer(b"".join(itertools.chain(*blocks)), np.uint8).reshape(len(blocks), -1)
    starts = list(itertools.accumulate(map(len, blocks[0][:-1]), initial=0))
    return rows, starts, blocks[0][0].find(_CODE_BLANK.encode())


def _sentence(dye: Sequence[str], order: int, line: int, code: str) -> str:
    return _MARKED[line].format(*(dye[at] for at in _ORDERS[order]), code=code) if dye else PLAIN[line]


class Document:
    """A prefix, an earlier turn or a request's own text. One with no dye is public."""

    def __init__(self, name: str, dye: Sequence[str], blocks: int) -> None:
        """`name` is the code of a marked document. Nothing else in any run has it."""
        self.name, self.lines = name, blocks * BLOCK_LINES
        self._dye = tuple(dye)
        self._start = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) % _ADDRESSES

    def line(self, index: int) -> Line:
        high, low = divmod((self._start + index * _STEP) % _ADDRESSES, len(_HALVES))
        first = (self._start + (index - index % BLOCK_LINES) * _STEP) % _ADDRESSES
        text = _sentence(self._dye, first % len(_ORDERS), index % BLOCK_LINES, self.name)
        return Line(_HALVES[high] + _HALVES[low], text)

    def index_of(self, address: str) -> int | None:
        """Returns which of this document's lines has this address, if any has."""
        number = functools.reduce(
            lambda so_far, at: so_far * len(PAIRS) + PAIRS.index(address[at : at + 2]), range(0, ADDRESS_CHARS, 2), 0
        )
        index = (number - self._start) * _INVERSE_STEP % _ADDRESSES
        return index if index < self.lines else None

    def chunks(self, first_block: int, end_block: int) -> Iterator[Chunk]:
        """Yields these blocks as chunks that are made only when sent, so that open uploads take little memory."""
        block_bytes = _block_templates(self._dye)[0].shape[1]
        for start in range(first_block, end_block, _CHUNK_BLOCKS):
            count = min(_CHUNK_BLOCKS, end_block - start)
            yield LazyChunk(count * block_bytes, functools.partial(self._render, start, count))

    def _render(self, first_block: int, count: int) -> bytes:
        templates, starts, code_at = _block_templates(self._dye)
        first = (self._start + first_block * BLOCK_LINES * _STEP) % _ADDRESSES
        high, low = divmod(first, len(_HALVES))
        lows = _LOW_STEPS[:, :count] + low
        highs = _HIGH_STEPS[:, :count] + high + (lows >= len(_HALVES))
        addresses = np.stack([_HALF_BYTES.take(highs), _HALF_BYTES.take(lows)], axis=2).view(np.uint64)
        rows: NDArray[np.uint8] = templates.take((first + _BLOCK_STEPS[:count]) % _ADDRESSES % len(_ORDERS), axis=0)

        def column(at: int) -> NDArray[np.uint64]:
            """Eight bytes of each block, as one number, which NumPy writes far faster than text."""
            return np.ndarray(count, np.uint64, rows.data, at, rows.strides[:1])

        for line, at in enumerate(starts):
            column(at)[:] = addresses[line, :, 0]
        if code_at >= 0:
            column(code_at)[:], column(code_at + 8)[:] = np.frombuffer(self.name.encode(), np.uint64)
        return rows.tobytes()


def line_of(documents: Sequence[Document], index: int) -> Line:
    """Returns a line by its index among all those of a prompt."""
    for document in documents:
        if index < document.lines:
            return document.line(index)
        index -= document.lines
    raise IndexError("the prompt has no such line")


def source_of(address: str, documents: Sequence[Document]) -> tuple[Document, int] | None:
    """Traces an address to one of these documents, and to its line there."""
    return next(((each, index) for each in documents if (index := each.index_of(address)) is not None), None)
