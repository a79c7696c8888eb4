"""Issues and traces codes: 16 characters, digits and letters alternating, so that each costs the same in tokens.

A keyed permutation maps (kind, request number) to a code. Nearly all strings of this shape map back to a number that
no run can issue, which is how an issued code is told from a stray one.
"""

import hashlib
import re
import string
from typing import Literal

from firedamp.traffic.numbering import NUMBERS

CodeKind = Literal["code", "ticket", "needle", "shared"]
_KINDS: tuple[CodeKind, ...] = ("code", "ticket", "needle", "shared")
# A digit comes first, since small models drop a leading letter.
PAIRS = [digit + letter for digit in string.digits for letter in string.ascii_lowercase]
_PAIR_VALUES = {pair: value for value, pair in enumerate(PAIRS)}
_HALF = len(PAIRS) ** 4
_ROUNDS = range(4)
SHARED_NUMBERS = 1 << 26  # few beside NUMBERS, so that they add little to the odds of a false alarm

# It takes one digit and looks around, so that codes glued to other text are found too, and prose is skipped quickly.
SHAPE = re.compile(r"[0-9](?<=(?=((?:[0-9][a-z]){8})).)")


class Codes:
    """Maps request numbers to codes and back, by a Feistel network over two halves of four pairs each."""

    def __init__(self, nonce: str) -> None:
        self._key = nonce.encode()

    def _mix(self, step: int, half: int) -> int:
        return int.from_bytes(hashlib.blake2b(b"%d %d" % (step, half), key=self._key, digest_size=8).digest())

    def issue(self, kind: CodeKind, number: int) -> str:
        left, right = divmod(number * len(_KINDS) + _KINDS.index(kind), _HALF)
        for step in _ROUNDS:
            left, right = right, (left + self._mix(step, right)) % _HALF
        value, pairs = left * _HALF + right, []
        for _ in range(8):
            value, pair = divmod(value, len(PAIRS))
            pairs.append(PAIRS[pair])
        return "".join(pairs)

    def trace(self, code: str) -> tuple[CodeKind, int] | None:
        value = 0
        for at in range(14, -1, -2):
            value = value * len(PAIRS) + _PAIR_VALUES[code[at : at + 2]]
        left, right = divmod(value, _HALF)
        for step in reversed(_ROUNDS):
            left, right = (right - self._mix(step, left)) % _HALF, left
        number, kind = divmod(left * _HALF + right, len(_KINDS))
        return (_KINDS[kind], number) if number < (SHARED_NUMBERS if _KINDS[kind] == "shared" else NUMBERS) else None
