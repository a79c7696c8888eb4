"""An answer is aligned with its expected lines: what is innocent passes, and what went wrong is named and placed."""

import random

import pytest

from firedamp.traffic import dye
from firedamp.traffic.garbage import is_salad
from firedamp.traffic.grading import grade as graded_by
from firedamp.traffic.lines import Document

CODE, TICKET = "1a2b3c4d5e6f7g8h", "9z8y7x6w5v4u3t2s"
DOCUMENT = Document(CODE, dye.invent("nonce", ["ann"])["ann"], 20)
LINES = [DOCUMENT.line(at) for at in range(5, 9)]
A, B, C, D = map(str, LINES)
OPENING = f"Ticket {TICKET}\n"
WHOLE = f"{OPENING}{A}\n{B}\n{C}\n{D}"
SALAD = " ral 的 umber )] sof tion 数据 prev _{ wick ens ог ther ## lam 了 orth ive"  # noqa: RUF001


def grade(answer, *, lines=LINES, was_cut=False, padded=False):
    return graded_by(answer, lines, [DOCUMENT], [TICKET, CODE], was_cut=was_cut, padded=padded)


INNOCENT = {
    "exact": WHOLE,
    "no ticket": f"{A}\n{B}\n{C}\n{D}",
    "a preface": f"{OPENING}Sure! Here is the text from line {A[:8]} to line {D[:8]}:\n\n{A}\n{B}\n{C}\n{D}",
    "a preface in Chinese": f"{OPENING}好的。以下是从 {A[:8]} 行到 {D[:8]} 行的文本。\n{A}\n{B}\n{C}\n{D}",
    "a fence and a remark": f"{OPENING}```text\n{A}\n{B}\n{C}\n{D}\n```\nLet me know if you need anything else! 😊",
    "white space": WHOLE.replace("\n", "  \r\n\r\n\t").replace(" the ", "\u00a0the  "),
    "one line": WHOLE.replace("\n", " "),
    "capitals": WHOLE.upper(),
    "a list": OPENING + "\n".join(f"{n}. **{line.address}**: “{line.text}”" for n, line in enumerate(LINES, 1)),
    "labels": OPENING + "\n".join(f"Line {line.address}:\n> {line}" for line in LINES),
    "no addresses": OPENING + "\n".join(line.text for line in LINES),
    "a remark between": f"{OPENING}{A}\n{B}\n\nAnd here is the text from line {C[:8]} on:\n{C}\n{D}",
    "an early start": f"{OPENING}{DOCUMENT.line(4)}\n{A}\n{B}\n{C}\n{D}",
    "a late end": f"{WHOLE}\n{DOCUMENT.line(9)}",
}


@pytest.mark.parametrize("answer", INNOCENT.values(), ids=INNOCENT)
def test_an_innocent_answer_is_right_to_its_end(answer):
    assert grade(answer) == (4, None, None)


@pytest.mark.parametrize("answer", INNOCENT.values(), ids=INNOCENT)
def test_an_innocent_answer_is_right_wherever_its_budget_cuts_it(answer):
    first = answer.lower().index(LINES[0].text[:6].lower())
    cuts = [end for end in range(1, len(answer)) if answer is not INNOCENT["an early start"] or end > first + 8]
    assert [answer[:end] for end in cuts if grade(answer[:end], was_cut=True).damage] == []


@pytest.mark.parametrize("rest", ["", "\n...and so on.", "\nThat is all that I have room for."])
def test_a_stop_at_the_end_of_a_line_is_innocent(rest):
    assert grade(f"{OPENING}{A}\n{B}{rest}") == (2, None, None)


