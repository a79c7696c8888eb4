"""What any check can rely on, built in or not."""

import shutil
from pathlib import Path
from typing import ClassVar

import pyarrow.parquet as pq
import pytest
from support import tiny
from support.plugins import forgotten_afterwards
from support.queues import search
from support.tiny import record

import firedamp
from firedamp.judge.check import checks_with_facts, facts_of
from firedamp.judge.tally import Tally
from firedamp.judge.verdict import summarise
from firedamp.plugins import Check, Finding, Found, Missing, NotCovered, Reply, RowCheck, register_check
from firedamp.record.folder import RunFolder
from firedamp.record.rows import Fact, Mark, to_record

LEAK = {"marks": [Mark("2b" * 8, "code", "bob", "r8", False)]}


@pytest.fixture(autouse=True)
def _forget_checks():
    with forgotten_afterwards():
        yield


@pytest.fixture
def older(tmp_path):
    return Path(shutil.copytree(Path(__file__).parents[1] / "stored/format-1/leaking", tmp_path / "older"))


class Slow(RowCheck):
    name, next_step, needs = "slow", "Speed it up.", ("total_s",)

    def find(self, rows):
        return Found(rows["total_s"] > 5, rows["total_s"] < 10)

    def message(self, row, manifest, warns):
        return f"It took {row['total_s']:g} s."


class Retries(Check):
    name = "retries"
    next_steps: ClassVar = {"retried": "Ask why."}
    count = 0

    def update(self, rows):
        self.count += (rows["attempt"] > 1).sum()

    def merge(self, other):
        self.count += other.count

    def result(self, run):
        yield Finding("retried", "warn", self.count, [], "Some were retried.")
        yield Missing("Too few.", "Send more.")
        yield NotCovered("third attempts")


def variant(base, **members):
    return type(base.__name__, (base,), members)


def crash(*_):
    raise KeyError("sk-secret")


def test_a_row_check_fails_and_warns_in_its_own_words():
    register_check(Slow)
    summary = tiny.summary([record(total_s=None), record(), record(total_s=6), record(total_s=12)])
    said = [(found.kind, found.severity, found.count, found.message, found.next_step) for found in summary.findings]
    assert said == [
        ("slow", "fail", 1, "It took 12 s.", "Speed it up."),
        ("slow", "warn", 1, "It took 6 s.", "Speed it up."),
    ]
    assert (summary.verdict, summary.outcomes["forbidden"]) == ("fail", 0)
    assert tiny.summary([record()]).verdict == "pass"


def test_a_row_check_may_forbid():
    register_check(variant(Slow, forbids=True))
    assert tiny.summary([record(total_s=6), record(total_s=12)]).outcomes["forbidden"] == 1


def test_a_check_of_the_whole_run_is_merged_over_batches():
    register_check(Retries)
    run, tally = tiny.manifest(), Tally()
    for _ in range(3):
        tally.merge(Tally.of(tiny.judged([record(), record(attempt=2)], run), run))
    summary = summarise(tally, run, [])
    assert summary.findings == [Finding("retried", "warn", 3, [], "Some were retried.", next_step="Ask why.")]
    assert (summary.missing_evidence, summary.not_covered[-1]) == (["Too few. Send more."], "third attempts")


@pytest.mark.parametrize(
    "broken",
    [
        variant(Slow, find=crash),
        variant(Slow, find=lambda self, rows: rows.nothing),
        variant(Slow, find=lambda self, rows: Found(rows["total_s"])),
        variant(Slow, find=lambda self, rows: Found([True] * 7)),
        variant(Retries, update=crash),
        variant(Retries, result=crash),
        variant(Retries, so_far=crash),
        variant(Retries, result=lambda *_: [Finding("error_rate", "warn", 1, [], "")]),
        variant(Retries, result=lambda *_: ["words"]),
        variant(Retries, result=lambda *_: [Finding("undeclared", "warn", 1, [], "")]),
        variant(Retries, result=lambda *_: [Finding("retried", "failure", 1, [], "")]),
    ],
)
def test_a_broken_check_is_never_a_pass_and_costs_only_its_own_result(broken):
    register_check(broken)
    summary = tiny.summary([record()])
    assert summary.verdict == "inconclusive"
    assert f"A check crashed: {broken.name} (" in summary.missing_evidence[-1]
    assert "plug-in" in summary.missing_evidence[-1]
    assert tiny.summary([record(**LEAK)]).findings[0].kind == "foreign_canary"


def test_a_run_is_no_pass_without_the_plugin_that_it_had():
    summary = tiny.summary([record()], tiny.manifest(plugin_checks=["retries"]))
    assert (summary.verdict, "retries, which is not loaded" in summary.missing_evidence[0]) == ("inconclusive", True)


def test_a_crash_in_any_step_keeps_a_search_from_passing():
    def crash_when_slow(self, rows):
        return crash() if (rows["total_s"] > 3).any() else None

    assert search(capacity=11).verdict == "pass"
    register_check(variant(Retries, update=crash_when_slow, result=lambda *_: []))
    found = search(capacity=11)
    assert found.verdict == "inconclusive"
    assert all(reason.startswith("A check crashed in step") for reason in found.missing_evidence)


def test_a_finding_outlives_a_crash_in_its_message():
    register_check(variant(Slow, message=crash))
    summary = tiny.summary([record(total_s=12)])
    assert (summary.verdict, "message crashed" in summary.findings[0].message) == ("fail", True)


def test_a_crash_in_a_fact_is_missing_evidence_and_its_text_is_not_stored():
    assert checks_with_facts() == []
    register_check(variant(Slow, fact=crash))
    facts = facts_of(Reply(), checks_with_facts())
    assert facts == [Fact("slow", None, "KeyError")]
    assert "slow (KeyError, in its fact)" in tiny.summary([record(facts=facts)]).missing_evidence[0]


@pytest.mark.parametrize(
    ("check", "words"),
    [
        (crash, "takes a subclass"),
        (variant(Slow, name="Too slow"), "needs a name"),
        (variant(Slow, name="hang"), "another check has already"),
        (variant(Retries, name="errors"), "already a check named"),
        (variant(Slow, find=RowCheck.find), "needs a `find`"),
        (variant(Slow, needs=("totals_s",)), "did you mean 'total_s'"),
        (variant(Retries, merge=Check.merge), "needs a `merge`"),
        (variant(Retries, result=Check.result), "needs a `result`"),
    ],
)
def test_a_check_that_could_not_work_is_refused(check, words):
    with pytest.raises(firedamp.InputError, match=words):
        register_check(check)


def test_a_column_that_an_older_run_lacks_is_null_and_its_check_is_not_covered(older):
    register_check(variant(Slow, needs=("facts",), find=crash))
    register_check(variant(Retries, fact=crash))
    row = next(RunFolder(older).rows()).to_pylist()[0]
    assert (row["facts"], to_record(row | {"turn": None}).turn) == (None, 1)
    summary = firedamp.rejudge(older)
    assert summary.not_covered[-2:] == [
        "the check retries (no row has its fact)",
        "the check slow (no row has `facts`)",
    ]
    assert "crashed" not in " ".join(summary.missing_evidence)


def test_a_file_that_lacks_a_column_of_its_own_time_is_still_damaged(older):
    part = next(older.glob("requests/*.parquet"))
    pq.write_table(pq.ParquetFile(part).read().drop_columns("marks"), part)
    with pytest.raises(firedamp.InputError, match="is damaged"):
        firedamp.rejudge(older)
