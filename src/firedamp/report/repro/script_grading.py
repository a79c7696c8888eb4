"""How a repro script grades an answer. The writer pastes all that follows the first import into each script."""

from __future__ import annotations

import re
import unicodedata

LONGEST_REMARK_CHARS = 120
OUR_MARK = re.compile(r"\d[a-z]\d[a-z]|[a-z]\d[a-z]\d|(?:[b-z][aeiou]){5}")  # of an address, or an invented word
PROSE = re.compile(r"a|and|are|as|can|for|here|i|if|in|is|it|line|lines|not|of|that|the|this|to|was|we|with|you")


def is_salad(text: str, within_line: bool) -> bool:
    """Whether text is what no sound model writes: broken characters, one symbol over and over, or jumbled words."""
    text = text[:320]
    if "\ufffd" in text[:-4] or re.search(r"([!?@$%^&(){}\[\]<>\\])\1{15}", text):  # a cut may split a character
        return True
    words = re.findall(r"[a-z\xdf-\u024f]+|[^\W\d_a-z\xdf-\u024f]+", re.sub(r"\w*\d[a-z]\d\w*", " the ", text))
    scripts = [re.sub("HIRAGANA|KATAKANA.*", "CJK", unicodedata.name(word[0], "?").split()[0]) for word in words]
    changes = sum(scripts[at - 1] != scripts[at] for at in range(1, len(scripts)))
    if changes >= 3 and len(set(scripts) - {"LATIN"}) > 1:
        return True
    return within_line and len(set(words)) >= 12 and sum(map(bool, map(PROSE.fullmatch, words))) < len(words) / 12


def grade(answer: str, lines: list[str], was_cut: bool) -> tuple[float, str]:
    """Returns how many lines came back right, and then "right", "wrong" or "salad".

    Only letters and digits count. A preface, a remark, a line without its address and a stop after a line are innocent.
    """
    answer = answer.lower()
    places = [found.start() for found in re.finditer(r"[^\W_]", answer)]
    text, at = "".join(answer[place] for place in places), 0
    addresses = "|".join(line[:8] for line in lines)

    def salad_from(start: int, within_line: bool) -> bool:
        return is_salad(answer[places[start - 1] + 1 if start else 0 :], within_line)

    for done, line in enumerate(lines):
        sentence = re.sub(r"[\W_]", "", line[8:].lower())
        start = text.find(sentence[:8], at)
        between = re.sub(addresses, "-", text[at:start] if start >= 0 else text[at:])
        if start < 0 and was_cut:  # perhaps within an address, or a preface
            uncut = re.sub(r"(\d[a-z]){8}", "-", between)[:-16]
            is_stray = bool(OUR_MARK.search(uncut)) or "find" in between or len(uncut) > LONGEST_REMARK_CHARS
        elif done:
            is_stray = bool(OUR_MARK.search(between)) or len(between) > LONGEST_REMARK_CHARS
        else:
            is_stray = start < 0 or bool(OUR_MARK.match(between[-4:]))
        if start < 0 or is_stray:
            return done, "salad" if salad_from(at, False) else "wrong" if is_stray else "right"
        right = next(size for size in range(len(sentence), -1, -1) if text.startswith(sentence[:size], start))
        at = start + right
        if right < len(sentence):
            is_cut_here = was_cut and at == len(text)
            return done + right / len(sentence), "salad" if salad_from(
                at, True
            ) else "right" if is_cut_here else "wrong"
    return len(lines), "right"
