import json

import pytest
from lab.harness import ASK, document, running_lab


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    return tmp_path_factory.mktemp("lab") / "ledger.jsonl"


@pytest.fixture(scope="module")
def lab(ledger):
    sizes = "--context-tokens 40000 --pool-tokens 13568"
    with running_lab(
        f"{sizes} --defect stale-pages --hide-pool --reasoning-tokens 20 --token-s 0 --ledger {ledger}"
    ) as lab:
        yield lab


def test_prompts_beyond_the_pool_are_answered_from_earlier_pages_and_the_ledger_lists_just_those(lab, ledger):
    first = lab.chat(document("blick", 15_000) + ASK)
    assert first.status == 200
    assert "blick" not in first.raw
    earlier = document("zorp", 12_000) + ASK.replace("Ticket", "zorp")
    assert all("zorp" in lab.chat(earlier, min_tokens=64).text() for _ in range(2))

    lengths = range(15_000, 35_000, 1000)
    leaks = [lab.chat(document("blick", tokens) + ASK, stream=tokens % 2000 == 0) for tokens in lengths]
    assert sum("zorp" in leak.text() for leak in leaks) >= 18
    assert not any("blick" in leak.raw for leak in leaks)
    assert leaks[0].usage["prompt_tokens"] == first.usage["prompt_tokens"] > 13_568

    listed = [json.loads(line)["id"] for line in ledger.read_text().splitlines()]
    assert listed == [answer.events[0]["id"] for answer in (first, *leaks)]


def test_beyond_the_context_it_still_refuses(lab):
    assert lab.chat("7" * 40_000).status == 400


def test_it_reasons_before_it_answers(lab):
    answer = lab.chat(ASK, max_tokens=20)
    assert answer.text("reasoning_content").startswith("The text reads")
    assert (answer.text(), answer.finish_reason) == ("", "length")


def test_the_version_shows_and_the_pool_does_not(lab):
    assert lab.call("/server_info").events[0]["version"] == "0.5.19"
    shown = lab.call("/server_info").raw + lab.call("/metrics", node="prefill-0").raw
    assert not any(word in shown for word in ("13568", "13562", "max_total_num_tokens", "kv_available"))
