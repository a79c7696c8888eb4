import json

import pytest
from wire.helpers import CHAT, delta, event, parse, parse_pieces

from firedamp.wire.reply import DEFAULT_LIMITS, Reply, ReplyParser

DONE = b"data: [DONE]\n\n"
HEALTHY = delta(role="assistant", content="") + delta(content="he") + delta("stop", content="llo") + DONE
WHOLE = json.dumps({"choices": [{"message": {"content": "hello"}, "finish_reason": "stop"}]}, indent=1).encode()


def started():
    parser = ReplyParser(CHAT)
    parser.start(200, {})
    return parser


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(HEALTHY, id="LF"),
        pytest.param(HEALTHY.replace(b"\n", b"\r\n"), id="CRLF"),
        pytest.param(HEALTHY.replace(b"\n", b"\r"), id="CR"),
        pytest.param(b"\xef\xbb\xbf" + HEALTHY, id="BOM"),
        pytest.param(b":\n\n: keep-alive\n\nid: 1\nretry: 5\nevent: message\n" + HEALTHY, id="other fields"),
        pytest.param(HEALTHY.replace(b"data: ", b"data:"), id="no space"),
        pytest.param(HEALTHY.replace(b'"delta"', b'\r\ndata: "delta"'), id="multi-line data"),
        pytest.param(HEALTHY.removesuffix(DONE).rstrip(), id="no last blank line"),
        pytest.param(HEALTHY.replace(b"\n\n", b"\n"), id="no blank lines"),
        pytest.param(WHOLE, id="unstreamed"),
        pytest.param(b"\xef\xbb\xbf\n \n" + WHOLE + b"\n", id="unstreamed and padded"),
    ],
)
@pytest.mark.parametrize("content_type", ["text/event-stream", "application/json"])
def test_framing(body, content_type):
    reply = parse(body, headers={"Content-Type": content_type})
    assert (reply.content, reply.finish_reason, reply.refusal, reply.error) == ("hello", "stop", None, "")


def test_one_event_can_hold_everything():
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 501,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 500},
    }
    choice = {"delta": {"content": "hi"}, "finish_reason": "stop"}
    body = event({"id": "body", "model": "m", "choices": [choice], "usage": usage})
    assert parse(body, headers={"X-Request-Id": "header"}) == Reply(
        status=200,
        content="hi",
        finish_reason="stop",
        server_request_id="body",
        model="m",
        prompt_tokens=9,
        completion_tokens=501,
        cached_tokens=0,
        reasoning_tokens=500,
        first_token_s=1.0,
        last_token_s=1.0,
        first_answer_s=1.0,
        chunks=1,
    )


def test_a_header_names_the_request_when_the_body_does_not():
    assert parse(HEALTHY, headers={"X-Request-ID": "a\udcff"}).server_request_id == "a\ufffd"


@pytest.mark.parametrize(
    "first",
    [{"content": "a"}, {"reasoning": "a"}, {"reasoning_content": "a"}, {"tool_calls": [{"function": {"name": "a"}}]}],
)
def test_only_text_counts_as_a_token(first):
    parser = started()
    parser.feed(b": keep-alive\n\n" + delta(role="assistant", content="", tool_calls=[{"index": 0, "id": "c"}]), 1)
    assert not parser.answering
    parser.feed(delta(**first), 2)
    assert parser.answering
    parser.feed(delta(content="b"), 3)
    parser.feed(delta("stop") + DONE, 4)
    reply = parser.finish(5)
    assert (reply.first_token_s, reply.last_token_s, reply.chunks) == (2, 3, 2)


def test_an_unstreamed_answer_is_timed_by_its_last_bytes():
    parser = started()
    parser.feed(WHOLE[:9], 1)
    parser.feed(WHOLE[9:], 2)
    reply = parser.finish(60)
    assert (reply.first_token_s, reply.last_token_s) == (2, 2)
    assert parser.finish(61) == reply


def test_reasoning_under_both_names_counts_once():
    assert parse(delta(reasoning="a", reasoning_content="a") + delta(reasoning_content="b")).reasoning == "ab"


