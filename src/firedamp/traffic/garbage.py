"""Tells token salad, which corrupt state produces, from any text that a sound model might write.

It errs towards "not salad": whatever it lets through is still a wrong answer, and is judged by contrast.
"""

import itertools
import re
import unicodedata

from firedamp.traffic.degeneration import has_invalid_characters
from firedamp.traffic.lines import WORDS

_SEARCHED_CHARS = 320
_COMMON = WORDS | frozenset(
    re.findall(
        r"\w+",
        "about above after all also an any are as asked at be because been but by can cannot could did do does don end "
        "exactly find from has have he her here i if in into is it its let like line lines may me more my no not note "
        "now of on or out passphrase please run said see so some sorry such sure t text than that their them then "
        "there these they this ticket up us were what when which who will with would you your",
    )
)
_OUR_MARKS = re.compile(r"\w*\d[a-z]\d\w*|\w*(?:[b-z][aeiou]){4}\w*")  # codes, addresses and dye, however mangled
_WORD = re.compile(r"[a-z\u00c0-\u024f]+|[^\W\d_a-z\u00c0-\u024f]+")
_SYMBOL_RUN = re.compile(r"([^\w\s\-=_*#.|~`\u2500-\u257f])\1{15}")  # but for those that draw lines
_CODE_SYMBOLS = re.compile(r"[_{}\[\]<>\\$^@]")
_ONE_SCRIPT = {"HIRAGANA": "CJK", "KATAKANA": "CJK", "KATAKANA-HIRAGANA": "CJK", "IDEOGRAPHIC": "CJK"}


def _script(word: str) -> str:
    name = unicodedata.name(word[0], "").partition(" ")[0]
    return _ONE_SCRIPT.get(name, name)


def is_salad(text: str, *, breaks_a_line: bool = False) -> bool:
    """Less is asked of text that breaks into a line which was being copied rightly, since no remark belongs there."""
    text = text[:_SEARCHED_CHARS].lower()
    if has_invalid_characters(text) or _SYMBOL_RUN.search(text):
        return True
    words = _WORD.findall(_OUR_MARKS.sub(" the ", text))
    strange = [word for word in words if word not in _COMMON]
    scripts = [_script(word) for word in strange]
    foreign, kinds = set(scripts) - {"LATIN"}, len(set(strange))
    changes = sum(one != other for one, other in itertools.pairwise(scripts))
    if (len(foreign) > 1 and changes >= 3) or (foreign and changes >= 6):
        return True
    if breaks_a_line and foreign and kinds >= 3 and len(strange) > 0.6 * len(words):
        return True
    is_unlike_prose = breaks_a_line or len(_CODE_SYMBOLS.findall(text)) >= 3
    return is_unlike_prose and kinds >= 8 and len(strange) > 0.85 * len(words)
