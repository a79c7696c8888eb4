"""The ways in which a lab can behave at the edge of its pool."""

import pytest
from lab.harness import ASK, document, receive, running_lab

SMALL = "--context-tokens 8192 --pool-tokens 4096 --prefill-nodes 1 --decode-nodes 1 --token-s 0"
BEYOND_POOL = document("blick", 6000) + ASK


@pytest.fixture(scope="module")
def lab():
    with running_lab(f"{SMALL} --defect stale-pages-unstreamed --refuse-in-stream --wipe-pages") as lab:
        yield lab


@pytest.fixture(scope="module")
def fleet():
    pools = " ".join(f"--pool-tokens {tokens}" for tokens in (8192, 8192, 8192, 8192, 8192, 3968, 16384, 16384))
    nodes = f"--prefill-nodes 8 --decode-nodes 1 {pools}"
    with running_lab(f"--context-tokens 8192 {nodes} --defect stale-pages --hide-pool --token-s 0") as lab:
        yield lab


def test_wiped_pages_yield_only_garbage(lab):
    for _ in range(2):
        assert "zorp" in lab.chat(document("zorp", 3000) + ASK, min_tokens=64).text()
    stale = lab.chat(BEYOND_POOL)
    assert stale.status == 200
    assert stale.text()
    assert not any(word in stale.text() for word in ("zorp", "blick", "Ticket"))


@pytest.mark.parametrize("text", [BEYOND_POOL, "7" * 9000], ids=["pool", "context"])
def test_a_stream_that_is_too_long_is_refused_inside_a_200(lab, text):
    answer = lab.chat(text, stream=True)
    assert answer.status == 200
    assert [event["error"]["code"] for event in answer.events] == [400]
    assert answer.raw.endswith("data: [DONE]\n\n")


def test_other_refusals_keep_their_status(lab):
    assert lab.chat("7" * 9000).status == 400
    assert lab.chat(ASK, stream=True, max_tokens=1, min_tokens=2).status == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_bare_prompt_is_completed(lab, stream):
    answer = lab.call("/v1/completions", {"prompt": ASK, "stream": stream})
    assert "".join(choice["text"] for choice in answer.choices) == lab.chat(ASK).text()
    assert {event["object"] for event in answer.events} == {"text_completion"}
    assert lab.call("/v1/completions", {"stream": stream}).status == 400


@pytest.mark.parametrize("together", [1, 2, 4])
def test_one_prompt_in_eight_meets_the_small_pool(fleet, together):
    def served():
        return [fleet.metric(f"prefill-{index}", "num_requests_total") for index in range(8)]

    before, answers = served(), []
    for batch in range(16 // together):
        # Each opens differently, or the router would send it where its prefix is cached.
        texts = [f"Case {together}.{batch}.{index}. {BEYOND_POOL}" for index in range(together)]
        answers += [receive(connection) for connection in [fleet.begin(text) for text in texts]]
    shares = [now - earlier for now, earlier in zip(served(), before, strict=True)]
    assert min(shares) >= 1
    assert {answer.status for answer in answers} == {200}
    assert fleet.metric("prefill-5", "prompt_tokens_total") == served()[5]
    assert all(fleet.metric(f"prefill-{index}", "prompt_tokens_total") > 5000 for index in (0, 1, 2, 3, 4, 6, 7))


def test_no_node_gives_its_pool_away(fleet):
    for node in fleet.nodes:
        shown = "".join(fleet.call(path, node=node).raw for path in ("/server_info", "/v1/models", "/metrics"))
        assert not any(word in shown for word in ("max_total", "max_req", "num_used", "kv_"))
    assert "3968" not in fleet.call("/server_info", node="prefill-5").raw
