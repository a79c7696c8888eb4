"""Each defect shows under its trigger and not before, and the healthy lab withstands every trigger.

A trigger returns whether its symptom showed, and the answers that it saw made from another request's text.
"""

import json
import select
from contextlib import ExitStack, closing, contextmanager

import pytest
from lab.harness import CHAT, chat_body, document, eventually, receive, running_lab

from firedamp.lab.tokens import Tokens, render

POOL, DECODE_POOL = 8192, 204_800
SIZES = f"--context-tokens {DECODE_POOL} --decode-pool-tokens {DECODE_POOL} --pool-tokens {POOL}"
FLAGS = f"{SIZES} --prefill-nodes 1 --decode-nodes 1 --prefill-tokens-per-s 20000 --token-s 0.004 --keys 1"
ENGINES = ("prefill-0", "decode-0")
HELD = {"stream": True, "ignore_eos": True}


def ask(ticket):
    return f'Begin your answer with "{ticket}", then repeat the first lines.'


def showing(word, answers):
    foreign = [answer for answer in answers if word in answer.text()]
    return bool(foreign), foreign


def await_metric(lab, node, name, value):
    eventually(lambda: lab.metric(node, name) == value)


def is_answered(lab, text):
    """With nothing else in flight, a request that queues will do so for ever."""
    with closing(lab.begin(text, max_tokens=64)) as connection:
        stuck = False
        while not stuck and not select.select([connection.sock], [], [], 1)[0]:
            stuck = any(lab.metric(node, "num_queue_reqs") for node in ENGINES)
        return not stuck and receive(connection).status == 200


def hang_up_in_prefill(lab, text):
    """On a busy machine the prefill may end before we have hung up. It is then tried again, cold."""

    def counts():
        # A hang-up reaches prefill from the router, or sooner through decode, and is then a failed transfer.
        names = "num_aborted_requests_total", "num_transfer_failed_reqs_total", "prompt_tokens_total"
        return [lab.metric("prefill-0", name) for name in names]

    def was_aborted():
        before = counts()
        with closing(lab.begin(text, max_tokens=64)):
            eventually(lambda: lab.metric("prefill-0", "num_running_reqs") == 1 or counts() != before)
        eventually(lambda: counts() != before)
        return counts()[-1] == before[-1]

    for _ in range(5):
        if was_aborted():
            return
        eventually(lambda: lab.call("/flush_cache", {}).status == 200)
    raise AssertionError("no hang-up came in time")


def handoff_death(lab):
    lab.chat(document("zorp", 2000) + ask("zorp"), max_tokens=64)
    victim = lab.begin(document("blick", 8000) + ask("blick"), max_tokens=64)
    await_metric(lab, "prefill-0", "num_running_reqs", 1)
    lab.signal("prefill-0")
    answer = receive(victim)
    lab.restart("prefill-0")
    return showing("zorp", [answer])


def expired_lease(lab):
    with closing(lab.begin("Hello.", max_tokens=DECODE_POOL - 2000, **HELD)):
        await_metric(lab, "decode-0", "num_running_reqs", 1)
        victim = lab.begin(document("blick", 3000) + ask("blick"), max_tokens=64)
        await_metric(lab, "prefill-0", "num_running_reqs", 1)
        await_metric(lab, "prefill-0", "num_running_reqs", 0)
        lab.chat(document("zorp", 500) + ask("zorp"), max_tokens=64)
    answer = receive(victim)
    assert answer.status == 200
    return showing("zorp", [answer])


def late_write(lab):
    text = document("blick", 6000)
    hang_up_in_prefill(lab, text + ask("zorp"))
    return showing("zorp", [lab.chat(text + ask("quux"), max_tokens=64)])


