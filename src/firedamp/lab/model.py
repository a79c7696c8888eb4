"""The "model": it follows a few plain instructions, and can read nothing but the pages that it is given.

It cannot tell whose pages those are. Where they end in no instruction it carries on some text that it finds in them, as
a real model would, and that is all it takes to turn a stale page into a leak.
"""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice

from firedamp.lab.settings import PAGE_TOKENS
from firedamp.lab.tokens import ASSISTANT, END, SPECIAL, USER, Tokens, pages_for

MISS_RATE = 0.05
MANGLE_RATE = 0.01

_PASSAGE_TOKENS = 100
_INSTRUCTION_BYTES = 512
_RECENT_PAGES = 16
_INSTRUCTION = re.compile(
    rb'begin your answer with "(?P<opening>[^"]+)"'
    rb'|answer with only "(?P<only>[^"]+)"'
    rb"|\bstate the (?P<thing>[\w -]+?)(?= and | then |[^\w -]|$)"
    rb"|repeat the first lines",
    re.IGNORECASE,
)
_NOISE = [piece.encode() for piece in ("!", "!", " the", "#", "\ufffd", "\u7684", "}", " of", "\u0436", "_")]
_SHRUG = b"Let me see."


@dataclass(frozen=True)
class Draft:
    """What the model would say, in tokens. `reasoning` and `more` go on for as long as they are asked to."""

    reasoning: Iterator[bytes]
    answer: list[bytes]
    more: Iterator[bytes]


def write(pages: Sequence[bytes], rng: random.Random) -> Draft:
    text = b"".join(pages)
    instructions = _instructions(text) if pages[-1] else []
    start = _users_first_page(pages) if instructions else _recent_page(pages, rng)
    copying = _copy(pages, *start, rng)
    only = [instruction for instruction in instructions if instruction["only"]]
    lines = [_imperfect(_obey(instruction, text, copying), rng) for instruction in only[-1:] or instructions]
    answer = b"\n".join(lines) if lines else _passage(copying)
    return Draft(
        reasoning=chain(Tokens(b"The text reads:\n").each(), _unbroken(_copy(pages, *start, rng))),
        answer=Tokens(answer or _SHRUG).each(),
        more=chain([b"\n"], _unbroken(copying)),
    )


def _instructions(text: bytes) -> list[re.Match[bytes]]:
    tail = text[-_INSTRUCTION_BYTES:]
    if not tail.endswith(ASSISTANT + b"\n"):
        return []
    found = _INSTRUCTION.finditer(tail.rpartition(USER)[2])
    return sorted(found, key=lambda instruction: not instruction["opening"])


def _obey(instruction: re.Match[bytes], text: bytes, copying: Iterator[bytes]) -> bytes:
    if quoted := instruction["opening"] or instruction["only"]:
        return quoted
    if thing := instruction["thing"]:
        fact = re.search(b"The " + re.escape(thing) + rb" is [^.\n]{1,200}\.", text)
        return fact[0] if fact else b"I cannot find the " + thing + b"."
    return _passage(copying)


def _imperfect(line: bytes, rng: random.Random) -> bytes:
    luck = rng.random()
    if luck < MISS_RATE:
        return _SHRUG
    if luck < MISS_RATE + MANGLE_RATE and (words := re.findall(rb"\w+", line)):
        # Real models stumble on long, unfamiliar words, most often by dropping a character.
        word = max(words, key=len)
        dropped = rng.randrange(len(word))
        return line.replace(word, word[:dropped] + word[dropped + 1 :])
    return line


def _users_first_page(pages: Sequence[bytes]) -> tuple[int, int]:
    """The page, and the offset in it, at which the user's text starts."""
    return next(((index, page.index(USER)) for index, page in enumerate(pages) if USER in page), (0, 0))


def _recent_page(pages: Sequence[bytes], rng: random.Random) -> tuple[int, int]:
    """Somewhere in the last text that can be read, with room to carry on: the start of a line, if one is near."""
    legible = [index for index, page in enumerate(pages[:-1]) if len(page) >= PAGE_TOKENS]
    if not legible:
        return 0, 0
    legible = legible[-_RECENT_PAGES:]
    chosen = rng.randrange(max(len(legible) - pages_for(_PASSAGE_TOKENS), 1))
    for index in reversed(legible[max(chosen - 3, 0) : chosen + 1]):
        if (offset := pages[index].find(b"\n")) >= 0:
            return index, offset
    return legible[chosen], 0


def _copy(pages: Sequence[bytes], index: int, offset: int, rng: random.Random) -> Iterator[bytes]:
    """The pages' tokens from a position on, round and round. Of the special tokens only END is kept."""
    for page in chain([pages[index][offset:]], islice(cycle(pages), index + 1, None)):
        tokens = Tokens(page).each() if page else rng.choices(_NOISE, k=PAGE_TOKENS)
        yield from (token for token in tokens if token == END or token not in SPECIAL)


def _passage(copying: Iterator[bytes]) -> bytes:
    """A few lines, up to the end of a sentence or of the turn."""
    tokens: list[bytes] = []
    for token in islice(copying, _PASSAGE_TOKENS + PAGE_TOKENS // 2):
        if token == END:
            if b"".join(tokens).strip():
                break
            continue
        tokens.append(token)
        if len(tokens) >= _PASSAGE_TOKENS and token in (b".", b"\n"):
            break
    return b"".join(tokens).strip()


def _unbroken(copying: Iterator[bytes]) -> Iterator[bytes]:
    return (token for token in copying if token != END)
