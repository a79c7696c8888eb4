"""The tokenizer. A token is a slice of UTF-8 text, so there is no vocabulary.

A digit, a punctuation mark, a newline and a non-ASCII character are a token each. A run of letters is cut every five.
A space joins the token after it. No rule looks beyond one word, so a word costs the same wherever it stands.
"""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from firedamp.lab.settings import PAGE_TOKENS

# The chat template's special tokens are control characters, which makes each a single token.
SYSTEM, USER, ASSISTANT, END = b"\x01", b"\x02", b"\x03", b"\x04"
SPECIAL = SYSTEM + USER + ASSISTANT + END
# Token 0 of most real vocabularies.
PLACEHOLDER = b"!"

_LETTERS_PER_TOKEN = 5
MOST_TOKEN_BYTES = 1 + _LETTERS_PER_TOKEN
_SPACE = ord(" ")
_OPENERS = {"system": SYSTEM, "developer": SYSTEM, "assistant": ASSISTANT}


def render(turns: Iterable[tuple[str, str]]) -> bytes:
    """Apply the chat template to (role, text) pairs."""
    parts: list[bytes] = []
    for role, text in turns:
        parts += [_OPENERS.get(role, USER), b"\n", text.encode(), END, b"\n"]
    return b"".join([*parts, ASSISTANT, b"\n"])


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Tokens:
    """A text, and where its tokens start."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self._starts = _find_starts(np.frombuffer(text, np.uint8))
        self.count = int(np.count_nonzero(self._starts))

    def each(self) -> list[bytes]:
        return self._cut(1)

    def pages(self) -> list[bytes]:
        return self._cut(PAGE_TOKENS)

    def head(self, count: int) -> "Tokens":
        """The first tokens of a text that has more."""
        return Tokens(self.text[: np.flatnonzero(self._starts)[count]])

    def _cut(self, every: int) -> list[bytes]:
        text = self.text
        offsets = np.flatnonzero(self._starts)[::every].tolist()
        return [text[start:end] for start, end in pairwise([*offsets, len(text)])]


def _find_starts(text: NDArray[np.uint8]) -> NDArray[np.bool_]:
    letter = (text | np.uint8(0x20)) - np.uint8(ord("a")) < 26
    inside_word = letter[1:] & letter[:-1]
    after_space = (text[:-1] == _SPACE) & (text[1:] > _SPACE)
    inside_character = (text[1:] & 0xC0) == 0x80
    starts = np.ones(len(text), np.bool_)
    starts[1:] = ~(inside_word | after_space | inside_character)
    starts[_cuts_in_long_words(letter)] = True
    return starts


def _cuts_in_long_words(letter: NDArray[np.bool_]) -> NDArray[np.intp]:
    # Only letters with a whole token of letters before them can be cuts, and runs of those are few.
    deep = np.append(letter, False)
    deep[:_LETTERS_PER_TOKEN] = False
    for back in range(1, _LETTERS_PER_TOKEN + 1):
        deep[back:-1] &= letter[:-back]
    edges = np.flatnonzero(deep[1:] != deep[:-1]) + 1
    first, end = edges[::2], edges[1::2]
    cuts = -((first - end) // _LETTERS_PER_TOKEN)
    earlier_cuts = np.cumsum(cuts) - cuts
    origins: NDArray[np.intp] = np.repeat(first - earlier_cuts * _LETTERS_PER_TOKEN, cuts)
    return origins + np.arange(len(origins)) * _LETTERS_PER_TOKEN
