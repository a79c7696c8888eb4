"""The pool, the prefix cache and the queue, with no server around them."""

import asyncio
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firedamp.lab.admission import Admission
from firedamp.lab.cache import PrefixCache
from firedamp.lab.offload import HostTier
from firedamp.lab.pool import Pool
from firedamp.lab.protocol import Refusal


def fill(pool, cache, lease, texts):
    pool.write(lease.pages[lease.hits :], texts[lease.hits :], 0)
    cache.publish(lease)


def hits(pool, cache, prompt, salt=""):
    """Prefill a prompt of one page a letter."""
    texts = [letter.encode() for letter in prompt]
    with cache.lease(texts, salt) as lease:
        fill(pool, cache, lease, texts)
        return len(lease.reused)


def test_freed_pages_are_reused_first_and_unwiped():
    pool = Pool(10)
    pages = pool.allocate(2)
    pool.write(pages, [b"a", b"b"], 7)
    pool.free(pages)
    assert pool.read(pool.allocate(3)) == [b"a", b"b", b""]


def test_only_a_prefix_under_the_same_salt_hits():
    pool = Pool(40)
    cache = PrefixCache(pool, HostTier(1, len(pool.texts)))
    assert [hits(pool, cache, prompt) for prompt in ("abcd", "abcd", "abxd", "xbcd")] == [0, 3, 2, 0]
    assert [hits(pool, cache, "abcd", "salt") for _ in range(2)] == [0, 3]


def test_eviction_takes_the_tail_of_the_least_recently_used():
    pool = Pool(8)
    cache = PrefixCache(pool, HostTier(1, len(pool.texts)))
    assert [hits(pool, cache, prompt) for prompt in ("abcd", "efgh", "abcd", "ijk")] == [0, 0, 3, 0]
    assert [hits(pool, cache, prompt) for prompt in ("abcd", "efgh")] == [3, 2]


def test_the_host_tier_reloads_only_what_it_still_holds():
    pool = Pool(3)
    cache = PrefixCache(pool, HostTier(2, 64))
    for between, reloaded in ((["xyz"], 2), (["xyz", "uvw"], 0)):
        cache.flush()
        for prompt in ("abc", *between):
            hits(pool, cache, prompt)
        with cache.lease([b"a", b"b", b"c"], "") as lease:
            assert pool.read(lease.pages[: lease.hits]) == [b"a", b"b"][:reloaded]


def test_a_host_tier_may_hold_nothing_or_many_pools():
    for pages, reloaded in ((0, []), (100, [b"a"] * 100)):
        host = HostTier(pages, 3)
        for key in range(100):
            host.store(key, b"a")
        assert host.load(range(100)) == reloaded


@given(st.lists(st.lists(st.lists(st.sampled_from([b"a", b"b"]), min_size=1, max_size=4), max_size=3)))
def test_overlapping_requests_keep_their_own_text_and_lose_no_page(batches):
    pool = Pool(12)
    cache = PrefixCache(pool, HostTier(1, len(pool.texts)))
    for batch in batches:
        with ExitStack() as stack:
            leases = [(stack.enter_context(cache.lease(texts, "")), texts) for texts in batch]
            for lease, texts in leases:
                fill(pool, cache, lease, texts)
            assert all(pool.read(lease.reused + lease.fresh) == texts for lease, texts in leases)
    cache.flush()
    assert sorted(pool.allocate(12)) == list(range(12))


def test_requests_wait_for_pages_in_a_bounded_queue_that_small_ones_may_pass():
    async def scenario():
        admission = Admission(10, max_running=8, max_queued=1)

        async def occupy(pages):
            async with admission.hold(pages):
                pass

        async with admission.hold(6):
            waiting = asyncio.create_task(occupy(6))
            await asyncio.sleep(0)
            assert admission.queued == 1
            await occupy(4)
            with pytest.raises(Refusal, match="queue is full"):
                await occupy(5)
        await waiting
        assert (admission.held_pages, admission.running, admission.queued) == (0, 0, 0)

    asyncio.run(scenario())
