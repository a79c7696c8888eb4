"""A reply is read only as far as its request can account for, and a sound one is never cut."""

import itertools
import json
import tracemalloc

import pytest
from wire.helpers import CHAT, delta, event, parse

from firedamp.wire.reply import ReplyParser
from firedamp.wire.reply_limits import extras_of, reply_limits


def limited(tokens, request_bytes=2000, status=200, **body):
    parser = ReplyParser(CHAT)
    parser.limits = reply_limits(tokens, request_bytes // 5, request_bytes, extras_of(body))
    parser.start(status, {})
    return parser


ENDLESS = {
    "short lines": (b"", b"x\n"),
    "one line": (b"data: ", b"x"),
    "comments": (b"", b": ping\n\n"),
    "blank lines": (b":\n", b"\n"),
    "padding": (b"", b" "),
    "empty events": (b"", b'data: {"choices":[]}\n\n'),
    "unknown events": (b"", b"data: {}\n\n"),
    "one event": (b"", b"data: " + b"x" * 999 + b"\n"),
    "long deltas": (b"", delta(content="x" * 9999)),
    "a document": (b'{"choices":[{"text":"', b"x"),
}


@pytest.mark.parametrize("tokens", [16, 256])
@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_reply_costs_what_its_budget_allows(name, tokens):
    opening, unit = ENDLESS[name]
    parser, read = limited(tokens), unit * (2**18 // len(unit))
    tracemalloc.start()
    try:
        parser.feed(opening, 0.1)
        reads = next(at for at in itertools.count(1) if parser.feed(read, 0.1) or parser.has_enough)
        parser.finish(0.1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reads * len(read) < 5 * 2**19 + 9000 * tokens
    assert peak_bytes < 2**23 + 3000 * tokens


@pytest.mark.parametrize("tokens", [16, 256])
def test_few_lines_of_one_large_read_are_parsed(tokens):
    parser = limited(tokens)
    parser.feed(b"a mark\n" + b"x\n" * 2**20, 0.1)
    error = parser.finish(0.1).error
    assert error.startswith("a mark\n")
    assert error.count("\n") < 5000 + 64 * tokens


def fed(parser, pieces, every_s=0.0):
    for at, piece in enumerate(pieces):
        parser.feed(piece, at * every_s)
    assert not parser.has_enough
    return parser.finish(0)


@pytest.mark.parametrize("tokens", [1, 64, 2000])
@pytest.mark.parametrize("ending", [b"\n\n", b"\n"], ids=["apart", "run together"])
def test_a_character_a_chunk_in_a_fat_envelope_is_whole(tokens, ending):
    fat = event({"choices": [{"delta": {"content": "a"}, "content_filter_results": "f" * 850}]}).rstrip()
    piece = b"event: message\nid: 1\n" + fat + ending
    assert fed(limited(tokens), [piece] * 7 * tokens).content == "a" * 7 * tokens


def test_a_long_answer_may_pass_32_mib():
    piece = event({"choices": [{"delta": {"content": "a"}}], "pad": "f" * 900}) * 100
    assert len(fed(limited(40_000), [piece] * 400).content) == 40_000


@pytest.mark.parametrize("ping", [b": ping\n\n", b":" + b" " * 4096 + b"\n\n", b" ", event({"type": "ping"})], ids=len)
def test_keep_alives_may_fill_a_long_prefill(ping):
    assert fed(limited(1), [*[ping] * 10_000, b"\n", delta("stop", content="a")], every_s=0.1).content == "a"


LOGPROB = {"token": " something", "logprob": -0.123456789, "bytes": list(b" something")}


@pytest.mark.parametrize(
    ("body", "entries"),
    [
        ({"logprobs": True, "top_logprobs": 50}, 51 * 200),
        ({"logprobs": 20, "n": 3}, 3 * 21 * 200),
        ({"logprobs": 5, "echo": True}, 6 * 2200),
        ({"prompt_logprobs": 5}, 6 * 2000),
        ({"top_logprobs": -1}, 10_000),
        ({"return_hidden_states": True}, 10_000),
    ],
)
def test_what_the_user_asks_for_beside_the_text_has_room(body, entries):
    entry = json.dumps(LOGPROB, indent=10).encode()
    document = b'{"choices":[{"text":"a","logprobs":[%s]}]}' % b",".join([entry] * entries)
    assert fed(limited(200, 10_000, **body), [document]).content == "a"
    unasked = limited(200, 10_000)
    unasked.feed(document, 0)
    assert unasked.finish(1.0).oversize


@pytest.mark.parametrize("as_json", [True, False])
def test_an_error_may_quote_the_prompt(as_json):
    prompt = "A line of the prompt, which is about this long.\n" * 50_000 + "the end"
    body = json.dumps({"error": {"message": prompt, "input": prompt}}) if as_json else prompt
    assert fed(limited(1, len(prompt), 400), [body.encode()]).error.count("the end") == 1 + as_json


def test_an_event_over_several_lines_is_still_one():
    assert parse(b'data: {"choices": [{"text": "a"}\ndata: ,\ndata: {"text": "b"}]}\n\n').content == "ab"
