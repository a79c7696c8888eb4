"""The lines of a document. Each is unique, has an address, and can be recomputed without the others.

    4k7w2m9x: The reference code is CODE.
    0q3d8n1c: We checked the DYE and found a DYE inside.
    7a9j5p3h: She put the DYE next to the old DYE.
    3g6r1s5n: The DYE needs a new DYE before winter.

Four lines are a block. Every block of an owner holds the same words in some order, and addresses alternate digit and
letter, so all blocks cost the same and lengths are exact with no tokenizer. They have the same size in bytes too, so
thousands are made at once as the rows of an array.

A document's addresses step through nearly all 260^4 from a start of its own. So a model can't guess the next, a page of
another prompt always differs from the right one, and an address gives its line back.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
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
_CODE_BLANK = "#" * 16
_BLANK = _CODE_BLANK.encode()
_FEW_BLOCKS = 32  # up to which a format string is faster than NumPy
_CHUNK_BLOCKS = 2304  # some 540 KB, which is what an open upload holds


class _Cycle:
    """The halves of addresses, in an order that looks like none, and that repeats after `length` of them."""

    def __init__(self, length: int, step: int) -> None:
        self.length = length
        self.halves = [_HALVES[at * step % length] for at in range(length)]
        self._bytes = np.frombuffer(
            "".join(self.halves + self.halves[: _CHUNK_BLOCKS * BLOCK_LINES]).encode(), np.uint32
        )
        self.texts = [half.encode() for half in self.halves + self.halves[: _FEW_BLOCKS * BLOCK_LINES]]
        self._inverse_step = pow(step, -1, length)

    def run(self, position: int, count: int) -> NDArray[np.uint32]:
        return self._bytes[(first := position % self.length) : first + count]

    def position_of(self, half: str) -> int:
        number = PAIRS.index(half[:2]) * len(PAIRS) + PAIRS.index(half[2:])
        return number * self._inverse_step % self.length


# Their lengths differ by one, so no two positions in one product of the lengths have both halves alike.
_HIGH, _LOW = _Cycle(len(_HALVES), 41_777), _Cycle(len(_HALVES) - 1, 25_819)
_ADDRESSES = _HIGH.length * _LOW.length
_ORDER_CYCLE = np.arange(len(_ORDERS) + _CHUNK_BLOCKS) * 64 % len(_ORDERS)


class Line(NamedTuple):
    address: str
    text: str

    def __str__(self) -> str:
        return f"{self.address}: {self.text}"


@functools.lru_cache(maxsize=2048)
def _block_templates(dye: tuple[str, ...]) -> tuple[NDArray[np.uint8], list[int], int]:
    """Returns a block for each order of the words, the columns of its addresses, and that of its code, or -1."""
    text = _all_orders(is_marked=bool(dye)).format(*dye).encode()
    rows = np.frombuffer(text, np.uint8).reshape(len(_ORDERS), -1)
    first = text[: rows.shape[1]]
    starts = [found.start() for found in re.finditer(b" " * ADDRESS_CHARS + b":", first)]
    return rows, starts, first.find(_BLANK)


@functools.cache
def _all_orders(*, is_marked: bool) -> str:
    """A format for the blocks of any owner, with a numbered field for each word of its dye."""
    fields = [f"{{{at}}}" for at in range(len(_ORDERS[0]))] if is_marked else []
    return "".join(
        f"{'':{ADDRESS_CHARS}}: {_sentence(fields, order, at, _CODE_BLANK)}{NEWLINE.decode()}"
        for order in range(len(_ORDERS))
        for at in range(BLOCK_LINES)
    )


def _sentence(dye: Sequence[str], order: int, line: int, code: str) -> str:
    return _MARKED[line].format(*(dye[at] for at in _ORDERS[order]), code=code) if dye else PLAIN[line]


@functools.lru_cache(maxsize=2048)
def _block_formats(dye: tuple[str, ...]) -> tuple[bytes, int]:
    """Returns blocks in the order in which they follow one another, with blanks for the halves of their addresses."""
    rows = _block_templates(dye)[0][_ORDER_CYCLE[: len(_ORDERS) + _FEW_BLOCKS]]
    text = rows.tobytes().replace(b" " * ADDRESS_CHARS + b":", b"%b%b:")
    return text, len(text) // len(rows)


@functools.lru_cache(maxsize=4096)  # an address is looked for in many documents
def _position_of(address: str) -> int:
    high, low = _HIGH.position_of(address[:4]), _LOW.position_of(address[4:])
    return high + _HIGH.length * (low - high)


class Document:
    """A prefix, an earlier turn or a request's own text. One with no dye is public."""

    __slots__ = ("_dye", "_start", "lines", "name")

    def __init__(self, name: str, dye: Sequence[str], blocks: int) -> None:
        """`name` is the code of a marked document. Nothing else in any run has it."""
        self.name, self.lines = name, blocks * BLOCK_LINES
        self._dye = tuple(dye)
        self._start = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) % _ADDRESSES

    def line(self, index: int) -> Line:
        position, order = self._start + index, self._orders(index // BLOCK_LINES, 1)[0]
        address = _HIGH.halves[position % _HIGH.length] + _LOW.halves[position % _LOW.length]
        return Line(address, _sentence(self._dye, order, index % BLOCK_LINES, self.name))

    def _orders(self, first_block: int, count: int) -> NDArray[np.int_]:
        return _ORDER_CYCLE[(first := (self._start + first_block) % len(_ORDERS)) : first + count]

    def index_of(self, address: str) -> int | None:
        """Returns which of this document's lines has this address, if any has."""
        index = (_position_of(address) - self._start) % _ADDRESSES
        return index if index < self.lines and self.line(index).address == address else None

    def chunks(self, first_block: int, end_block: int) -> Iterator[Chunk]:
        """Yields these blocks as chunks that are made only when sent, so that open uploads take little memory."""
        block_bytes = _block_templates(self._dye)[0].shape[1]
        for start in range(first_block, end_block, _CHUNK_BLOCKS):
            count = min(_CHUNK_BLOCKS, end_block - start)
            render = Document._format if count <= _FEW_BLOCKS else Document._render
            yield LazyChunk(count * block_bytes, functools.partial(render, self, start, count))

    def _format(self, first_block: int, count: int) -> bytes:
        formats, size = _block_formats(self._dye)
        first, position = (self._start + first_block) % len(_ORDERS), self._start + first_block * BLOCK_LINES
        lines, high, low = count * BLOCK_LINES, position % _HIGH.length, position % _LOW.length
        halves = [b""] * (2 * lines)
        halves[::2], halves[1::2] = _HIGH.texts[high : high + lines], _LOW.texts[low : low + lines]
        return (formats[first * size : (first + count) * size] % tuple(halves)).replace(_BLANK, self.name.encode())

    def _render(self, first_block: int, count: int) -> memoryview:
        templates, starts, code_at = _block_templates(self._dye)
        position, lines = self._start + first_block * BLOCK_LINES, count * BLOCK_LINES
        halves = np.empty((lines, 2), np.uint32)
        halves[:, 0], halves[:, 1] = _HIGH.run(position, lines), _LOW.run(position, lines)
        addresses = halves.view(np.uint64).reshape(count, BLOCK_LINES)
        if code_at >= 0:
            templates = templates.copy()
            templates[:, code_at : code_at + len(self.name)] = np.frombuffer(self.name.encode(), np.uint8)
        # Arrow's pool keeps its pages. With malloc, faulting them in again would cost more than all the rest.
        memory = pa.allocate_buffer(count * templates.shape[1])
        rows = np.frombuffer(memory, np.uint8).reshape(count, -1)
        templates.take(self._orders(first_block, count), axis=0, out=rows, mode="clip")
        for line, at in enumerate(starts):  # an address as one number, which NumPy writes far faster than text
            np.ndarray(count, np.uint64, memory, at, rows.strides[:1])[:] = addresses[:, line]
        return memoryview(memory).cast("B")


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
