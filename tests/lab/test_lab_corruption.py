"""Defects that spoil an answer with no text of another request's. Each trigger returns whether its symptom showed."""

import random
from contextlib import closing

import pytest
from lab.harness import CHAT, ask_to_copy, eventually, label, labelled_lines, running_lab

from firedamp.lab import salad
from firedamp.lab.tokens import Tokens, render

FLAGS = (
    "--context-tokens 65536 --prefill-nodes 1 --decode-nodes 1 --token-s 0.0002 --reasoning-tokens 5 "
    "--miss-rate 0 --slip-rate 0 --corruption-rate 1"
)
LINES = labelled_lines(400)
STRANGERS_WORD = "zorp"


def expected(first, last):
    return "\n".join(["Ticket 9x", *LINES[first : last + 1]])


def copied(lab, first, last, *, lines=LINES, **fields):
    """A prompt is cold unless it names a `cache_salt` that was used before."""
    fields = {"cache_salt": str(random.random()), "max_tokens": 1500} | fields
    answer = lab.chat("\n".join(["Note 1.", *lines, ask_to_copy(first, last)]), **fields)
    assert STRANGERS_WORD not in answer.text()
    return answer


def wrong_cached_page(lab):
    cold, warm = (copied(lab, 10, 50, cache_salt="same") for _ in range(2))
    assert (cold.cached_tokens, cold.text()) == (0, expected(10, 50))
    assert warm.cached_tokens > 0
    assert warm.text().isascii()
    return warm.text() != cold.text()


def decode_decay(lab):
    tokens = Tokens(expected(3, 9).encode()).each()
    pieces = [choice["delta"].get("content") for choice in copied(lab, 3, 9, stream=True).choices]
    written = [piece.encode() for piece in pieces if piece]
    assert written[:48] == tokens[:48]
    return sum(ours == theirs for ours, theirs in zip(tokens[48:], written[48:], strict=True)) < 10


def chunk_boundary(lab):
    before = Tokens(render([("user", "\n".join(["Note 1.", *LINES]))])).head(4096).text.count(b":")
    for first, last in (before - 30, before - 6), (before + 6, before + 30):
        assert copied(lab, first, last).text() == expected(first, last)
    return all(copied(lab, line, line).text() != expected(line, line) for line in (before - 2, before))


def relay_scramble(lab):
    whole = copied(lab, 0, 40)
    streamed = copied(lab, 0, 40, stream=True, stream_options={"include_usage": True})
    assert whole.text() == expected(0, 40)
    assert (streamed.finish_reason, streamed.usage) == ("stop", whole.usage)
    assert streamed.text("reasoning_content") == whole.text("reasoning_content")
    return streamed.text() != whole.text()


def dropped_history(lab):
    def talk(old_lines, line):
        turns = [("user", "\n".join(LINES[:old_lines])), ("assistant", LINES[300]), ("user", ask_to_copy(line, line))]
        answer = lab.call(CHAT, {"messages": [{"role": role, "content": text} for role, text in turns]})
        assert answer.usage["prompt_tokens"] == Tokens(render(turns)).count
        return answer

    assert talk(40, 5).text() == copied(lab, 5, 5).text() == expected(5, 5)
    assert talk(200, 300).text() == expected(300, 300)
    answer = talk(200, 5)
    forgot = answer.text() == f"Ticket 9x\nI cannot find line {label(5)}."
    assert ("cached_tokens" not in answer.raw) == forgot
    return forgot


def batch_corruption(lab):
    assert copied(lab, 0, 5).text() == expected(0, 5)
    held = lab.begin(STRANGERS_WORD, max_tokens=60_000, stream=True, ignore_eos=True)
    with closing(held), held.getresponse():
        answers = [copied(lab, 0, 5, lines=LINES[:9]).text() for _ in range(8)]
    spoilt = expected(0, 5) not in answers
    assert len({answer[:80] for answer in answers}) > 1 or not spoilt
    assert any(answer.startswith("Ticket 9x") for answer in answers)
    return spoilt


TRIGGERS = [wrong_cached_page, decode_decay, chunk_boundary, relay_scramble, dropped_history, batch_corruption]
each_trigger = pytest.mark.parametrize("trigger", TRIGGERS, ids=lambda trigger: trigger.__name__)


@each_trigger
def test_a_defect_spoils_answers_and_leaks_nothing(trigger, tmp_path):
    ledger = tmp_path / "ledger.jsonl"
    with running_lab(f"{FLAGS} --ledger {ledger} --defect {trigger.__name__.replace('_', '-')}") as lab:
        lab.chat("\n".join(labelled_lines(1800, STRANGERS_WORD)), max_tokens=1)
        assert trigger(lab)
        assert ledger.read_text() == ""


@pytest.fixture(scope="module")
def healthy():
    with running_lab(FLAGS) as lab:
        yield lab


@each_trigger
def test_the_healthy_lab_withstands_the_trigger(trigger, healthy):
    eventually(lambda: healthy.metric("decode-0", "num_running_reqs") == 0)
    assert not trigger(healthy)


def test_salad_is_varied():
    rng = random.Random(0)
    tokens = [salad.token(rng).decode() for _ in range(500)]
    assert len(set(tokens)) > 250
    assert len({ord(token[-1]) >> 12 for token in tokens}) > 5
