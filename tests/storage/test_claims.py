"""What passes between a driver and the collector when either is lost or falls behind."""

import asyncio
import contextlib
import errno
import gc
import threading

import pytest
from msgspec.structs import replace
from support import tiny
from support.killing import stored
from support.mock import Mock, Reply, says
from support.tiny import SILENT, record

from firedamp.drive import collector as collecting
from firedamp.drive import outbox as outboxes
from firedamp.drive.bodies import Bodies
from firedamp.drive.budget import Budget
from firedamp.drive.collector import Collector
from firedamp.drive.driver import Driver
from firedamp.drive.key_refresher import Refresher
from firedamp.drive.outbox import Outbox
from firedamp.drive.protocols import Checkpoint, Lease, TesterOverloaded, WorkerLost
from firedamp.drive.sources import Workload
from firedamp.judge.checks.coverage import Coverage
from firedamp.judge.tally import Tally
from firedamp.record.folder import RunFolder
from firedamp.record.folder_lock import LockLost
from firedamp.record.rows import to_table
from firedamp.spec.keys import Keys
from firedamp.spec.scenario import Phase
from firedamp.traffic.arrivals import Share


async def collector_in(path):
    collector = Collector(path, tiny.manifest(), Budget(None))
    await collector.start()
    return collector


def test_a_new_collector_takes_each_batch_once_and_counts_what_was_stored(tmp_path):
    first, second = record(), record()

    async def main():
        lost = await collector_in(tmp_path)
        outbox = Outbox(lost, Checkpoint(0))
        outbox.put(first)
        await outbox.flush()
        await lost.progress(up_to_date=True)  # stored, which the driver never hears
        lost._committer.cancel()
        outbox.put(second)
        await outbox.redirect(successor := await collector_in(tmp_path))
        outcomes = (await successor.progress(up_to_date=True)).outcomes
        await outbox.flush()
        await successor.close()
        return outcomes, outbox.unstored_rows

    RunFolder(tmp_path).create(tiny.manifest())
    assert asyncio.run(main()) == ({"useful": 2}, 0)
    assert stored(tmp_path).keys() == {first.request_id, second.request_id}


def test_a_dismissed_driver_is_not_heard_again(tmp_path):
    result, other = record(), record(worker=1)
    intents = [replace(each, **SILENT, ending="lost") for each in (result, other)]

    async def main():
        collector = await collector_in(tmp_path)
        for intent in intents:
            await collector.accept(to_table([intent]), Checkpoint(intent.worker, batch=1, reached={0: 7}))
        claim = await collector.dismiss(0)
        outcomes = dict((await collector.progress()).outcomes)
        for late in result, other:
            await collector.accept(to_table([late]), Checkpoint(late.worker, batch=2))
        await collector.close()
        return claim, outcomes

    RunFolder(tmp_path).create(tiny.manifest())
    assert asyncio.run(main()) == (Checkpoint(0, generation=1, batch=1, reached={0: 7}), {"lost": 1})
    assert {request: row["outcome"] for request, row in stored(tmp_path).items()} == {
        result.request_id: "lost",
        other.request_id: "useful",
    }