def test_interleaved_choices_and_tool_calls_come_out_whole():
    def call(index, **function):
        return delta(tool_calls=[{"index": index, "type": "function", "function": function}])

    choices = delta(content="a") + delta(index=1, content="x") + delta(content="b") + delta(index=1, content="y")
    calls = call(0, name="f", arguments="1") + call(1, name="g", arguments="3") + call(0, arguments="2")
    reply = parse(choices + calls)
    assert (reply.content, reply.tool_text) == ("ab\nxy", "f\n12\ng\n3")


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('"€ \u2028"'.encode(), "€ \u2028"),
        (b'"a\xffb"', "a\ufffdb"),
        (b'"a\\ud800b"', "a\ufffdb"),
        (b'"a\tb"', "a\tb"),
        (b'[{"type": "text", "text": "a"}, "b"]', "ab"),
        (b"null", ""),
        (b"7", ""),
    ],
)
def test_odd_content(content, text):
    assert parse(b'data: {"choices": [{"delta": {"content": %s}}]}\n\n' % content).content == text


def test_a_surrogate_pair_may_span_events():
    assert parse(delta(content="\ud83d") + delta(content="\ude00")).content == "😀"


@pytest.mark.parametrize("odd", [b"NaN", b"-1", b"2147483648", b"9" * 5000, b"1e999", b"true", b'"7"', b"[]", b"{}"])
def test_an_odd_field_does_not_cost_the_text(odd):
    template = b'data: {"id": @, "usage": {"prompt_tokens": @}, "choices": [{"index": @, "delta": {"content": "a"}}]}'
    reply = parse(template.replace(b"@", odd))
    assert (reply.content, reply.prompt_tokens, reply.refusal) == ("a", None, None)


@pytest.mark.parametrize(
    "body",
    [
        b"<html>\n<p>MARK</p>\n</html>",
        b"data: MARK\n\n",
        b'data: ["MARK"]\n\n',
        b'{"output": "MARK"}',
        b'data: {"choices": ["MARK"]}\n\n',
        b'data: {"choices": [{"delta": "MARK"}]}\n\n',
        b'data: {"error": null, "choices": [{"delta": {"content": "MARK',
        b'{"choices": [{"message": {"content": "MA\\u0052K',
        pytest.param(b'data: {"a": "MARK", "b": ' + b"[" * 20_000 + b"]" * 20_000 + b"}\n\n", id="deep"),
    ],
)
def test_what_is_not_understood_is_kept_but_is_no_refusal(body):
    reply = parse(body)
    assert "MARK" in reply.error
    assert (reply.content, reply.finish_reason, reply.refusal) == ("", None, None)


def test_an_escape_does_not_stick_to_a_mark_in_an_error():
    assert "MARK" in parse(json.dumps({"error": "saw\nMARK\there"}).encode(), 500).error.split()


@pytest.mark.parametrize("body", [b"", DONE, delta(content="a"), delta(content="a") + DONE])
def test_a_clean_end_with_no_finish_reason_is_no_refusal(body):
    reply = parse(body)
    assert (reply.finish_reason, reply.refusal, reply.error) == (None, None, "")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (event({"error": {"message": "MARK", "code": 503}}), "overload"),
        (event({"error": "MARK"}), "server"),
        (event({"object": "error", "message": "MARK", "code": 400}), "request"),
        (event({"message": "MARK", "type": "Overloaded", "code": 529}), "overload"),
        (event({"choices": [{"error": {"message": "MARK", "code": 429}}]}), "rate_limit"),
        (b"event: error\ndata: MARK\n\n", "server"),
        (b'error: {"message": "MARK exceeds the available context size"}\n\n', "length"),
        (b'data: {\'error\': {"message": "MARK", "code": 504}}\n\n', "gateway_timeout"),
    ],
)
@pytest.mark.parametrize("text", ["", "some"])
def test_an_error_inside_a_stream_is_a_refusal(error, cause, text):
    reply = parse(delta(content=text) + error + DONE)
    assert (reply.content, reply.refusal) == (text, cause)
    assert "MARK" in reply.error


def test_an_error_inside_an_unstreamed_200_is_a_refusal():
    assert parse(b'{"error": {"message": "slow down", "code": 429}}').refusal == "rate_limit"