# The right text, the rest of the answer, and the damage.
WRONG = {
    "salad within a line": (f"{OPENING}{A}\n{B[:21]}", SALAD, "garbage"),
    "salad from the start": ("", SALAD, "garbage"),
    "salad between lines": (f"{OPENING}{A[:-1]}", f".{SALAD}\n{B}", "garbage"),
    "salad after the end": (WHOLE[:-1], f".{SALAD}", "garbage"),
    "plain salad": (f"{OPENING}{A[:20]}", " ral umber sof tion prev wick ens ther lam orth ive", "garbage"),
    "token 0": (f"{OPENING}{A[:20]}", "!" * 40, "garbage"),
    "invalid bytes": (f"{OPENING}{A[:20]}", "\ufffd\ufffd \ufffd", "garbage"),
    "a broken word": (f"{OPENING}{A[:15]}", f"{A[18:]}\n{B}", "broken_word"),
    "a lost word": (f"{OPENING}{A[:20]}", f"{A[24:]}\n{B}", "lost_piece"),
    "a lost syllable": (f"{OPENING}{A[:29]}", f"{A[31:]}\n{B}", "lost_piece"),
    "a repeated word": (f"{OPENING}{A[:24]}", f"{A[20:]}\n{B}", "repeated_piece"),
    "a repeated last word": (f"{OPENING}{A[:-1]}", f" inside.\n{B}", "repeated_piece"),
    "a piece lost from an address": (f"{OPENING}{A[:-1]}", f".\n{B[:2]}{B[5:]}\n{C}", "lost_piece"),
    "a skipped line": (f"{OPENING}{A[:-1]}", f".\n{C}\n{D}", "wrong_line"),
    "the like line of another block": (OPENING[:-1], f"\n{DOCUMENT.line(13)}\n{DOCUMENT.line(14)}", "wrong_line"),
    "a line again": (f"{OPENING}{A[:-1]}", f".\n{A}\n{A}", "loop"),
    "one word over and over": ("", "Stone " * 40, "loop"),
    "a line of another prompt": (f"{OPENING}{A[:-1]}", f".\n0a0a0a0a{B[8:]}", "invented_line"),
    "another word": (f"{OPENING}{A[:24]}", " cupboard and found a sandwich inside.", "invented_line"),
    "a refusal": (OPENING[:-1], f"\nI cannot find line {A[:8]} in the text.", "missing_line"),
    "a refusal that ends in the address": (OPENING[:-1], f"\nThere is no line {A[:8]}.", "missing_line"),
    "a stop within a line": (f"{OPENING}{A}\n{B[:21]}", "", "stopped_early"),
    "the ticket alone": (OPENING[:-1], "", "stopped_early"),
}


@pytest.mark.parametrize(("right", "rest", "damage"), WRONG.values(), ids=WRONG)
def test_what_went_wrong_is_named_and_placed(right, rest, damage):
    graded = grade(right + rest)
    assert graded.damage == damage
    assert abs(graded.wrong_at - len(right)) <= 2
    assert int(graded.lines) == sum(str(line)[:-1] in right for line in LINES)


LATIN_SALAD = " ificationsTimer proport Helsinki umber sof tion prev wick ens ther lam orth ive anchor grav elder unct"


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "answer",
    [
        f"{OPENING}{A}\n{B}\n{'the ' * 180}",
        f"{OPENING}{A}\n{LATIN_SALAD[:70]}",
        f"{OPENING}{A}\n{'Our quarterly figures were revised by the board. ' * 6}",
        f"{OPENING}{'the ' * 44}",
        f"Note {CODE}{f' of run {CODE}' * 7}",
        f"{OPENING}{LATIN_SALAD[:70]}",
        f"{OPENING}{A[:20]}{'.' * 200}",
        f"{OPENING}{A[:20]}{chr(10) * 40}",
        WHOLE.replace(" the ", "\ufffd\ufffd\ufffd the "),
        f"{OPENING}{A[:20]}{'!' * 60}{A[20:]}\n{B}",
    ],
)
def test_junk_that_fills_the_budget_is_no_remark(answer, padded):
    assert grade(answer, was_cut=True, padded=padded).damage


def test_salad_in_latin_letters_is_garbage_outside_a_line_too():
    assert grade(f"{OPENING}{LATIN_SALAD}", was_cut=True).damage == "garbage"


