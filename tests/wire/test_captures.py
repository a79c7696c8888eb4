"""What real engines sent, and what it means."""

import asyncio

import pytest
from wire.helpers import CAPTURES, ask, capture, parse, raw_server

from firedamp.wire.client import Client

PARIS = "The capital of France is Paris."
LANDMARKS = f"{PARIS} It is a city known for its historical landmarks"
READY = "I'm ready to help you with your questions and concerns. What's"
HOMEWORK = (
    "I'm here to help you with your math homework. I can assist you with solving math problems, "
    "practicing addition math problems" + ", practicing math problems" * 14
)
GENIUS = (
    "You're a brilliant AI assistant, and you're a genius. You can't wait for a moment.\n\n"
    "What is the most important thing you can do in your life?"
)
DECODED = ("from the decode worker", "stop", None, None, None)

# Text, finish reason, and prompt, completion and cached tokens.
ANSWERS = {
    "llama.cpp/chat": (LANDMARKS, "length", 37, 16, 36),
    "llama.cpp/chat_stream": (LANDMARKS, "length", 37, 16, 0),
    "llama.cpp/completions": (" Paris. Paris is the largest city in", "length", 5, 8, 0),
    "llama.cpp/completions_stream": (" Paris. Paris is", "length", 5, 4, 4),
    "llama.cpp/noshift_prompt_fits_output_does_not": (
        f"{READY} your first question or concern? Please feel",
        "length",
        490,
        22,
        0,
    ),
    "llama.cpp/prefix_1_keyA_cold": ("I", "length", 633, 1, 24),
    "llama.cpp/prefix_2_keyB_same_prefix": ("I", "length", 633, 1, 626),
    "llama.cpp/prefix_3_keyB_cache_salt": ("I", "length", 633, 1, 626),
    "llama.cpp/prefix_4_keyB_cache_prompt_false": ("I", "length", 633, 1, 0),
    "llama.cpp/shift_prompt_fits_output_does_not": (HOMEWORK, "length", 490, 80, 0),
    "llama.cpp/unknown_model": ("hi", "length", 31, 1, 24),
    "sglang-router/ok": DECODED,
    "sglang-router/prefill_diemid_stream": DECODED,
    "sglang-router/prefill_slow_stream": DECODED,
    "sglang-router/prefill_sse400_stream": DECODED,
    "vllm/chat": (PARIS, "stop", 37, 8, 0),
    "vllm/chat_stream": (PARIS, "stop", 37, 8, 0),
    "vllm/completions": (" Paris. Paris is a city known for", "length", 5, 8, 0),
    "vllm/min_tokens": (f"{READY} on your", "length", 33, 16, 0),
    "vllm/prefix_1_keyA_cold": ("Question", "length", 633, 1, 0),
    "vllm/prefix_2_keyB_same_prefix": ("Question", "length", 633, 1, 512),
    "vllm/prefix_3_keyB_cache_salt": ("Question", "length", 633, 1, 0),
    "vllm/prompt_fits_output_does_not": (GENIUS, "stop", 1930, 37, 0),
    "vllm/truncate_prompt_tokens": ("A", "length", 64, 1, 0),
}

# Status, cause, and words that the error must keep.
REFUSALS = {
    "llama.cpp/bad_key": (401, "credentials", "Invalid API Key"),
    "llama.cpp/no_key": (401, "credentials", "Invalid API Key"),
    "llama.cpp/noshift_overlength": (400, "length", "730 tokens"),
    "llama.cpp/noshift_overlength_stream": (400, "length", "730 tokens"),
    "llama.cpp/overlength": (400, "length", "2530 tokens"),
    "llama.cpp/overlength_completions": (400, "length", "2500 tokens"),
    "llama.cpp/overlength_stream": (400, "length", "2530 tokens"),
    "llama.cpp/shift_overlength": (400, "length", "730 tokens"),
    "llama.cpp/shift_overlength_stream": (400, "length", "730 tokens"),
    "sglang-router/decode_400_stream": (400, "length", "maximum allowed length"),
    "sglang-router/ok_stream": (503, "server", "No available prefill workers"),
    "sglang-router/prefill_400": (400, "length", "prefill_bad_request"),
    "sglang-router/prefill_400+decode_hang_stream": (502, "server", "decode_server_error"),
    "sglang-router/prefill_400_stream": (400, "length", "prefill_bad_request"),
    "sglang-router/prefill_500_stream": (500, "length", "prefill_internal_error"),
    "sglang-router/prefill_die_stream": (502, "server", "prefill_server_error"),
    "sglang-router/prefill_slow400_stream": (400, "length", "prefill_bad_request"),
    "sglang-router/still-dead_stream": (503, "server", "No available prefill workers"),
    "vllm/bad_key": (401, "credentials", "Unauthorized"),
    "vllm/overlength": (400, "length", "2049 input tokens"),
    "vllm/overlength_stream": (400, "length", "2049 input tokens"),
    "vllm/unknown_model": (404, "request", "`nope` does not exist"),
}

BROKEN = "sglang-router/decode_diemid_stream"

NOT_CHAT = [
    "llama.cpp/health",
    "llama.cpp/models",
    "llama.cpp/models_no_key",
    "llama.cpp/noshift_native_completion",
    "llama.cpp/props",
    "llama.cpp/shift_native_completion",
    "llama.cpp/slots",
    "llama.cpp/tokenize",
    "sglang-router/get_get_server_info",
    "sglang-router/get_v1_models",
    "sglang-router/get_workers",
    "vllm/health",
    "vllm/models",
    "vllm/tokenize",
    "vllm/version",
]


def parse_capture(name):
    status, headers, body, broken = capture(name)
    return parse(body, status, headers, broken)


def test_no_capture_is_left_unclassified():
    found = [f"{path.parent.name}/{path.stem}" for path in CAPTURES.glob("*/*.http")]
    assert sorted(found) == sorted([*ANSWERS, *REFUSALS, BROKEN, *NOT_CHAT])


@pytest.mark.parametrize("name", ANSWERS)
def test_answer(name):
    reply = parse_capture(name)
    usage = (reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens)
    assert (reply.content, reply.finish_reason, *usage) == ANSWERS[name]
    assert (reply.status, reply.refusal, reply.error) == (200, None, "")
    assert reply.server_request_id.startswith(("chatcmpl-", "cmpl-"))


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal(name):
    status, cause, words = REFUSALS[name]
    reply = parse_capture(name)
    assert (reply.status, reply.refusal, reply.content, reply.first_token_s) == (status, cause, "", None)
    assert words in reply.error


def test_decode_dying_mid_stream_keeps_the_text():
    reply = parse_capture(BROKEN)
    assert (reply.content, reply.finish_reason, reply.refusal) == ("from the", None, "transport")


@pytest.mark.parametrize("name", NOT_CHAT)
def test_another_endpoints_reply_is_neither_answer_nor_refusal(name):
    reply = parse_capture(name)
    assert (reply.content, reply.finish_reason, reply.refusal) == ("", None, None)
    assert bool(reply.error) == bool(capture(name).body)


@pytest.mark.parametrize("name", [*ANSWERS, *REFUSALS, BROKEN])
def test_the_client_reads_the_same_from_a_socket(name):
    async def replay():
        async with raw_server((CAPTURES / f"{name}.http").read_bytes()) as url, Client(url) as client:
            return await ask(client)

    got, expected = asyncio.run(replay()), parse_capture(name)
    for field in ("status", "content", "finish_reason", "refusal", "prompt_tokens", "server_request_id"):
        assert getattr(got, field) == getattr(expected, field)
