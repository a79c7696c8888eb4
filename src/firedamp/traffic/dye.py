"""Dye: each owner's eight invented nouns, new in every run."""

import re
from collections.abc import Sequence

import numpy as np

from firedamp.traffic.draws import draws

WORDS_EACH = 8
# A model that mangles a word changes a syllable or two, which leaves it short of any other.
MIN_DIFFERENT_LETTERS = 6
CONSONANTS = "bdfgklmnprstvz"
VOWELS = "aeiou"
# No English word holds five such syllables followed by one of these; a test checks that against a dictionary.
ENDINGS = "hjwx"
_FEW_OWNERS = 8


def syllables_for(owners: int) -> int:
    """More owners mean more words for an invented one to hit by chance, so theirs are longer."""
    return 5 if owners <= _FEW_OWNERS else 6 if owners <= 64 * _FEW_OWNERS else 7


def shape(syllables: int) -> re.Pattern[str]:
    """It takes an ending and looks behind, so that plurals and words glued to others are found too."""
    return re.compile(f"[{ENDINGS}](?<=((?:[{CONSONANTS}][{VOWELS}]){{{syllables}}}.))")


def invent(nonce: str, owners: Sequence[str]) -> dict[str, list[str]]:
    source = draws(nonce, "dye")
    alphabets = [CONSONANTS, VOWELS] * syllables_for(len(owners)) + [ENDINGS]
    letters = np.zeros((len(owners) * WORDS_EACH, len(alphabets)), np.uint8)
    words: list[str] = []
    while len(words) < len(letters):
        word = "".join(alphabet[int(next(source) * len(alphabet))] for alphabet in alphabets)
        letters[len(words)] = np.frombuffer(word.encode(), np.uint8)
        if ((letters[: len(words)] != letters[len(words)]).sum(axis=1) >= MIN_DIFFERENT_LETTERS).all():
            words.append(word)
    return {owner: words[at * WORDS_EACH : (at + 1) * WORDS_EACH] for at, owner in enumerate(owners)}
