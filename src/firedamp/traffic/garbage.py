"""Tells token salad, which corrupt state produces, from any text that a sound model might write.

It errs towards "not salad": whatever it lets through is still a wrong answer, and is judged by contrast.
"""

import itertools
import re
import unicodedata

from firedamp.traffic.degeneration import INVALID, has_invalid_characters
from firedamp.traffic.lines import WORDS

_SEARCHED_CHARS = 320
_COMMON = WORDS | frozenset(
    re.findall(
        r"\w+",
        "about above after all also an any are as asked at be because been but by can cannot could did do does don end "
        "exactly find from has have he her here i if in into is it its let like line lines may me more my no not note "
        "now of on or out passphrase please run said see so some sorry such sure t text than that their them then "
        "there these they this ticket up us were what when which who will with would you your "
        # The commonest of other languages in Latin script, in which a model may be set to answer.
        "das de der des di die e el en es est et het ich il ist je la le les los nicht non o pas que se un und y",
    )
)
_OUR_MARKS = re.compile(r"\w*\d[a-z]\d\w*|\w*(?:[b-z][aeiou]){4}\w*")  # codes, addresses and dye, however mangled
_WORD = re.compile(r"[a-z\u00c0-\u024f]+|[^\W\d_a-z\u00c0-\u024f]+")
_SYMBOL_RUN = re.compile(r"([^\w\s\-=_*#.|~`\u2500-\u257f])\1{15}")  # but for those that draw lines
_CODE_SYMBOLS = re.compile(r"[_{}\[\]<>\\$^@]")
_GLUED = re.compile(r"[a-z]{2}[A-Z][a-z]")
_PAUSE = re.compile(r"[a-z][.,:!?](?:\s|$)")
_JSON_KEY = re.compile(r'\{\s*"\w+"\s*:')  # as in a tool call that the server did not parse
_ONE_SCRIPT = {"HIRAGANA": "CJK", "KATAKANA": "CJK", "KATAKANA-HIRAGANA": "CJK", "IDEOGRAPHIC": "CJK"}


def _script(word: str) -> str:
    name = unicodedata.name(word[0], "").partition(" ")[0]
    return _ONE_SCRIPT.get(name, name)


def is_salad(text: str, *, breaks_a_line: bool = False) -> bool:
    """Less is asked of text that breaks into a line which was being copied rightly, since no remark belongs there."""
    glued, text = len(_GLUED.findall(text, 0, _SEARCHED_CHARS)), text[:_SEARCHED_CHARS].lower()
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
    if len(strange) <= 0.85 * len(words) or _JSON_KEY.search(text):
        return False
    # Prose in a language that we don't know is all strange words too, but has sentences and no words glued together.
    is_unlike_prose = glued > 0 or len(_CODE_SYMBOLS.findall(text)) >= 3 or len(_PAUSE.findall(text)) < len(words) // 24
    return kinds >= 8 if breaks_a_line else kinds >= 14 and is_unlike_prose and not foreign


def is_remark(text: str) -> bool:
    """Whether this is a few words, or prose of the kind that leads up to a line."""
    words = _WORD.findall(_OUR_MARKS.sub(" the ", text.lower()))
    familiar = sum(word in _COMMON or not word.isascii() for word in words)
    return len(words) <= 4 or (familiar >= len(words) / 2 and len(set(words)) >= len(words) / 3)


def first_broken_character(text: str) -> int | None:
    """Returns where invalid characters or a run of one symbol begin, if the text has either."""
    found = [_SYMBOL_RUN.search(text), INVALID.search(text) if has_invalid_characters(text) else None]
    return min((each.start() for each in found if each), default=None)
