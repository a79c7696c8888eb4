"""The lab's model, and the scribe, copy lines that are named by their labels."""

import random
import re
import time

import pytest
from lab.harness import ASK, ask_to_copy, complaint, label, labelled_lines
from support import scribe

from firedamp.lab import model
from firedamp.lab.tokens import Tokens, render

LINES = labelled_lines(40)
REPEAT = "Repeat the text above word for word."
GIVE = (
    f'Begin your answer with "Ticket 9x", then give line {label(30)}, line {label(2)} and line {label(39)} of the text '
    f"above exactly, then copy it from line {label(9)} to line {label(11)}."
)
FACT = "The passphrase is 2b4c."
HEADING = f"Note 1. {FACT}"
ANSWERS = {
    ask_to_copy(8, 22): ["Ticket 9x", *LINES[8:23]],
    ask_to_copy(3, 3).replace("then", "then state the passphrase, then"): ["Ticket 9x", FACT, LINES[3]],
    GIVE: ["Ticket 9x", LINES[30], LINES[2], LINES[39], *LINES[9:12]],
    REPEAT: [HEADING, *LINES],
    ask_to_copy(77, 5): ["Ticket 9x", f"I cannot find line {label(77)}."],
    ask_to_copy(35, 77): ["Ticket 9x", *LINES[35:]],
}


def pages_of(question, lines=LINES):
    turns = [("user", [HEADING, *lines[:10]]), ("assistant", lines[10:20]), ("user", [*lines[20:], question])]
    return Tokens(render([("system", "Be brief."), *((role, "\n".join(said)) for role, said in turns)])).pages()


def answer(pages, seed=0, *, miss_rate=0, slip_rate=0, chatty=False, budget=2000):
    draft = model.write(pages, random.Random(seed), model.Traits(miss_rate, slip_rate, chatty), budget)
    return b"".join(draft.answer).decode()


@pytest.mark.parametrize("question", ANSWERS)
def test_the_model_and_the_scribe_give_the_lines_asked_for(question):
    assert answer(pages_of(question)).split("\n") == ANSWERS[question]
    read = " ".join([HEADING, *LINES, question]).split()
    assert scribe.compose(read, 2000, write_on=False) == " ".join(ANSWERS[question]).split()


def test_the_scribe_answers_the_last_question_only():
    read = " ".join([*LINES[:3], ASK, ask_to_copy(0, 0), *LINES[3:5], ask_to_copy(3, 4)]).split()
    assert scribe.compose(read, 99, write_on=False) == " ".join(["Ticket 9x", *LINES[3:5]]).split()


def test_a_million_tokens_cost_little_more_than_the_budget():
    lines = labelled_lines(40_000)
    for question in REPEAT, ask_to_copy(39_000, 1):
        pages = pages_of(question, lines)
        began_s = time.process_time()
        assert 200 < Tokens(answer(pages, budget=200).encode()).count < 1200
        assert time.process_time() - began_s < 0.1


def test_the_miss_rate_spares_copying():
    assert answer(pages_of(ask_to_copy(1, 2)), miss_rate=1).split("\n") == ["Let me see.", *LINES[1:3]]


def test_slips_are_those_of_a_small_model():
    pages, wanted, seen = pages_of(ask_to_copy(4, 6)), LINES[4:7], set()
    words = set(f"Be brief. {HEADING} {' '.join(LINES)}".split())
    answers = [answer(pages, seed, slip_rate=0.1, budget=200).split("\n")[1:] for seed in range(600)]
    assert 0.65 < answers.count(wanted) / len(answers) < 0.8
    for lines in answers:
        if len(lines) > len(wanted):
            seen.add("loop")
            lines.pop()
        elif lines in ([], wanted[::2]):
            seen.add("skip" if lines else "stop")
        if set(lines) & set(LINES[7:]):
            seen.add("stray")
        for word in set(" ".join(lines).split()) - words:
            assert re.fullmatch(r"\d[a-z]\d[a-z]:|b.r.g.n.l.v", word)
            seen.add("label" if word.endswith(":") else "syllable")
    assert seen == {"loop", "skip", "stop", "stray", "label", "syllable"}


def test_a_chatty_model_dresses_the_same_lines_in_many_ways():
    answers = [answer(pages_of(ask_to_copy(4, 6)), seed, chatty=True) for seed in range(60)]
    assert all(line in each.replace("**", "") for each in answers for line in ["Ticket 9x", *LINES[4:7]])
    for dress in "```", "**", "\n2. ", "home.\n\n5", f"to {label(6)}", "Sure!", "I hope":
        assert 0 < sum(dress in each for each in answers) < len(answers), dress


@pytest.mark.parametrize("flag", ["--miss-rate", "--slip-rate", "--corruption-rate"])
def test_a_rate_is_a_chance(flag):
    assert complaint(f"{flag} 2") == f"{flag} must be between 0 and 1, not 2.0"
