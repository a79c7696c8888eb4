"""The held-out races show when all their conditions meet, and neither without one of them nor on the healthy lab."""

import time
from functools import partial

import pytest
from lab.harness import CHAT, chat_body, receive
from lab.racing import SEEDS, Stream, ask, check_needs_all, fresh, labs_by_seed, middle, settle

from firedamp.lab.races.merged_prefills import MergedPrefills
from firedamp.lab.races.orphaned_choice import OrphanedChoice
from firedamp.lab.races.outgrown_mask import OutgrownMask

TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]
ENDLESS = {"ignore_eos": True, "max_tokens": 2000}


@pytest.fixture(scope="module")
def labs():
    with labs_by_seed(["orphaned-choice", "merged-prefills", "outgrown-mask"]) as running:
        yield running


def newcomer_inherits_text(lab, seed, *, n=2, cancels=True, kept_going=True, late_s=0):
    settle(lab)
    running = [Stream(lab, fresh("finch", 100), **ENDLESS)] if kept_going else []
    forked = Stream(lab, fresh("heron", 300) + ask("Ticket 1a"), n=n, max_tokens=60)
    forked.hang_up() if cancels else forked.rest()
    time.sleep(OrphanedChoice(seed).window.start_s + 0.01 + late_s)
    text = lab.chat('Answer with only "yes".').text()
    for stream in running:
        stream.hang_up()
    assert text.endswith("yes")
    return "heron" in text


def tenant_reads_anothers_prompt(lab, seed, *, shares=True, tenant="b", tokens=30_000, late_s=0):
    def begin(text, name):
        return lab.send(CHAT, chat_body(text, max_tokens=24), headers={"X-Tenant-Id": name})

    prefix = fresh("heron", 450)
    first = begin(prefix + fresh("otter", tokens) + ask("Ticket 1a"), "a")
    time.sleep(middle(MergedPrefills(seed).window) + late_s)
    opening = prefix if shares else fresh("heron", 450)
    text = receive(begin(opening + fresh("finch", 600) + ask("Ticket 2b"), tenant)).text()
    assert receive(first).text().startswith("Ticket 1a")
    return "otter" in text


def answer_is_garbled(lab, seed, *, tools=TOOLS, logprobs=True, fewer=0, apart_s=0):
    race = OutgrownMask(seed)
    settle(lab)
    running = Stream(lab, fresh("finch", 100), tools=tools, **ENDLESS)
    running.wait_until(race.window.end_s)
    burst = []
    for _ in range(race.burst_requests - fewer):
        burst.append(lab.begin(ask("Ticket 1a"), logprobs=logprobs, ignore_eos=True, max_tokens=30))
        time.sleep(apart_s)
    texts = [receive(each).text() for each in burst]
    running.hang_up()
    return not all(text.startswith("Ticket 1a") for text in texts)


SPOILERS = {
    newcomer_inherits_text: [{"n": 1}, {"cancels": False}, {"kept_going": False}, {"late_s": 0.25}],
    tenant_reads_anothers_prompt: [{"shares": False}, {"tenant": "a"}, {"tokens": 90_000, "late_s": 0.25}],
    answer_is_garbled: [{"tools": None}, {"logprobs": False}, {"fewer": 1}, {"apart_s": 0.08}],
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trigger", SPOILERS)
def test_a_race_needs_all_its_conditions(labs, trigger, seed):
    check_needs_all(partial(trigger, labs[seed], seed), SPOILERS[trigger])


@pytest.mark.parametrize("trigger", SPOILERS)
def test_the_healthy_lab_withstands_a_trigger(labs, trigger):
    assert not any(trigger(labs[None], seed) for seed in SEEDS)
