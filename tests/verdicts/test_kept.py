"""The reserved file, and how what it holds joins the summary of the stored rows."""

import asyncio

import pytest
from msgspec.structs import replace
from support import tiny
from support.tiny import SILENT, record

from firedamp import InputError, rejudge
from firedamp.drive.unstored import failing_rows
from firedamp.record import preallocated
from firedamp.record.findings_file import FILE_NAME, MOST_REQUESTS
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Calibration
from firedamp.record.rows import Mark, to_table
from firedamp.record.summary import Finding
from firedamp.runner.finding_keeper import FindingKeeper


def leak(**fields):
    return record(marks=[Mark("x", "dye", "bob", None, False)], answer="private words", **fields)


def kept_run(path, stored, unstored=(), findings=()):
    """Judges a folder with these rows, whose run has kept the others."""
    run, folder = tiny.manifest(), RunFolder(path)

    async def keep():
        keeper = FindingKeeper(folder, run.nonce)
        await keeper.reserve()
        await keeper.keep(list(findings))
        for _ in range(2):
            await keeper.keep_rows(failing_rows([to_table(list(unstored))], run), run)
        await keeper.close()

    if not (path / "run.json").exists():
        with folder:
            folder.create(run)
    folder.write_part(1, tiny.judged(stored).rows)
    asyncio.run(keep())
    return rejudge(path)


def counts(summary):
    return [(found.kind, found.severity, found.count) for found in summary.findings]


def test_each_request_counts_once_whatever_was_stored_of_it(tmp_path):
    stored, announced, unheard = leak(), leak(), leak()
    intent = replace(announced, **SILENT, ending="lost", marks=[])
    summary = kept_run(tmp_path, [record(), stored, intent], [stored, announced, unheard, record()])
    assert counts(summary) == [("foreign_canary", "fail", 3)]
    assert len(summary.findings[0].leaks) == len(summary.findings[0].requests) == 3
    assert {name: n for name, n in summary.outcomes.items() if n} == {"useful": 1, "forbidden": 3}
    assert summary.bands[0].outcomes == {"useful": 1, "forbidden": 3}
    assert b"private" not in b"".join(preallocated.whole_slots((tmp_path / FILE_NAME).read_bytes()))


def test_more_failures_than_can_be_named_are_all_counted_over_two_stretches(tmp_path):
    kept_run(tmp_path, [record()], [leak(first_token_s=1 + at / 7919) for at in range(MOST_REQUESTS + 500)])
    summary = kept_run(tmp_path, [record()], [leak() for _ in range(7)])
    assert counts(summary) == [("foreign_canary", "fail", MOST_REQUESTS + 507)]
    assert summary.outcomes["forbidden"] == MOST_REQUESTS + 507


def test_a_later_calibration_withdraws_too_fast_alone(tmp_path):
    fast = {"first_token_s": 0.2, "own_code": False}
    summary = kept_run(tmp_path, [record()], [record(**fast), leak(**fast)])
    assert counts(summary) == [("foreign_canary", "fail", 1), ("too_fast", "fail", 2)]
    RunFolder(tmp_path).write_manifest(tiny.manifest(calibration=Calibration({1000: 0.03, 10_000: 0.21}, 0.01)))
    summary = rejudge(tmp_path)
    assert (counts(summary), summary.outcomes["forbidden"]) == ([("foreign_canary", "fail", 1)], 1)


def test_warnings_and_a_stored_too_fast_are_not_kept_and_two_of_a_kind_both_are(tmp_path):
    kinds = [("too_fast", "fail"), ("false_success", "warn"), ("recall_lost", "fail"), ("recall_lost", "fail")]
    findings = [Finding(*each, 1, [], f"Number {at}.") for at, each in enumerate(kinds)]
    summary = kept_run(tmp_path, [record()], findings=findings)
    assert (counts(summary), summary.findings[0].message) == ([("recall_lost", "fail", 2)], "Number 2. Number 3.")
    assert (summary.verdict, summary.outcomes["forbidden"]) == ("fail", 0)


def test_another_runs_file_is_ignored_and_a_ruined_one_is_no_pass(tmp_path):
    kept_run(tmp_path, [record()], [leak()])
    RunFolder(tmp_path).write_manifest(tiny.manifest(nonce="f" * 10))
    assert not rejudge(tmp_path).findings
    (tmp_path / FILE_NAME).write_bytes(bytes(100))
    with pytest.raises(InputError, match=f"{FILE_NAME} is damaged"):
        rejudge(tmp_path)


@pytest.mark.parametrize("torn", [0, preallocated.SLOT_BYTES])
def test_a_torn_slot_is_passed_over_and_mended_first(tmp_path, monkeypatch, torn):
    def crash(_):
        raise KeyboardInterrupt

    preallocated.create(path := tmp_path / "file", b"old")
    with path.open("r+b") as file:
        file.seek(torn + 10)
        file.write(b"torn")
    assert preallocated.whole_slots(path.read_bytes()) == [b"old"]
    monkeypatch.setattr("os.fsync", crash)
    with pytest.raises(KeyboardInterrupt):
        preallocated.rewrite(path, b"new")
    assert sorted(preallocated.whole_slots(path.read_bytes())) == [b"new", b"old"]
