"""What must not grow with the number of requests. These count rows and bytes; benchmarks/ measures whole processes."""

import asyncio
import pickle
import shutil
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace
from support import reports, tiny

from firedamp.cluster.actor_proxy import packed
from firedamp.drive import collector as collecting
from firedamp.drive.budget import Budget
from firedamp.drive.protocols import Checkpoint
from firedamp.drive.uncompacted import InFlight
from firedamp.judge.columns import Columns
from firedamp.judge.compare.entries import THROUGHPUT, RunFigures, run_entry
from firedamp.judge.outcomes import judge, with_floor
from firedamp.judge.stats import reservoir
from firedamp.record.folder import RunFolder
from firedamp.record.rows import to_table


def intent_of(result):
    return replace(result, **tiny.SILENT, ending="lost", marks=[])


def collect(path, commits):
    """Each commit is a list of batches."""

    async def main():
        collector, number = collecting.Collector(path, tiny.manifest(), Budget(None)), 0
        await collector.start()
        for batches in commits:
            for batch in batches:
                await collector.accept(to_table(batch), Checkpoint(0, batch=(number := number + 1)))
            await collector.progress(up_to_date=True)
        await collector.close()

    RunFolder(path).create(tiny.manifest())
    asyncio.run(main())


def part_sizes(path):
    return [pq.read_metadata(part).num_rows for part in sorted(path.glob("requests/*.parquet"))]


def after_each(monkeypatch, method, look):
    write = getattr(RunFolder, method)
    monkeypatch.setattr(RunFolder, method, lambda *arguments: (write(*arguments), look(*arguments)))


def test_long_forbidden_answers_make_short_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "PART_BYTES", 100_000)
    collect(tmp_path, [[[reports.leaking(answer="x" * 60_000)]] for _ in range(7)])
    assert part_sizes(tmp_path) == [2, 2, 2, 1]


def test_a_backlog_is_stored_in_pieces_that_each_claim_only_their_own_batches(tmp_path, monkeypatch):
    stored = []
    monkeypatch.setattr(collecting, "SEGMENT_BYTES", 100_000)
    after_each(monkeypatch, "write_segment", lambda folder, *_: stored.append(folder.tail()))
    collect(tmp_path, [[[tiny.record(answer="x" * 60_000)] for _ in range(5)]])
    assert [len(tail.rows) for tail in stored] == [2, 4, 5]
    assert all(f'"batch":{len(tail.rows)}'.encode() in tail.note for tail in stored)


def test_many_in_flight_are_not_written_again_for_every_part_and_survive_a_crash(tmp_path, monkeypatch):
    results, written, crashes = [tiny.record() for _ in range(40)], [], []
    monkeypatch.setattr(collecting, "PART_ROWS", 4)
    after_each(monkeypatch, "write_segment", lambda _, number, rows, note: written.append(len(rows)))
    after_each(monkeypatch, "write_part", lambda *_: crashes.append(shutil.copytree(run, tmp_path / f"{len(crashes)}")))
    run = tmp_path / "run"
    collect(run, [[list(map(intent_of, results))], *([results[at : at + 2]] for at in range(0, 40, 2))])
    assert sum(written) <= 3 * len(results)  # an intent, a result, and one more on average
    assert part_sizes(run) == [*[4] * 10, 0]
    for crash in crashes:
        numbers = [number for rows in RunFolder(crash).rows() for number in rows["number"].to_pylist()]
        assert sorted(numbers) == [result.number for result in results]


def test_requests_that_hang_do_not_keep_the_intents_of_those_that_ended():
    batch, hung = to_table([intent_of(tiny.record()) for _ in range(10)]), []
    in_flight = InFlight(batch[:0])
    for first in range(0, 1000, 10):
        intents = batch.set_column(0, batch.field(0), [np.arange(first, first + 10)])
        in_flight.update(intents, intents["number"].combine_chunks()[1:])
        hung.append(first)
    assert (in_flight.intents["number"].to_pylist(), len(in_flight)) == (hung, 100)
    assert sum(len(rows) for rows, _ in in_flight._pieces) == 100
    assert len(in_flight._pieces) <= 64


def test_a_row_batch_arrives_as_its_rows_in_one_piece():
    rows = to_table([reports.leaking() for _ in range(100)])[40:42]
    buffers = []
    pickled = pickle.dumps(packed(rows), 5, buffer_callback=buffers.append)
    assert (pickle.loads(pickled), buffers, packed(None)) == (rows, [], None)


def entry_of(parts):
    run, figures = tiny.manifest(), RunFigures()
    for rows in parts:
        figures.count(Columns(rows, run))
    return run_entry("run", tiny.summary([tiny.record()]), run, figures)


def test_compare_holds_a_bounded_sample_that_gives_the_same_figures(monkeypatch):
    run = tiny.manifest()
    parts = [judge(with_floor(rows, run), run).rows for rows in reports.many(40_000, 1000, part_rows=2000)]
    whole, peaks = entry_of(parts), []
    monkeypatch.setattr(reservoir, "MOST_KEPT", 4000)
    for count in 5, 20:
        tracemalloc.start()
        thinned = entry_of(parts[:count])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
    assert thinned.figures[THROUGHPUT].value == whole.figures[THROUGHPUT].value
    assert thinned.figures.keys() == whole.figures.keys()
    for name, figure in whole.figures.items():
        assert thinned.figures[name].value == pytest.approx(figure.value, rel=0.1)
        assert thinned.figures[name].low <= figure.value <= thinned.figures[name].high
