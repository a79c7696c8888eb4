"""Invents each owner's dye: eight made-up nouns that mark its prompts, new in every run."""

import functools
import re
from collections.abc import Sequence

import numpy as np

from firedamp.traffic.draws import draws

WORDS_EACH = 8
TICKET_WORD = 6  # which of them a ticket may hold; addressed lines use those before it
# A model that mangles a word changes a syllable or two, which leaves it short of any other.
MIN_DIFFERENT_LETTERS = 6
CONSONANTS = "bdfgklmnprstvz"
VOWELS = "aeiou"
# No English word holds five such syllables followed by one of these; a test checks that against a dictionary.
ENDINGS = "hjwx"
_FEW_OWNERS = 8


def syllables_for(owners: int) -> int:
    """Returns the length of a dye word, which grows with the owners so that a chance match stays rare."""
    return 5 if owners <= _FEW_OWNERS else 6 if owners <= 64 * _FEW_OWNERS else 7


def shape(syllables: int) -> re.Pattern[str]:
    """Returns a pattern for dye words. It looks behind from an ending, so it finds plurals and glued words too."""
    return re.compile(f"[{ENDINGS}](?<=((?:[{CONSONANTS}][{VOWELS}]){{{syllables}}}.))")


def invent(nonce: str, owners: Sequence[str]) -> dict[str, list[str]]:
    words = _words(nonce, len(owners))
    return {owner: list(words[at * WORDS_EACH : (at + 1) * WORDS_EACH]) for at, owner in enumerate(owners)}


@functools.lru_cache(maxsize=4)
def _words(nonce: str, owners: int) -> tuple[str, ...]:
    source = draws(nonce, "dye")
    alphabets = [CONSONANTS, VOWELS] * syllables_for(owners) + [ENDINGS]
    letters = np.zeros((len(alphabets), owners * WORDS_EACH), np.uint8)  # a column for each word
    words: list[str] = []
    while (count := len(words)) < owners * WORDS_EACH:
        word = "".join([alphabet[int(next(source) * len(alphabet))] for alphabet in alphabets])
        letters[:, count] = np.frombuffer(word.encode(), np.uint8)
        differing = (letters[:, :count] != letters[:, count : count + 1]).view(np.uint8).sum(axis=0, dtype=np.uint8)
        if differing.min(initial=MIN_DIFFERENT_LETTERS) >= MIN_DIFFERENT_LETTERS:
            words.append(word)
    return tuple(words)
