"""A healthy lab, as a client sees it."""

import json

import pytest
from lab.harness import ASK, CHAT, chat_body, document, eventually, receive, running_lab

from firedamp.lab.tokens import Tokens, render

CONTEXT, POOL = 16_384, 8_192


@pytest.fixture(scope="module")
def lab():
    sizes = f"--context-tokens {CONTEXT} --pool-tokens {POOL} --decode-pool-tokens {CONTEXT}"
    with running_lab(f"{sizes} --decode-nodes 1 --keys 2 --max-queued 1 --token-s 0.002") as lab:
        yield lab


def prompt_of(tokens):
    return "7" * (tokens - Tokens(render([("user", "")])).count)


def hold_decode_pool(lab):
    connection = lab.begin("Hello.", max_tokens=CONTEXT - 20, ignore_eos=True, stream=True)
    eventually(lambda: lab.metric("decode-0", "token_usage") == 1)
    return connection


def wait_until_idle(lab):
    engines = [name for name in lab.nodes if name != "router"]
    eventually(lambda: not any(lab.metric(name, "num_used_tokens") for name in engines))


def test_discovery(lab):
    assert lab.call("/v1/models").events[0]["data"][0]["max_model_len"] == CONTEXT
    (info,) = lab.call("/server_info").events
    assert (info["max_total_num_tokens"], info["max_req_input_len"]) == (POOL, POOL - 6)
    assert (info["version"], info["disaggregation_mode"], info["api_key"]) == ("0.5.22", "prefill", lab.keys[0])
    assert lab.call("/get_server_info").events == [info]


def test_keys(lab):
    refused = lab.call(CHAT, chat_body("Hello."), key="wrong")
    assert (refused.status, refused.events) == (401, [{"error": "Unauthorized"}])
    assert lab.call(CHAT, chat_body("Hello."), key=lab.keys[1]).status == 200
    assert lab.call("/health", key="wrong").status == 200
    assert lab.keys[0] not in lab.target_file.read_text()
    assert (lab.target_file.parent / "key-0").stat().st_mode & 0o077 == 0


def test_streamed_and_whole_replies_agree(lab):
    text = "Note 1.\nWe saw a zorp.\n" + ASK
    whole = lab.chat(text)
    streamed = lab.chat(text, stream=True, stream_options={"include_usage": True})
    assert whole.text().startswith("Ticket 9x8w7v\nNote 1.")
    assert (streamed.text(), streamed.usage, streamed.finish_reason) == (whole.text(), whole.usage, "stop")
    assert streamed.raw.endswith("data: [DONE]\n\n")
    assert len({event["id"] for event in streamed.events + whole.events}) == 2


@pytest.mark.parametrize(
    ("fields", "tokens", "reason"),
    [
        ({"max_tokens": 2}, 2, "length"),
        ({"max_completion_tokens": 40, "ignore_eos": True}, 40, "length"),
        ({"max_tokens": 90, "min_tokens": 30}, 30, "stop"),
    ],
)
def test_output_length(lab, fields, tokens, reason):
    answer = lab.chat('Answer with only "1234".', **fields)
    assert (answer.usage["completion_tokens"], answer.finish_reason) == (tokens, reason)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("tokens", "max_tokens", "words"),
    [
        (POOL - 6, 1, f"exceeds the maximum allowed length ({POOL - 6} tokens)"),
        (CONTEXT, 1, "longer than the model's context length"),
        (100, CONTEXT - 99, "maximum context length"),
    ],
)
def test_what_does_not_fit_is_refused(lab, tokens, max_tokens, words, stream):
    answer = lab.chat(prompt_of(tokens), max_tokens=max_tokens, stream=stream)
    (error,) = answer.events
    assert (answer.status, error["object"], error["code"]) == (400, "error", 400)
    assert words in error["message"]


def test_the_longest_prompt_is_answered(lab):
    assert lab.chat(prompt_of(POOL - 7), max_tokens=1).usage["prompt_tokens"] == POOL - 7


@pytest.mark.parametrize("body", [[], {}, {"messages": []}, chat_body(3), chat_body("Hi.", max_tokens=-1)])
def test_a_malformed_request_gets_400(lab, body):
    assert lab.call(CHAT, body).status == 400


def test_the_cache_honours_salts_and_flushes(lab):
    text = document("zorp", 1000)

    def cached_tokens(**fields):
        return lab.chat(text, max_tokens=1, **fields).usage["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens() == 0
    assert cached_tokens() > 900
    assert cached_tokens(cache_salt="a") == 0
    assert cached_tokens(cache_salt="a") > 900
    eventually(lambda: lab.call("/flush_cache", {}).status == 200)
    assert cached_tokens() == 0


def test_tool_definitions_cost_tokens_and_are_cached_ahead_of_the_messages(lab):
    tools = [{"type": "function", "function": {"name": "look", "description": document("tool", 500)}}]
    bare, first, second = lab.chat("Hello."), lab.chat("Hello.", tools=tools), lab.chat("Goodbye.", tools=tools)
    assert first.usage["prompt_tokens"] > bare.usage["prompt_tokens"] + 500
    assert (first.cached_tokens, second.cached_tokens > 450) == (0, True)
    assert lab.chat("Hello.", tools=[]).usage == bare.usage


def test_a_conversation_reuses_its_earlier_turns_and_its_last_is_obeyed(lab):
    messages, earlier_tokens = [], 0
    for word, tokens in (("one", 400), ("two", 400), ("three", 0)):
        messages.append({"role": "user", "content": document(word, tokens) + f'Answer with only "{word}".'})
        answer = lab.call(CHAT, {"messages": messages})
        assert answer.text() == word
        assert answer.cached_tokens == earlier_tokens // 64 * 64
        messages.append({"role": "assistant", "content": answer.text()})
        earlier_tokens = answer.usage["prompt_tokens"]


def test_a_full_pool_queues_then_refuses_and_a_hang_up_frees_it(lab):
    holder = hold_decode_pool(lab)
    waiter = lab.begin("Hello.")
    eventually(lambda: lab.metric("decode-0", "num_queue_reqs") == 1)
    refused = lab.chat("Hello.", stream=True)
    assert refused.status == 503
    assert "queue is full" in json.loads(refused.raw)["message"]
    holder.close()
    assert receive(waiter).text() == "Hello."
    wait_until_idle(lab)


@pytest.mark.parametrize("node", ["router", "prefill-0", "decode-0"])
def test_options_tells_a_hook_from_an_unknown_path(lab, node):
    paths = ("/abort_request", "/flush_cache", "/nothing")
    assert [lab.call(path, node=node, method="OPTIONS").status for path in paths] == [405, 405, 404]


def test_a_busy_node_is_flushed_only_with_a_timeout(lab):
    holder = hold_decode_pool(lab)
    assert [lab.call(path, {}).status for path in ("/flush_cache", "/flush_cache?timeout=1")] == [400, 200]
    holder.close()
    wait_until_idle(lab)


def test_abort_ends_running_and_waiting_requests(lab):
    holder = hold_decode_pool(lab)
    waiter = lab.begin("Hello.")
    eventually(lambda: lab.metric("decode-0", "num_queue_reqs") == 1)
    assert lab.call("/abort_request", {"abort_all": True}).status == 200
    assert [receive(each).finish_reason for each in (holder, waiter)] == ["abort", "abort"]
    wait_until_idle(lab)