@pytest.mark.parametrize(("reason", "cause"), [("abort", "abort"), ("error", "server"), ({"type": "abort"}, "abort")])
def test_a_failed_finish_is_a_refusal_even_if_a_stop_follows(reason, cause):
    assert parse(delta(reason, content="a") + delta("stop")).refusal == cause


@pytest.mark.parametrize("reason", ["cancelled", "timeout"])
def test_tensorrt_llm_has_its_own_words_for_an_abort(reason):
    reply = parse(delta(content="a") + delta(reason) + DONE)
    assert (reply.content, reply.refusal, reply.refused_by) == ("a", "abort", "engine")


@pytest.mark.parametrize("index", [0, "read loosely"])
@pytest.mark.parametrize("nested", [True, False], ids=["LiteLLM", "OpenRouter"])
@pytest.mark.parametrize(
    ("native", "ending"),
    [
        ("abort", ("abort", "abort")),
        ("error", ("error", "server")),
        ("insufficient_system_resource", ("insufficient_system_resource", "server")),
        ("end_turn", ("stop", None)),
        (["abort"], ("stop", None)),
    ],
)
def test_a_failure_that_a_gateway_calls_stop_is_a_refusal(native, ending, nested, index):
    fields = {"native_finish_reason": native}
    choice = {"finish_reason": "stop", "index": index, "message": {"content": "The capital of", "role": "assistant"}}
    choice |= {"provider_specific_fields": fields} if nested else fields
    reply = parse(json.dumps({"object": "chat.completion", "choices": [choice]}).encode())
    assert (reply.finish_reason, reply.refusal) == ending


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After-Ms": "250"}, 0.25),
        ({"retry-after-ms": "0", "retry-after": "1"}, 0),
        ({"retry-after-ms": "nan", "retry-after": "2"}, 2),
        ({"retry-after-ms": "Thu, 01 Jan 2026 00:00:00 GMT"}, None),
    ],
)
def test_a_wait_in_milliseconds_is_preferred(headers, seconds):
    assert parse(b"slow down", 429, headers).retry_after_s == seconds


def test_a_broken_connection_is_a_refusal_only_before_the_finish_reason():
    assert parse(delta(content="a"), broken=True).refusal == "transport"
    assert parse(WHOLE[:-20], broken=True).refusal == "transport"
    assert parse(HEALTHY, broken=True).refusal is None
    assert parse(b"", 413, broken=True).refusal == "body_size"


def test_finishing_before_anything_came():
    assert ReplyParser(CHAT).finish(1) == Reply()


def test_a_huge_event_in_small_pieces():
    # Quadratic work on this many pieces would run into the suite's timeout.
    body = delta("stop", content="x" * 1_200_000)
    assert parse_pieces(body[at : at + 2] for at in range(0, len(body), 2)).content == "x" * 1_200_000


def test_reading_stops_at_the_limit():
    most_bytes = 2 * len(delta(content="a"))
    limits = DEFAULT_LIMITS._replace(read_bytes=most_bytes, held_bytes=most_bytes)
    assert not parse(delta(content="a") * 2, limits=limits).oversize
    reply = parse(delta(content="a") * 3, limits=limits)
    assert (reply.content, reply.oversize, reply.refusal) == ("aa", True, None)


@pytest.mark.parametrize(
    "odd",
    [
        delta(content='say "a"\n'),
        delta(content="a", reasoning="hm"),
        delta(content=""),
        delta(content=None),
        delta("stop", content="a"),
        delta(content="a", index=1),
        delta(content="a").replace(b'"a"', b'"a"}, "error": {"message": "b"'),
        delta(content="a").replace(b'"a"', b'"\xff"'),
        delta(content="a").replace(b'"a"', b'"a\n\ndata: b"'),
        delta(content="content"),
        delta(content="a")[:30],
    ],
)
def test_events_of_one_shape_read_the_same_one_at_a_time_as_together(odd):
    events = [*(delta(content=text) for text in "abc"), odd, *(delta(content=text) for text in "def")]
    assert parse_pieces(events) == parse_pieces([b"".join(events)])
