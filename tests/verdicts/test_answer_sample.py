"""The collector keeps the text of a bounded sample of unproven answers."""

import asyncio

import numpy as np
import pytest
from msgspec.structs import replace
from support import tiny

from firedamp.drive.budget import Budget
from firedamp.drive.collector import Collector
from firedamp.drive.protocols import Checkpoint
from firedamp.record.folder import RunFolder
from firedamp.record.rows import to_table


def unproven(times_s, answer="garbage"):
    return [tiny.record(own_code=False, answer=answer, sent_s=float(at_s)) for at_s in times_s]


def texts(path, *stretches, **fields):
    """The stored answers, after a new collector has taken each list of records."""
    run = tiny.manifest(**fields)

    async def collect(records):
        collector = Collector(path, run, Budget(None))
        await collector.start()
        await collector.progress(up_to_date=True)
        await collector.mark_all_lost()
        await collector.accept(to_table(records), Checkpoint(0, batch=1))
        await collector.close()

    RunFolder(path).create(run)
    for records in stretches:
        RunFolder(path).reopen(run)
        asyncio.run(collect(records))
    return [answer for rows in RunFolder(path).rows() for answer in rows["answer"].to_pylist() if answer]


@pytest.mark.parametrize("lasts_s", [30, 7 * 86_400])
def test_the_sample_is_bounded_and_holds_garbage_that_begins_late(tmp_path, lasts_s):
    early = unproven(np.geomspace(0.01, 0.9 * lasts_s, 2000), "early " * 1000)
    kept = texts(tmp_path, [*early, *unproven(np.linspace(0.9 * lasts_s, lasts_s, 200), "late")])
    assert "late" in kept
    assert (len(kept) <= 768, max(map(len, kept))) == (True, 2000)


def test_a_resumed_run_has_no_more_room_and_a_proven_answer_takes_none(tmp_path):
    sound = [tiny.record(answer="sound", sent_s=100.0)]
    stretches = [*sound, *unproven([100], "first")], unproven([100] * 5, "second"), unproven([100] * 5, "third")
    assert texts(tmp_path, *stretches) == ["first", "second"]


@pytest.mark.parametrize("fields", [{"keep_answers": "none"}, {"target": replace(tiny.manifest().target, live=True)}])
def test_nothing_is_sampled_from_a_live_target_or_where_no_text_is_wanted(tmp_path, fields):
    assert not texts(tmp_path, unproven(range(10)), **fields)
