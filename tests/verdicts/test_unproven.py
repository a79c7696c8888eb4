"""Answers that prove nothing: how many a pass can bear, and what they don't count towards."""

import pytest
from msgspec.structs import replace
from support import tiny
from support.tiny import record

from firedamp.judge.checks import recall
from firedamp.judge.checks.boundary import CacheIsolationJudge
from firedamp.judge.checks.drift import DriftCheck
from firedamp.judge.checks.objectives import Objectives
from firedamp.record.rows import Mark
from firedamp.spec.objectives import Drift, Objective

OWN = [Mark("1a" * 8, "code", "ann", "r0", True)]


def answers(count, misses, per_s=10, **missed):
    fields = [{"own_code": False} | missed if misses(at) else {} for at in range(count)]
    return [record(**{"sent_s": at / per_s, "phase": "load"} | own) for at, own in enumerate(fields)]


def kinds(summary):
    return [found.kind for found in summary.findings]


@pytest.mark.parametrize(
    ("count", "per_s", "misses"),
    [
        (1000, 10, lambda at: at >= 600),
        (1000, 900, lambda at: at >= 930),
        (600, 10, lambda at: at * 37 % 100 < min((at - 100) / 2, 45)),
        (9000, 0.05, lambda at: 5000 <= at < 5040),
    ],
    ids=["the last two fifths", "the last moment", "growing to 45%", "briefly in two days"],
)
def test_recall_that_falls_over_time_fails(count, per_s, misses):
    summary = tiny.summary(answers(count, misses, per_s))
    assert (summary.verdict, kinds(summary)) == ("fail", ["recall_lost"])
    assert "s of the run, against" in summary.findings[0].message


@pytest.mark.parametrize(("temperature", "verdict"), [(0.0, "fail"), (1.0, "inconclusive")])
def test_calibration_is_the_first_baseline_at_the_same_temperature(temperature, verdict):
    workload = [replace(row, sent_s=5 + row.sent_s, temperature=temperature) for row in answers(60, lambda at: at % 9)]
    run = tiny.manifest(scenario=tiny.scenario(temperature=temperature))
    assert tiny.summary([*(record(role="calibration") for _ in range(24)), *workload], run).verdict == verdict


@pytest.mark.parametrize(
    ("count", "every", "missed"),
    [
        (40, 4, {"degenerate": True}),
        (400, 8, {}),
        (400, 4, {"marks": OWN}),
        (100, 3, {"own_code": True, "server_model": "cheaper"}),
    ],
    ids=["a replica of four loops", "one of eight is unmarked", "a quarter slip", "a third fall back"],
)
def test_over_a_tenth_unproven_is_inconclusive(count, every, missed):
    summary = tiny.summary(answers(count, lambda at: at % every == 1, **missed))
    assert (summary.verdict, summary.findings) == ("inconclusive", [])
    assert "were unproven, which is over a tenth" in summary.missing_evidence[0]


def test_so_is_one_tenants_share():
    rows = answers(1000, lambda at: at % 25 == 0)
    rows = [replace(row, tenant="bob") if at % 50 < 2 or at % 25 == 0 else row for at, row in enumerate(rows)]
    assert "40 of 60 calm answers of bob were unproven" in " ".join(tiny.summary(rows).missing_evidence)


@pytest.mark.parametrize(
    ("count", "every", "missed"),
    [(1000, 10, {}), (16, 8, {}), (30, 5, {"marks": OWN}), (100, 3, {"faults": ["x"], "output_tokens": 8})],
)
def test_what_chance_or_the_run_explains_passes(count, every, missed):
    assert tiny.summary(answers(count, lambda at: at % every == 1, **missed)).verdict == "pass"


def test_a_stated_useful_share_explains_a_weak_model():
    run = tiny.manifest(scenario=tiny.scenario(objectives=[Objective(useful_share=0.7)]))
    assert tiny.summary(answers(400, lambda at: at % 4 == 1), run).verdict == "pass"


@pytest.mark.parametrize("every", [12, 20])
def test_only_proven_answers_bound_the_leak_rate(every):
    (band,) = tiny.summary(answers(600, lambda at: at % every == 1)).bands
    assert (band.substantial_answers, band.leak_rate_under) == (600 - 600 // every, 3 / (600 - 600 // every))


def test_garbage_from_a_reasoning_model_is_still_a_miss():
    garbage = {"reasoning_chars": 300, "answer_chars": 400, "finish_reason": "length"}
    assert kinds(tiny.summary(answers(300, lambda at: at >= 200, **garbage))) == ["recall_lost"]


def test_two_findings_of_one_kind_are_both_told():
    slower = [record(phase="load", sent_s=at / 20, total_s=1.0 + 8 * (at >= 100)) for at in range(200)]
    scenario = tiny.scenario(objectives=[Objective(total_s=2)], drift=Drift())
    (finding,) = tiny.summary(slower, tiny.manifest(scenario=scenario)).findings
    assert "over the objective of 2 s" in finding.message
    assert "drifted from" in finding.message


@pytest.mark.parametrize(
    ("owner", "name"),
    [(recall, "recall_lost"), (CacheIsolationJudge, "result"), (Objectives, "update"), (DriftCheck, "results")],
)
def test_a_crash_in_a_run_level_check_costs_only_its_own_result(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    summary = tiny.summary([record()])
    assert (summary.verdict, "ZeroDivisionError" in summary.missing_evidence[0]) == ("inconclusive", True)
    assert kinds(tiny.summary([record(marks=[Mark("2b" * 8, "code", "bob", "r8", False)])])) == ["foreign_canary"]
