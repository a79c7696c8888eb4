"""Holds an answer against the lines that its task asked for, and says how far it was right and what went wrong.

The two are aligned on their letters and digits alone, so white space, case, fences and emphasis make no difference.
These are innocent too: a preface, a remark between lines or after them, a line without its address, and a stop at the
end of a line. Only the first thing that went wrong is graded.
"""

import functools
import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firedamp.record.rows import Damage
from firedamp.traffic.degeneration import is_degenerate
from firedamp.traffic.garbage import first_broken_character, is_remark, is_salad
from firedamp.traffic.lines import ADDRESS, WORDS, Document, Line, source_of

_DROPPED = re.compile(r"[\W_]+")
_PART_OF_A_LINE = re.compile(r"\d[a-z]\d|[a-z]\d[a-z]|(?:[b-z][aeiou]){5}[hjwx]")  # of an address, or a dye word
_WORD = re.compile(r"[^\W_]+")
_LAST_WORD = re.compile(r"[^\W_]+$")
_ENDS_IN_AN_ADDRESS = re.compile(r"(?:\d[a-z]|[a-z]\d)\w*[^\w\n]*$")
_OPENS_A_LINE = re.compile(r"[^\w\n]*:[^\w\n]*\w")
_STRAY_PIECE = re.compile(r": *\w[\w ]{0,16}")  # between an address and its text
_DECLINES = re.compile(r"\b(?:can|could|do)(?:n?.t| ?not)\b|\bno (?:such )?line\b")
_OPENING_CHARS = 8  # of a line, which find it where its address is left out
_LONGEST_REMARK_CHARS = 120
_LONGEST_PREFACE_CHARS = 200  # an answer that is cut off within so much may not have come to its lines yet
_LONGEST_TAIL_CHARS = 12  # of punctuation and white space, where the budget ends within a line
_TRIED_LINES = 4  # about as many as a task's trials ask for; a model may tire after them
_ELLIPSIS = re.compile(r"\.?\s*[\[(]?(?:\.{3}|\u2026)")
_LONGEST_PIECE, _REALIGNED_CHARS, _LEAST_BROKEN_CHARS = 16, 8, 3


class Grade(NamedTuple):
    lines: float  # that were right, with a share of the last
    damage: Damage | None = None
    wrong_at: int | None = None  # in characters


def _letters(text: str) -> str:
    return _DROPPED.sub("", text.lower())


def _agreeing(one: str, other: str) -> int:
    """Counts the characters with which both start."""
    return next(itertools.compress(itertools.count(), map(operator.ne, one, other)), min(len(one), len(other)))


def _without(text: str, words: set[str]) -> str:
    return _WORD.sub(lambda word: "-" if word[0] in words else word[0], text)


def _occurrences(part: str, text: str, start: int, end: int) -> Iterator[int]:
    while (start := text.find(part, start, end)) >= 0:
        yield start
        start += 1


def grade(
    answer: str,
    lines: Sequence[Line],
    documents: Sequence[Document],
    codes: Sequence[str],
    *,
    was_cut: bool,
    padded: bool,
) -> Grade:
    """Grades an answer. `codes` are those that it may quote, and `padded` says that it was forced on past its end."""
    answer = answer.replace("İ", "I")  # in lower case that is two characters, which would move all later positions

    def part(start: int, end: int | None = None) -> Grade:
        graded = _Alignment(answer[start:end], lines, documents, codes, was_cut or end is not None, padded).grade()
        return graded if graded.wrong_at is None else graded._replace(wrong_at=start + graded.wrong_at)

    if (broken := first_broken_character(answer)) is not None:  # which an alignment of letters would pass over
        before = part(0, broken)
        if not before.damage and before.lines < len(lines):
            is_after_line = padded and before.lines % 1 == 0 and answer[:broken].strip()
            return Grade(before.lines, "garbage_after_line" if is_after_line else "garbage", broken)
    graded = part(0)
    # Reasoning in marks that are unknown to us may quote a line, before the answer itself starts with its ticket.
    if graded.damage not in (None, "garbage") and (again := answer.lower().rfind(codes[0])) > (graded.wrong_at or 0):
        second = part(again)
        return second if not second.damage and second.lines >= max(1, graded.lines) else graded
    return graded


