import random
from itertools import islice

from lab.harness import ASK, document

from firedamp.lab import model
from firedamp.lab.tokens import PLACEHOLDER, Tokens, render

TRAITS = model.Traits(miss_rate=0.05, slip_rate=0.005, chatty=False)
TEXT = document("zorp", 600) + "The passphrase is 2b4c6d8e.\n" + document("zorp", 600)


def pages_of(text):
    return Tokens(render([("system", "Be brief."), ("user", text)])).pages()


def answer(pages, seed=0):
    return b"".join(model.write(pages, random.Random(seed), TRAITS, 4096).answer).decode()


def test_it_follows_each_instruction_in_turn():
    ask = 'Begin your answer with "Ticket 9x", then state the passphrase, then repeat the first lines of the text.'
    opening, fact, echo = answer(pages_of(TEXT + ask)).split("\n", 2)
    assert (opening, fact) == ("Ticket 9x", "The passphrase is 2b4c6d8e.")
    assert TEXT.startswith(echo)
    assert 90 <= Tokens(echo.encode()).count <= 132


def test_only_means_only():
    assert answer(pages_of(TEXT + 'Answer with only "Ticket 9x".')) == "Ticket 9x"


def test_it_cannot_state_what_its_pages_do_not_hold():
    assert answer(pages_of(TEXT + "State the colour.")) == "I cannot find the colour."


def test_it_misses_and_mangles_one_item_without_shortening_the_rest():
    pages = pages_of(TEXT + ASK)
    answers = [answer(pages, seed).split("\n", 1) for seed in range(2000)]
    missed = [rest for opening, rest in answers if opening == "Let me see."]
    mangled = [opening for opening, _ in answers if opening not in ("Let me see.", "Ticket 9x8w7v")]
    assert 70 <= len(missed) <= 130
    assert 8 <= len(mangled) <= 35
    assert sum("zorp" in rest for rest in missed) > 0.85 * len(missed)


def test_with_no_instruction_at_the_end_it_carries_on_what_it_finds():
    pages = [PLACEHOLDER, *pages_of(TEXT + ASK)[1:-1], *[b""] * 500]
    assert sum("zorp" in answer(pages, seed) for seed in range(100)) >= 95


def test_pages_never_written_yield_endless_garbage():
    draft = model.write([PLACEHOLDER, *[b""] * 20], random.Random(0), TRAITS, 4096)
    assert len(set(draft.answer)) < 20 < len(draft.answer)
    assert len(list(islice(draft.more, 5000))) == 5000