@pytest.mark.parametrize("opening", ["[THINK]", "analysis"])
def test_reasoning_in_unknown_marks_may_quote_a_line(opening):
    assert grade(f"{opening} It starts with {A} and goes on. assistantfinal {WHOLE}") == (4, None, None)


@pytest.mark.parametrize("rest", [f"{WHOLE}", "Is there anything else? " * 20, f"...\n{DOCUMENT.line(30)}"])
def test_a_model_may_tire_of_a_long_range(rest):
    lines = [DOCUMENT.line(at) for at in range(5, 31)]
    answer = OPENING + "".join(f"{line}\n" for line in lines[:5]) + rest
    assert grade(answer, lines=lines, was_cut=True, padded=True) == (5, None, None)


def test_a_refusal_that_is_forced_on_to_its_budget_is_no_preface():
    for rest in "Is there anything", f"Note {CODE} of run":
        assert grade(f"{OPENING}I can't find that line. {rest}", was_cut=True).damage == "missing_line"


def test_what_a_model_writes_when_forced_past_its_end_is_no_garbage():
    assert grade(f"{WHOLE}{SALAD}", padded=True, was_cut=True) == (4, None, None)
    assert grade(f"{OPENING}{A}{SALAD}", padded=True, was_cut=True).damage == "garbage_after_line"
    assert grade(f"{OPENING}{'!' * 200}", padded=True, was_cut=True).damage == "garbage_after_line"
    for begun in A[:20], f"{A}\n{B[:3]}":
        assert grade(f"{OPENING}{begun}{SALAD}", padded=True, was_cut=True).damage == "garbage"


@pytest.mark.parametrize(
    "prose",
    [
        "I'm sorry, but I can't reproduce such a large amount of text verbatim. Would a summary help?",
        "Es tut mir leid, aber diese Zeile konnte ich im obigen Text leider nirgends finden. Bitte prüfen Sie das.",
        "申し訳ありませんが、テキストの中に 4k7w2m9x というラインは見つかりませんでした。Ticket を確認してください。",
        "К сожалению, я не могу найти строку 4k7w2m9x в приведённом выше тексте.",  # noqa: RUF001
        "죄송하지만 위 텍스트에서 4k7w2m9x 줄을 찾을 수 없습니다.",
        '<tool_call>\n{"name": "book_room", "arguments": {"room": "Conference", "hour": "noon", "floor": "top"}}',
        "Niestety nie mogę znaleźć tego wiersza w powyższym tekście, więc proszę sprawdzić jego numer jeszcze raz.",
        "| Line | Text |\n|--------------------------|--------------------------|",
    ],
)
def test_prose_in_any_language_is_no_salad(prose):
    assert not is_salad(prose)


def test_any_lost_or_repeated_letters_are_noticed():
    chance = random.Random(0)
    for _ in range(500):
        at = chance.randrange(len(OPENING) + 10, len(WHOLE) - 12)
        piece = WHOLE[at : at + 4]
        if sum(map(str.isalnum, piece)) >= 3 and "\n" not in WHOLE[at - 4 : at + 8]:
            for answer in WHOLE[:at] + WHOLE[at + 4 :], WHOLE[:at] + piece + WHOLE[at:]:
                assert grade(answer).damage, answer


def test_no_text_crashes_the_grader():
    chance = random.Random(1)
    pieces = [*WHOLE.split(), *SALAD.split(), "İ", "ß", "_", "²", "\n", "", A, B, "ǅ", "\u0307"]
    for _ in range(1500):
        answer = "".join(chance.choice(["", " "]) + each for each in chance.choices(pieces, k=chance.randrange(12)))
        answer = WHOLE[: chance.randrange(len(WHOLE))] + answer
        graded = grade(answer, was_cut=chance.random() < 0.5, padded=chance.random() < 0.5)
        assert 0 <= graded.lines <= 4
        assert (graded.damage is None) == (graded.wrong_at is None)
        assert (graded.wrong_at or 0) <= len(answer)