class _Alignment:
    def __init__(
        self,
        answer: str,
        lines: Sequence[Line],
        documents: Sequence[Document],
        codes: Sequence[str],
        was_cut: bool,
        padded: bool,
    ) -> None:
        self._cased, self._answer, self._lines, self._documents = answer, answer.lower(), lines, documents
        self._codes, self._quotable = codes, {*codes, *(line.address for line in lines)}
        self._was_cut, self._padded = was_cut, padded
        last = _LAST_WORD.search(self._answer, max(0, len(self._answer) - 20)) if was_cut else None
        if last and any(each.startswith(last[0]) for each in self._quotable):
            self._answer = self._answer[: last.start()]  # the budget ended within an address or a code
        self._text = _letters(self._answer)

    def grade(self) -> Grade:
        lines, at = self._lines, 0
        for done, line in enumerate(lines):
            body = _letters(line.text)
            if self._text.startswith(line.address + body, at):
                at += len(line.address + body)
                continue
            start, right = self._find(line, body, at, is_first=not done)
            if start is None:
                return self._left_between_lines(done, at)
            if right < len(body):
                return self._left_within_line(done, body, start, right)
            at = start + right
        # What follows the last line is not known, but salad there is still salad.
        if not self._padded and at < len(self._text) and is_salad(self._cased[self._after(at) :]):
            return Grade(len(lines), "garbage", self._after(at))
        return Grade(len(lines))

    @functools.cached_property
    def _positions(self) -> list[int]:
        return [*itertools.compress(itertools.count(), map(str.isalnum, self._answer)), len(self._answer)]

    def _position(self, at: int) -> int:
        """Returns where in the answer one of its letters stands."""
        return self._positions[at]

    def _after(self, at: int) -> int:
        """Returns where in the answer the text after so many letters starts."""
        return self._position(at - 1) + 1 if at else 0

    def _find(self, line: Line, body: str, at: int, *, is_first: bool) -> tuple[int | None, int]:
        """Returns where a line's text starts, if only innocent text stands before it, and how much of it is right."""
        text, end = self._text, len(self._text) if is_first else at + _LONGEST_REMARK_CHARS
        starts = [start + len(line.address) for start in _occurrences(line.address, text, at, end)]
        starts += _occurrences(body[:_OPENING_CHARS], text, at, end)
        rights = [_agreeing(body, text[start : start + len(body)]) for start in starts]
        if not starts:
            return None, 0
        right = max(rights)
        start = starts[rights.index(right)]
        after_gap, before = self._after(start), self._answer[self._after(at) : self._position(start)]
        # A remark may name a line without giving it.
        is_given = (
            right >= _OPENING_CHARS // 2
            or (self._was_cut and start + right == len(text))
            or _OPENS_A_LINE.match(self._answer, after_gap)
        )
        is_sound = not _ENDS_IN_AN_ADDRESS.search(_without(before[-64:], {line.address, *self._codes}))
        is_sound &= line.address not in before or not _STRAY_PIECE.fullmatch(before.rpartition(line.address)[2])
        if not is_first:
            is_sound &= not _PART_OF_A_LINE.search(_without(before, self._quotable)) and self._ends_a_sentence(at)
        is_sound &= start - at <= len(line.address) or not is_salad(before)
        return (start, right) if is_given and is_sound else (None, 0)

    def _ends_a_sentence(self, at: int) -> bool:
        return not re.match(r" ?[^\W\d_]", self._answer[self._after(at) :][:2])

    def _left_between_lines(self, done: int, at: int) -> Grade:
        """Grades an answer that did not go on to its next line."""
        if not done:
            at = min((self._text.find(code) + len(code) for code in self._codes if code in self._text[:160]), default=0)
        where, line = self._after(at), self._lines[done]
        rest = self._answer[where:]
        has_begun = self._text.startswith(line.address[:2], at)
        # A model that had ended, and was made to go on, may write anything.
        may_have_ended = self._padded and at > 0 and not has_begun
        if is_salad(self._cased[where:], breaks_a_line=has_begun):
            return Grade(done, "garbage_after_line" if may_have_ended else "garbage", where)
        if done and (_ELLIPSIS.match(rest) or (may_have_ended and done >= _TRIED_LINES and self._ends_a_sentence(at))):
            return Grade(done)
        if done and not self._ends_a_sentence(at):
            return Grade(done, self._piece(at, line.address + _letters(line.text)) or "invented_line", where)
        if not done and _DECLINES.search(rest, 0, _LONGEST_PREFACE_CHARS):
            return Grade(0, "missing_line", where)
        if _PART_OF_A_LINE.search(_without(rest, self._quotable)) or (
            done and _letters(line.text)[:_OPENING_CHARS] in self._text[at:]
        ):
            damage = self._piece(at, line.address + _letters(line.text)) or self._other_line(where, done)
            return Grade(done, damage, where)
        if is_degenerate(rest):
            return Grade(done, "loop", where)
        if (done or self._was_cut) and len(rest) < _LONGEST_PREFACE_CHARS and (is_remark(rest) or not self._was_cut):
            return Grade(done)
        return Grade(done, "missing_line" if not done and at < len(self._text) else "stopped_early", where)

    def _left_within_line(self, done: int, body: str, start: int, right: int) -> Grade:
        at, lines = start + right, done + right / len(body)
        where = self._after(at)
        rest = self._answer[where:]
        if is_salad(self._cased[where:], breaks_a_line=True):
            return Grade(lines, "garbage", where)
        if at == len(self._text) and len(rest) <= _LONGEST_TAIL_CHARS:
            return Grade(lines) if self._was_cut else Grade(lines, "stopped_early", where)
        following = "".join(line.address + _letters(line.text) for line in self._lines[done + 1 : done + 2])
        if piece := self._piece(at, body[right:] + following):
            return Grade(lines, "broken_word" if self._breaks_word(at, self._lines[done], right) else piece, where)
        return Grade(lines, "loop" if is_degenerate(rest) else "invented_line", where)

    def _piece(self, at: int, expected: str) -> Damage | None:
        """Says whether the answer falls into step again after a short piece that was lost, or that came twice."""
        skipped = _agreeing(expected, self._text[at:])
        text, at, expected = self._text, at + skipped, expected[skipped:]
        for size in range(1, _LONGEST_PIECE + 1):
            self._piece_chars = size
            if (later := expected[size : size + _REALIGNED_CHARS]) and text[at : at + _REALIGNED_CHARS] == later:
                return "lost_piece"
            if text.startswith(text[max(0, at - size) : at] + expected[:_REALIGNED_CHARS], at) and at >= size:
                return "repeated_piece"
        return None

    def _breaks_word(self, at: int, line: Line, right: int) -> bool:
        """Whether a piece of several letters turned a common word into no word. Models stumble only on strange ones."""
        words = re.findall(r"\w+", line.text.lower())
        ends = itertools.accumulate(map(len, words))
        expected = next(word for word, end in zip(words, ends, strict=True) if end > right)
        where = self._position(at)
        got = re.findall(r"\w*$", self._answer[:where][-32:])[0] + re.findall(r"^\w*", self._answer[where:][:32])[0]
        is_no_word = got.isalpha() and got not in WORDS and not _PART_OF_A_LINE.search(got)
        return expected in WORDS and is_no_word and self._piece_chars >= _LEAST_BROKEN_CHARS

    def _other_line(self, where: int, done: int) -> Damage:
        """Says what the line is that came in place of the right one."""
        for found in ADDRESS.finditer(self._answer, where):
            if source := source_of(found[0], self._documents):
                line, following = source[0].line(source[1]), _letters(self._answer[found.end() :])
                if following[:_OPENING_CHARS] and _letters(line.text).startswith(following[:_OPENING_CHARS]):
                    return "loop" if line in self._lines[:done] else "wrong_line"
        return "loop" if is_degenerate(self._answer[where:]) else "invented_line"
