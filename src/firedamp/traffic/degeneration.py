"""Detects text that has degenerated, as over corrupt state: one token over and over, or invalid characters."""

import re

_SEARCHED_CHARS = 1 << 16
# A unit is at most a token long. Sixteen of a word are senseless, but a single character needs a longer run, and the
# characters with which people draw lines and pad tables need a longer one still.
_REPEATS = re.compile(r"([^\s\-=_*#.|~])\1{23}|((?=(.)(?!\3{11})).{2,12}?)\2{15}|(.)\4{199}", re.DOTALL)
INVALID = re.compile("[\ufffd\x00-\x08\x0e-\x1f]")
_MOST_INVALID = 2  # an output limit may cut the last character in two


def is_degenerate(text: str) -> bool:
    text = text[:_SEARCHED_CHARS]
    return has_invalid_characters(text) or (_may_repeat(text) and _REPEATS.search(text) is not None)


def has_invalid_characters(text: str) -> bool:
    return len(INVALID.findall(text)) > _MOST_INVALID


def _may_repeat(text: str) -> bool:
    """Rules out most texts fifty times faster than `_REPEATS`: any run holds one of these samples twice."""
    return any(text.find(text[at : at + 8], at + 1, at + 20) >= 0 for at in range(0, len(text) - 8, 16))
