import asyncio
import shutil
import time

import pyarrow as pa
from msgspec.structs import replace
from support import tiny
from support.tiny import SILENT, record

from firedamp.drive import collector as collecting
from firedamp.drive import driver as driving
from firedamp.drive.budget import Budget
from firedamp.drive.protocols import Checkpoint, Lease
from firedamp.record import folder as storing
from firedamp.record.folder import RunFolder
from firedamp.record.rows import Mark, to_table
from firedamp.report.stored import judge_folder
from firedamp.spec.keys import Keys
from firedamp.traffic.arrivals import Share


def outcomes(path):
    rows = [row for part in RunFolder(path).rows() for row in part.to_pylist()]
    assert len(rows) == len({row["request_id"] for row in rows})
    return {row["request_id"]: row["outcome"] for row in rows}


def collect(path, batches):
    async def main():
        collector = collecting.Collector(path, tiny.manifest(), Budget(None))
        await collector.start()
        for number, batch in enumerate(batches, 1):
            await collector.accept(to_table(batch), Checkpoint(0, batch=number))
            progress = await collector.progress(set(), up_to_date=True)
            stored = {row["request_id"]: row["findings"] for part in RunFolder(path).rows() for row in part.to_pylist()}
            assert all(found.kind in stored[request] for found in progress.findings for request in found.requests)
        await collector.close()

    RunFolder(path).create(tiny.manifest())
    asyncio.run(main())


def test_a_crash_after_any_write_leaves_each_request_once(tmp_path, monkeypatch):
    records = [record() for _ in range(7)] + [record(marks=[Mark("x", "dye", "bob", None, False)])]
    intents = [replace(result, **SILENT, ending="lost", marks=[]) for result in records]
    crashes, write_whole = [], storing.write_whole

    def write_and_copy(path, data):
        write_whole(path, data)
        crashes.append(shutil.copytree(tmp_path / "run", tmp_path / f"crash-{len(crashes)}"))

    monkeypatch.setattr(collecting, "PART_ROWS", 3)
    monkeypatch.setattr(storing, "write_whole", write_and_copy)
    collect(tmp_path / "run", [intents, *([result] for result in records[1:])])

    finished = []
    for crash in crashes[1:]:
        assert outcomes(crash).keys() == {result.request_id for result in records}
        finished.append(sum(outcome != "lost" for outcome in outcomes(crash).values()))
    assert finished == sorted(finished)
    assert list(outcomes(tmp_path / "run").values()) == [*["useful"] * 6, "forbidden", "lost"]
    assert len(list(tmp_path.glob("run/requests/*.parquet"))) == 3
    assert not (tmp_path / "run/segments").exists()


def test_rows_survive_a_caller_that_is_cancelled_while_they_are_stored(tmp_path, monkeypatch):
    store = RunFolder.write_segment

    async def main():
        collector = collecting.Collector(tmp_path, tiny.manifest(), Budget(None))
        await collector.start()
        await collector.accept(to_table([record()]), Checkpoint(0, batch=1))
        looking = asyncio.create_task(collector.progress(up_to_date=True))
        await asyncio.sleep(0.05)
        looking.cancel()
        await collector.close()

    monkeypatch.setattr(RunFolder, "write_segment", lambda *arguments: time.sleep(0.3) or store(*arguments))
    RunFolder(tmp_path).create(tiny.manifest())
    asyncio.run(main())
    assert list(outcomes(tmp_path).values()) == ["useful"]


def test_a_folder_that_has_lost_rows_cannot_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "PART_ROWS", 3)
    collect(tmp_path, [[record() for _ in range(3)] for _ in range(2)])
    folder = RunFolder(tmp_path)
    folder.write_manifest(tiny.manifest(requests=6))
    assert judge_folder(folder).verdict == "pass"
    min(tmp_path.glob("requests/*")).unlink()
    assert judge_folder(folder).missing_evidence == [
        "The run was cut short: its folder holds 3 rows of the 6 written. Once that is mended, run it again."
    ]


def test_a_killed_run_is_judged_by_the_floor_that_its_rows_imply(tmp_path):
    collect(tmp_path, [[record(first_token_s=0.2, own_code=False), record(first_token_s=0.2)]])
    RunFolder(tmp_path).write_manifest(tiny.manifest(ended_at=None))
    assert judge_folder(RunFolder(tmp_path)).verdict == "inconclusive"


def test_a_driver_sends_nothing_once_its_lease_lapses(monkeypatch):
    class Sink(list):
        async def accept(self, rows, claim):
            self.append(rows)
            return claim.batch

    async def main():
        connections = []

        def hang_up(_, writer):
            connections.append(writer.close())

        async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            run, sink = tiny.manifest(target=replace(tiny.manifest().target, url=url)), Sink()
            driver = driving.Driver(run, Keys([], run.target), sink, Share())
            await driver.start()
            for index, lease_s in enumerate((60, 0)):
                monkeypatch.setattr(driving, "LEASE_S", lease_s)
                await driver.renew(Lease(0))
                await driver.launch(driver.recipes.workload(0, index)).done
            await driver.close()
        return [ending for ending in pa.concat_tables(sink)["ending"].to_pylist() if ending != "lost"], len(connections)

    assert asyncio.run(main()) == (["replied", "unsent"], 1)
