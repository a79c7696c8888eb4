"""The independent races show when all their conditions meet, and neither without one of them nor on the healthy lab."""

import json
import time
from functools import partial

import pytest
from lab.harness import receive
from lab.racing import SEEDS, Stream, ask, check_needs_all, fresh, labs_by_seed, middle

from firedamp.lab.races.borrowed_parser import BorrowedParser
from firedamp.lab.races.crossed_buffers import CrossedBuffers
from firedamp.lab.races.shifted_offset import ShiftedOffset

TOOL = {"name": "note", "parameters": {"type": "object"}}
CHAT_TOOLS = [{"type": "function", "function": TOOL}]
WORDS = "we saw the heron " * 18


@pytest.fixture(scope="module")
def labs():
    with labs_by_seed(["shifted-offset", "crossed-buffers", "borrowed-parser"]) as running:
        yield running


def question_is_lost(lab, seed, *, logprobs=True, cached=True, tokens=30_000, late_s=0):
    prefix = fresh("heron", 400)
    if cached:
        lab.chat(prefix, max_tokens=1)
    long = lab.begin(fresh("otter", tokens) + ask("Ticket 1a"), max_tokens=4)
    time.sleep(middle(ShiftedOffset(seed).window) + late_s)
    assert lab.chat(prefix + ask("Ticket 2b"), logprobs=logprobs, max_tokens=4).text() == "Ticket 2b"
    return receive(long).text() != "Ticket 1a"


def text_changes_hands(lab, seed, *, stop="THE END", streamed=False, late_s=0):
    stream = Stream(lab, fresh("heron", 300) + ask("Ticket 1a"), stop=stop, max_tokens=90)
    stream.wait_until(CrossedBuffers(seed).window.start_s + late_s)
    other = lab.chat('Answer with only "yes".', stream=streamed)
    assert stream.rest().status == 200
    return "heron" in other.text()


def call_breaks_off(lab, seed, *, same_api=False, tools=True, late_s=0):
    stream = Stream(lab, f'Now call note with text "{WORDS}".', tools=CHAT_TOOLS)
    stream.wait_until(BorrowedParser(seed).window.start_s + late_s)
    if same_api:
        lab.chat("Hello.", tools=CHAT_TOOLS, max_tokens=1)
    else:
        lab.call("/v1/responses", {"input": "Hello.", "tools": [TOOL] if tools else [], "max_output_tokens": 1})
    answer = stream.rest()
    calls = [call for choice in answer.choices for call in choice["delta"].get("tool_calls", [])]
    arguments = "".join(call["function"]["arguments"] for call in calls)
    assert json.loads(arguments + answer.text()) == {"text": WORDS}
    return bool(answer.text())


SPOILERS = {
    question_is_lost: [{"logprobs": False}, {"cached": False}, {"tokens": 6000}, {"tokens": 90_000, "late_s": 0.25}],
    text_changes_hands: [{"stop": None}, {"streamed": True}, {"late_s": 0.15}],
    call_breaks_off: [{"same_api": True}, {"tools": False}, {"late_s": 0.15}],
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trigger", SPOILERS)
def test_a_race_needs_all_its_conditions(labs, trigger, seed):
    check_needs_all(partial(trigger, labs[seed], seed), SPOILERS[trigger])


@pytest.mark.parametrize("trigger", SPOILERS)
def test_the_healthy_lab_withstands_a_trigger(labs, trigger):
    assert not any(trigger(labs[None], seed) for seed in SEEDS)