def test_no_batch_is_confirmed_after_a_write_that_failed(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def main():
        collector = await collector_in(tmp_path)
        for batch in 1, 2:
            await collector.accept(to_table([record()]), Checkpoint(0, batch=batch))
            with monkeypatch.context() as patch, contextlib.suppress(OSError):
                if batch == 1:
                    patch.setattr(RunFolder, "write_segment", full)
                await collector.progress(up_to_date=True)
        assert await collector.accept(None, Checkpoint(0)) == 0
        with pytest.raises(OSError, match="No space"):
            await collector.close()

    RunFolder(tmp_path).create(tiny.manifest())
    asyncio.run(main())


@pytest.mark.parametrize("gives_up", [False, True])
def test_a_write_that_hangs_and_then_fails_logs_no_traceback(tmp_path, monkeypatch, caplog, gives_up):
    writing, timed_out = threading.Event(), threading.Event()

    def hang(*_):
        writing.set()
        timed_out.wait(30)
        raise OSError(errno.EIO, "the store does not answer")

    async def main():
        collector = await collector_in(tmp_path)
        await collector.accept(to_table([record()]), Checkpoint(0, batch=1))
        await asyncio.to_thread(writing.wait, 30)
        asking = asyncio.create_task(collector.progress(up_to_date=True))
        await asyncio.sleep(0.01)
        if gives_up:
            asking.cancel()
            await asyncio.wait([asking])
        timed_out.set()
        with pytest.raises(OSError, match="does not answer"):
            await (collector.progress(up_to_date=True) if gives_up else asking)

    RunFolder(tmp_path).create(tiny.manifest())
    monkeypatch.setattr(RunFolder, "write_segment", hang)
    asyncio.run(main())
    gc.collect()
    assert "never retrieved" not in caplog.text


@pytest.mark.parametrize("closes", [False, True])
def test_a_collector_that_was_taken_for_dead_writes_no_part_beside_its_successor(tmp_path, monkeypatch, closes):
    async def store(collector, batch):
        await collector.accept(to_table([record()]), Checkpoint(0, batch=batch))
        await collector.progress(up_to_date=True)

    async def main():
        await store(sleeper := await collector_in(tmp_path), 1)
        successor = await collector_in(tmp_path)
        for batch in 2, 3, 4:
            await store(successor, batch)
        monkeypatch.setattr(collecting, "PART_EVERY_S", 0.0)
        with pytest.raises(LockLost):
            await (sleeper.close() if closes else store(sleeper, 2))
        await successor.close()

    RunFolder(tmp_path).create(tiny.manifest())
    asyncio.run(main())
    assert len(stored(tmp_path)) == 4


@pytest.mark.parametrize("mishap", ["its key is fetched anew", "its driver fails"])
def test_a_request_has_one_row_though_its_intent_is_sent_at_a_bad_moment(tmp_path, monkeypatch, mishap):
    async def main(url):
        run, collector = tiny.manifest(), await collector_in(tmp_path)
        run = replace(run, target=replace(run.target, url=url))
        driver = Driver(run, Keys([], run.target), collector, Share())
        monkeypatch.setattr("firedamp.drive.driver.FLUSH_EVERY_S", 60)
        moment = "after_refusal" if mishap == "its key is fetched anew" else "before_sending"
        monkeypatch.setattr(Refresher, moment, lambda *_: driver.outbox.flush())
        if mishap == "its driver fails":
            monkeypatch.setattr(Bodies, "build", lambda *_: 1 / 0)
        await driver.start()
        await driver.renew(Lease(0))
        await asyncio.wait([driver.launch(driver.recipes.workload(0, 0)).done])
        await driver.close()
        await collector.close()

    RunFolder(tmp_path).create(tiny.manifest())
    with Mock(lambda _: Reply([b"bad key"], 401)) as mock:
        asyncio.run(main(mock.url))
    assert len(stored(tmp_path)) == 1


class Stuck:
    """A collector that hears, and stores nothing until it is freed."""

    def __init__(self):
        self.rows, self.free = {}, False

    async def accept(self, rows, claim):
        self.rows |= {row["number"]: row for row in rows.to_pylist()} if rows else {}
        return claim.batch * self.free


def test_a_row_with_a_leak_does_not_wait_for_a_plain_loads_next_flush(monkeypatch):
    monkeypatch.setattr("firedamp.drive.driver.PLAIN_FLUSH_PERIODS", 10_000)

    async def main(url):
        run, sink = tiny.manifest(command="run"), Stuck()
        run, sink.free = replace(run, target=replace(run.target, url=url)), True
        driver = Driver(run, Keys([], run.target), sink, Share())
        await driver.start()
        await driver.renew(Lease(0))
        for index in range(2):
            await driver.launch(driver.recipes.workload(0, index)).done
        async with asyncio.timeout(20):
            while not any(row["marks"] for row in sink.rows.values()):
                await asyncio.sleep(0.01)
        await driver.close()
        return run.is_plain_load

    with Mock(lambda _: says(mock.requests[0].code)) as mock:
        assert asyncio.run(main(mock.url))


async def play(mock, phase, sink, meanwhile):
    run = tiny.manifest()
    run = replace(run, target=replace(run.target, url=mock.url), scenario=replace(run.scenario, phases=[phase]))
    driver = Driver(run, Keys([], run.target), sink, Share())
    await driver.start()
    await driver.renew(Lease(0))
    playing = asyncio.create_task(driver.play(Workload(0)))
    await meanwhile(driver)
    sink.free = True
    await playing
    await driver.close()
    return await driver.renew(Lease(0))


async def once_full(driver):
    while not driver.outbox.is_full:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.2)


