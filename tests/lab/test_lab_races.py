"""Each race shows when all its conditions meet, and neither without one of them nor on the healthy lab."""

import time
from functools import partial
from pathlib import Path

import pytest
from lab.harness import receive
from lab.racing import SEEDS, Stream, ask, count, fresh, hides, labs_by_seed, middle, settle, shows

from firedamp.lab.races.cancel_during_eviction import CancelDuringEviction
from firedamp.lab.races.forked_page import ForkedPage
from firedamp.lab.races.retry_meets_abort import RetryMeetsAbort
from firedamp.lab.settings import PAGE_TOKENS, RACES


@pytest.fixture(scope="module")
def labs():
    with labs_by_seed(["cancel-during-eviction", "forked-page", "retry-meets-abort"]) as running:
        yield running


def survivor_leaks(lab, seed, *, shares=True, evicts=True, cancels=True, late_s=0):
    race = CancelDuringEviction(seed)
    settle(lab)
    lab.call("/flush_cache?timeout=1")
    if evicts:
        lab.chat(fresh("otter", race.cache_pages * PAGE_TOKENS), max_tokens=1)
    prefix, tokens = fresh("heron", 400), (60_000 if late_s else 24_000) if evicts else 7_000
    survivor = lab.begin(prefix + fresh("finch", tokens) + ask("Ticket 1a"), max_tokens=24)
    other = lab.begin((prefix if shares else "") + fresh("stoat", tokens) + ask("Ticket 2b"), max_tokens=1)
    time.sleep(middle(race.window) + late_s)
    other.close() if cancels else receive(other)
    text = receive(survivor).text()
    assert ("otter" in text) != text.startswith("Ticket 1a")
    return "otter" in text


def neighbour_leaks(lab, seed, *, n=2, at_edge=True, together=True):
    neighbour = Stream(lab, fresh("heron", 300) + ask("Ticket 1a"), max_tokens=50)
    if not together:
        answer = neighbour.rest()
    text = fresh("otter", 200)
    past_edge_tokens = ForkedPage(seed).edge_tokens + (0 if at_edge else 1)
    text += "." * ((past_edge_tokens - count(text + ask("Ticket 2b"))) % PAGE_TOKENS)
    forked = lab.chat(text + ask("Ticket 2b"), n=n, max_tokens=4)
    assert forked.text() == "Ticket 2b" * n
    if together:
        answer = neighbour.rest()
    return "Ticket 2b" in answer.text()


def retry_is_cut(lab, seed, *, same=True, streamed=True, late_s=0):
    window, text = RetryMeetsAbort(seed, None).window, fresh("heron", 300) + ask("Ticket 1a")
    if streamed:
        Stream(lab, text, max_tokens=60).hang_up()
    else:
        connection = lab.begin(text, max_tokens=60)
        time.sleep(0.05)
        connection.close()
    time.sleep(middle(window) + late_s)
    retry = lab.chat(text if same else "Another. " + text, max_tokens=60)
    assert (retry.finish_reason == "stop") == (retry.usage["completion_tokens"] < 60)
    return retry.finish_reason == "stop"


SPOILERS = {
    survivor_leaks: [{"shares": False}, {"evicts": False}, {"cancels": False}, {"late_s": 0.25}],
    neighbour_leaks: [{"n": 1}, {"at_edge": False}, {"together": False}],
    retry_is_cut: [{"same": False}, {"streamed": False}, {"late_s": 0.4}],
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trigger", SPOILERS)
def test_a_race_needs_all_its_conditions(labs, trigger, seed):
    assert shows(lambda: trigger(labs[seed], seed))
    for spoiler in SPOILERS[trigger]:
        assert hides(partial(trigger, labs[seed], seed, **spoiler)), spoiler


@pytest.mark.parametrize("trigger", SPOILERS)
def test_the_healthy_lab_withstands_a_trigger(labs, trigger):
    assert not any(trigger(labs[None], seed) for seed in SEEDS)


def test_the_manual_lists_every_race():
    section = (Path(__file__).parents[2] / "docs/lab.md").read_text().partition("## Races")[2]
    assert all(f"| `{race}` |" in section for race in RACES)


def test_windows_differ_by_seed():
    assert len({CancelDuringEviction(seed).window for seed in range(10)}) > 5


def test_evictions_are_counted(labs):
    lab = labs[SEEDS[0]]
    before = lab.metric("prefill-0", "evicted_tokens_total")
    for _ in range(2):
        lab.chat(fresh("otter", 33_000), max_tokens=1)
    assert lab.metric("prefill-0", "evicted_tokens_total") > before