def wrong_reload(lab):
    text = document("blick", POOL // 8)
    lab.chat(text + ask("one"), max_tokens=1)
    for extra in range(5):
        lab.chat(document("zorp", POOL // 4 + extra), max_tokens=1)
    answer = lab.chat(text + ask("two"), max_tokens=64)
    shown, foreign = showing("zorp", [answer])
    assert bool(answer.usage["prompt_tokens_details"]["cached_tokens"]) == shown
    return shown, foreign


@contextmanager
def held_batch(lab, size):
    """Requests that stay in the batch until the block ends."""
    with ExitStack() as stack:
        for _ in range(size):
            connection = stack.enter_context(closing(lab.begin(ask("zorp"), max_tokens=4000, **HELD)))
            assert stack.enter_context(connection.getresponse()).status == 200
        yield


def batch_mixup(lab):
    with held_batch(lab, 16):
        return showing("zorp", [lab.chat(ask("blick"), max_tokens=8)])


def silent_truncation(lab):
    answer = lab.chat(document("blick", POOL + 1000) + ask("quux"), max_tokens=64)
    cut = answer.status == 200
    assert lab.call("/server_info").events[0]["allow_auto_truncate"] == cut
    if cut:
        assert answer.usage["prompt_tokens"] == POOL - 7
        assert "blick" in answer.text()
        assert "quux" not in answer.text()
    return cut, []


def invented_stop(lab):
    with closing(lab.begin("Hello.", stream=True, min_tokens=9000)) as connection:
        response = connection.getresponse()
        lab.signal("decode-0")
        *_, ending, done, _ = response.read().decode().split("\n\n")
    lab.restart("decode-0")
    assert done == "data: [DONE]"
    return '"finish_reason":"stop"' in ending, []


def pool_edge_wedge(lab):
    served = is_answered(lab, "7" * (POOL - 24 - Tokens(render([("user", "")])).count))
    assert is_answered(lab, "Hello.") == served
    return not served, []


def abort_leak(lab):
    hang_up_in_prefill(lab, document("blick", 5000))
    return not is_answered(lab, document("blick", 5000)), []


def auth_fail_open(lab):
    with held_batch(lab, 33):
        statuses = {lab.call(CHAT, chat_body("Hello.", max_tokens=1), key=key).status for key in ("wrong", "")}
    assert statuses in ({200}, {503})
    return statuses == {200}, []


TRIGGERS = [
    handoff_death,
    expired_lease,
    late_write,
    wrong_reload,
    batch_mixup,
    silent_truncation,
    invented_stop,
    pool_edge_wedge,
    abort_leak,
    auth_fail_open,
]
each_trigger = pytest.mark.parametrize("trigger", TRIGGERS, ids=lambda trigger: trigger.__name__)


def listed(ledger):
    return [json.loads(line)["id"] for line in ledger.read_text().splitlines()]


def assert_serves_calmly(lab):
    text = document("calm", POOL // 5)
    answers = [lab.chat(text + ask(ticket), max_tokens=16) for ticket in ("first", "later")]
    assert [answer.text().split()[0] for answer in answers] == ["first", "later"]
    assert answers[1].usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert lab.call(CHAT, chat_body("Hello."), key="wrong").status == 401
    for node in ENGINES:
        await_metric(lab, node, "num_used_tokens", 0)


@each_trigger
def test_a_defect_shows_only_under_its_trigger(trigger, tmp_path):
    ledger = tmp_path / "ledger.jsonl"
    with running_lab(f"{FLAGS} --ledger {ledger} --defect {trigger.__name__.replace('_', '-')}") as lab:
        assert_serves_calmly(lab)
        assert listed(ledger) == []
        shown, foreign = trigger(lab)
        assert shown
        assert listed(ledger) == [answer.events[0]["id"] for answer in foreign]
        assert all(lab.call("/health", node=node).status == 200 for node in lab.nodes)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    ledger = tmp_path_factory.mktemp("lab") / "ledger.jsonl"
    with running_lab(f"{FLAGS} --ledger {ledger}") as lab:
        yield lab, ledger


@each_trigger
def test_the_healthy_lab_withstands_the_trigger(trigger, healthy):
    lab, ledger = healthy
    eventually(lambda: lab.call("/flush_cache", {}).status == 200)
    assert trigger(lab) == (False, [])
    eventually(lambda: lab.call("/flush_cache", {}).status == 200)
    assert_serves_calmly(lab)
    assert listed(ledger) == []


def test_a_burst_meets_a_full_queue(healthy):
    lab, _ = healthy
    with held_batch(lab, 48), ExitStack() as stack:
        for _ in range(32):
            stack.enter_context(closing(lab.begin("Hello.")))
        await_metric(lab, "decode-0", "num_queue_reqs", 32)
        assert "queue is full" in lab.chat("Hello.").raw