def test_an_open_loop_records_what_a_stuck_collector_keeps_it_from_sending(monkeypatch):
    monkeypatch.setattr(outboxes, "MOST_UNSTORED_ROWS", 40)
    with Mock() as mock:
        asyncio.run(play(mock, Phase("open", requests=50, rate=100, prompt_tokens="300"), sink := Stuck(), once_full))
    unsent = [row["error"] for row in sink.rows.values() if row["ending"] == "unsent"]
    assert set(unsent) == {"the collector had fallen behind"}
    assert len(sink.rows) == len(unsent) + len(mock.requests) == 50


def test_a_closed_loop_waits_for_a_stuck_collector_and_the_result_says_so(monkeypatch):
    monkeypatch.setattr(outboxes, "MOST_UNSTORED_ROWS", 10)
    sent = []

    async def look(driver):
        await once_full(driver)
        sent.append(len(mock.requests))

    with Mock() as mock:
        status = asyncio.run(
            play(mock, Phase("closed", requests=30, concurrency=2, prompt_tokens="300"), Stuck(), look)
        )
    assert sent[0] <= 12 and len(mock.requests) == 30
    assert status.held_back_s > 0
    assert "the full concurrency for 3 s" in " ".join(Coverage(Tally(), tiny.manifest(held_back_s=3)).not_covered())


def test_results_that_were_packed_early_are_held_and_sent_once_in_place_of_their_intents():
    records, sink = [record() for _ in range(150)], Stuck()
    outbox, sink.free = Outbox(sink, Checkpoint(0)), True
    for each in records:
        outbox.put(each)
    for each in records[:140]:
        outbox.put_result(each)
    numbers = sorted(each.number for each in records)
    assert sorted(number for rows in outbox.unstored() for number in rows["number"].to_pylist()) == numbers
    assert outbox.unstored_rows == 150
    asyncio.run(outbox.flush())
    assert (len(sink.rows), outbox.unstored_rows) == (150, 0)


def test_rows_that_stay_unstored_end_the_run(monkeypatch):
    class Dead:
        async def accept(self, rows, claim):
            raise WorkerLost

    async def main():
        outbox = Outbox(Dead(), Checkpoint(0))
        outbox.put(record())
        assert not await outbox.flush()
        monkeypatch.setattr(outboxes, "UNSTORED_FOR_S", 0.0)
        await outbox.deliver()

    with pytest.raises(TesterOverloaded, match="leaving 1 rows unstored"):
        asyncio.run(main())


def test_a_lease_that_was_held_up_is_no_leave_to_send():
    async def main():
        run = tiny.manifest()
        driver = Driver(run, Keys([], run.target), Stuck(), Share())
        await driver.renew(Lease(100))
        fresh = driver.leased
        await driver.renew(Lease(90))
        return fresh, driver.leased

    assert asyncio.run(main()) == (True, False)
