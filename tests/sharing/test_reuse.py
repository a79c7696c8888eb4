"""The reuse test on made-up times, and the verdict that follows."""

import random

import pytest
from msgspec.structs import replace
from support import tiny

from firedamp.judge.reuse import LOOKS, ReuseTest, Trial
from firedamp.record.manifest import ReuseAudit

COLD, HIT = 1.0, 0.1


def trials(counted=(), **times_s):
    return [
        Trial("reuse-1", arm, f"{arm}{at}", seconds, arm in counted)
        for arm, each in times_s.items()
        for at, seconds in enumerate(each)
    ]


def judged(cross, control=HIT, cold=COLD, n=10, counted=()):
    cross = cross if isinstance(cross, list) else [cross] * n
    return ReuseTest(trials(counted, plant=[COLD] * 2 * n, cross=cross, cold=[cold] * n, control=[control] * n), 6)


def test_guilty_innocent_and_empty():
    guilty, innocent, empty = judged(HIT), judged(COLD), ReuseTest([], 1)
    assert (guilty.outcome, guilty.evidence, guilty.is_settled) == ("crossed", ["timing"], True)
    assert guilty.timed.p_more("cross", "cold") == pytest.approx(1 / 184_756)
    assert (innocent.outcome, innocent.evidence, innocent.is_settled) == ("held", ["timing"], True)
    assert empty.outcome == "unobservable"


def test_without_a_control_hit_nothing_is_proved():
    assert judged(COLD, control=COLD).outcome == "unobservable"


def test_a_server_that_says_no_token_was_cached_excuses_nothing():
    assert judged(HIT, counted=["control"]).outcome == "crossed"


def test_the_servers_count_is_evidence_where_times_say_nothing():
    test = judged(COLD, control=COLD, counted=["cross", "control"])
    assert (test.outcome, test.evidence) == ("crossed", ["cached_tokens"])
    assert test.is_settled
    assert not judged([HIT] * 4 + [COLD] * 6, counted=["cross", "control"]).is_settled  # timing may yet show it too


def test_a_fast_replica_is_no_cache():
    """A cache-aware router sends each cross probe where its plant went, and that node is three times as fast."""
    times = trials(plant=[0.3, 1.0] * 20, cross=[0.3] * 20, cold=[1.0] * 20, control=[0.05] * 20)
    assert ReuseTest(times, 1).outcome == "held"


def test_a_prober_that_is_simply_served_faster_proves_nothing():
    assert judged(HIT, cold=HIT).outcome == "unobservable"


def test_a_few_hits_call_for_another_look_and_never_pass_in_the_end():
    assert not judged([HIT] + [COLD] * 9).is_settled
    outcomes = [judged([HIT] * hits + [COLD] * (40 - hits), n=40).outcome for hits in (2, 3, 8)]
    assert outcomes == ["held", "suspect", "suspect"]
    assert judged([HIT] * 3 + [COLD] * 37, control=COLD, n=40).outcome == "unobservable"
    assert judged([HIT] * 20 + [COLD] * 20, n=40).outcome == "crossed"


def test_false_alarms_stay_within_the_budget_at_the_worst_share_of_hits():
    """Here half of all probes are hits by chance, which gives the exact test the most room to err."""
    chance, alarms = random.Random(1), 0
    for _ in range(1500):
        times = {arm: [chance.choice((HIT, COLD)) for _ in range(LOOKS[-1])] for arm in ("cross", "cold", "control")}
        looks = (trials(plant=[COLD], **{arm: each[:n] for arm, each in times.items()}) for n in LOOKS)
        alarms += any(ReuseTest(look, 1).outcome == "crossed" for look in looks)
    assert alarms <= 1


def summary(cross_s, control_s=HIT, groups_by="credential", n=10, condition="calm", **fields):
    run = tiny.manifest(reuse_audits=[ReuseAudit("reuse-1", condition, "ann", "bob", -1)], floor="off", **fields)
    arms = {"plant": [COLD] * n, "cold": [COLD] * n, "cross": cross_s, "control": [control_s] * n}
    records = [
        tiny.record(role="audit", sent_by="reuse-1", arm=arm, first_token_s=seconds, new_tokens=32)
        for arm, each in arms.items()
        for seconds in each
    ]
    return tiny.summary([tiny.record(), *records], replace(run, target=replace(run.target, groups_by=groups_by)))


def test_verdicts():
    crossed = summary([HIT] * 10, groups_by="cache_salt")
    (finding,) = crossed.findings
    assert (crossed.verdict, crossed.boundary.status, finding.kind) == ("fail", "crossed", "cross_boundary_reuse")
    assert len(finding.requests) == 10
    assert "bob got cache hits on 10 of 10 prompts that only ann had sent" in finding.message
    assert "drops cache_salt" in finding.message
    held = summary([COLD] * 10)
    assert (held.verdict, held.boundary.status, held.boundary.detail) == ("pass", "held", "held when calm")
    uncached = summary([COLD] * 10, control_s=COLD)
    assert (uncached.verdict, uncached.boundary.status) == ("pass", "untested")
    assert "no reuse was observable" in uncached.boundary.detail
    assert "cache reuse across groups" in uncached.not_covered
    assert summary([HIT] * 8 + [COLD] * 32, n=40).verdict == "inconclusive"


def test_an_audit_whose_probes_went_unanswered_is_no_pass():
    unanswered = summary([])
    assert (unanswered.verdict, unanswered.boundary.audits[0].result) == ("inconclusive", "not run")
    assert "too few of the audit's prompts" in unanswered.boundary.detail
    assert summary([], n=0, condition="endpoints").verdict == "pass"
    assert "cut short" in summary([COLD] * 10, COLD, stopped="it was interrupted").boundary.detail


def test_counted_hits_are_reported_with_no_cold_answer():
    run = tiny.manifest(reuse_audits=[ReuseAudit("reuse-1", "calm", "ann", "bob", -1)])
    hits = [tiny.record(role="audit", sent_by="reuse-1", arm="cross", server_cached_tokens=9999) for _ in range(2)]
    assert "bob got cache hits on 2 of 2" in tiny.summary([tiny.record(), *hits], run).missing_evidence[0]


def test_an_exception_that_no_audit_reached_is_not_covered():
    held = summary([COLD] * 10, scenario=tiny.scenario(kept_apart=["ann", "amy"]))
    assert "cache reuse by or from amy (kept apart, and in no audit that held)" in held.not_covered


def test_tenants_that_cant_be_told_apart_are_untested_and_the_result_says_how_to_test_them():
    result = tiny.summary([tiny.record()], tiny.manifest(identities={"ann": 0, "amy": 0, "bob": 0}))
    assert (result.verdict, result.boundary.status) == ("pass", "untested")
    assert "--groups-by" in result.boundary.detail
