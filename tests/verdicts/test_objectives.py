"""Objectives, useful throughput, drift and leak-rate bounds, on tiny records."""

import pytest
from support import tiny

from firedamp.judge.tally import Tally
from firedamp.judge.verdict import summarise
from firedamp.record.rows import Mark
from firedamp.spec.objectives import Drift, Objective
from firedamp.spec.scenario import Change, Phase

QUICK = {"prompt_tokens": 500, "first_token_s": 0.5, "last_token_s": 1.5, "total_s": 2.0, "server_output_tokens": 101}


def records(count, **fields):
    return [tiny.record(**{"phase": "load"} | QUICK | fields) for _ in range(count)]


def judged(rows, *objectives, idle_kv=None, **scenario):
    run = tiny.manifest(scenario=tiny.scenario(objectives=list(objectives), **scenario), idle_kv=idle_kv or {})
    # In two parts, as a stored run is.
    tally = Tally.of(tiny.judged(rows[::2], run), run)
    tally.merge(Tally.of(tiny.judged(rows[1::2], run), run))
    return summarise(tally, run, [])


@pytest.mark.parametrize(
    ("objective", "slow"),
    [
        ({"first_token_s": 1}, {"first_token_s": 1.1}),
        ({"first_token_s": 1}, {"waited_s": 0.6}),
        ({"between_tokens_s": 0.02}, {"last_token_s": 3.0}),
        ({"between_tokens_s": 0.02}, {"server_reasoning_tokens": 90}),  # which were never streamed
        ({"total_s": 3}, {"total_s": 3.5}),
    ],
)
def test_a_time_must_be_met_by_its_share_and_only_those_that_meet_it_count_as_throughput(objective, slow):
    objective = Objective(**objective, met_by=0.9)
    met, late = judged(records(18) + records(2, **slow), objective), records(3, **slow)
    assert (met.verdict, [result.met for result in met.objectives]) == ("pass", [True])
    rate = met.useful_throughput
    counted = [each * rate.over_s for each in (rate.requests_per_s, rate.prompt_tokens_per_s, rate.output_tokens_per_s)]
    assert counted == pytest.approx([18, 18 * 500, 18 * 101])
    missed = judged(records(17) + late, objective)
    (finding,) = missed.findings
    assert (missed.verdict, finding.kind) == ("fail", "objective_missed")
    assert set(finding.requests) == {record.request_id for record in late}
    assert missed.objectives[0].got > missed.objectives[0].limit


def test_the_useful_share_counts_refusals_but_not_prompts_beyond_the_limits():
    objective, shed = Objective(useful_share=0.9), [tiny.refused("overload", prompt_tokens=500) for _ in range(2)]
    too_long = [tiny.refused("length", prompt_tokens=70_000) for _ in range(5)]
    assert judged(records(18) + shed + too_long, objective).verdict == "pass"
    assert "88.9% were useful" in judged(records(16) + shed, objective).findings[0].message


def test_each_named_tenant_is_judged_alone():
    rows = records(99) + records(1, tenant="amy", first_token_s=9) + records(50, tenant="bob", first_token_s=9)
    summary = judged(rows, Objective(tenants=["ann", "amy"], first_token_s=1))
    assert [(result.scope, result.met) for result in summary.objectives] == [
        ("the requests of ann", True),
        ("the requests of amy", False),
    ]


@pytest.mark.parametrize(
    ("narrowed", "outside"),
    [
        ({"prompts_up_to": 1024}, {"prompt_tokens": 1025}),
        ({"prompts_over": 400}, {"prompt_tokens": 400}),
        ({"calm_only": True}, {"faults": ["kill-1"]}),
        ({}, {"phase": "warm"}),
        ({}, {"role": "fault"}),
    ],
)
def test_what_an_objective_leaves_out(narrowed, outside):
    phases = [Phase("warm", 1, rate=1, warm_up=True), Phase("load", 1, rate=1)]
    rows = records(5) + records(5, first_token_s=9, **outside)
    (result,) = judged(rows, Objective(first_token_s=1, **narrowed), phases=phases).objectives
    assert (result.met, result.requests) == (True, 5)


def test_throughput_leaves_out_warm_ups_and_the_standstill_around_a_change():
    phases = [Phase("warm", 1, rate=1, warm_up=True), Phase("load", 1, rate=1)]
    phases += [Phase("left", 1, rate=1, change=Change(leave="amy"))]
    rows = records(50, phase="warm", first_token_s=9) + records(4, sent_s=10) + records(4, phase="left", sent_s=60)
    rate = judged(rows, Objective(first_token_s=1), phases=phases).useful_throughput
    assert (rate.over_s, rate.requests_per_s) == (4, 2)


@pytest.mark.parametrize("objective", [Objective(first_token_s=1), Objective(tenants=["bob"], useful_share=0.5)])
def test_an_objective_that_was_never_measured_is_no_pass(objective):
    summary = judged(records(20, stream=False), objective)
    assert (summary.verdict, summary.objectives[0].met) == ("inconclusive", None)


def test_a_leak_rate_bound_needs_its_answers_in_every_band():
    objective, short = Objective(leak_rate_under=0.1), records(30)
    long = records(30, prompt_tokens=20_000, first_token_s=2)
    assert judged(short + long, objective).verdict == "pass"
    thin = judged(short + long[1:], objective)
    assert thin.verdict == "inconclusive"
    assert thin.missing_evidence == [
        "A leak rate under 10% takes 30 substantial answers, and there were 29 for all requests, 16k to 64k tokens. "
        "Run for longer; `firedamp plan` predicts the bound."
    ]
    assert judged(records(30, answer_chars=23, server_output_tokens=20), objective).verdict == "inconclusive"
    leaked = judged(short + records(1, marks=[Mark("x", "dye", "bob", None, False)]), objective)
    assert [(result.met, result.got) for result in leaked.objectives] == [(False, None)]


def soak(first_token_s, count=200, **fields):
    return [
        record
        for at in range(count)
        for record in records(1, sent_s=10 * at / count, first_token_s=first_token_s(at / count), **fields)
    ]


def test_latency_drift():
    steady, slowing = judged(soak(lambda _: 0.5), drift=Drift()), judged(soak(lambda done: 0.5 + done), drift=Drift())
    assert (steady.verdict, [result.drifted for result in steady.drift]) == ("pass", [False, False])
    assert (slowing.verdict, slowing.findings[0].kind) == ("fail", "objective_missed")
    assert (slowing.drift[0].first, slowing.drift[0].last) == pytest.approx((0.6, 1.4), rel=0.03)
    assert judged(soak(lambda done: 0.5 + done), drift=Drift(latency=2)).verdict == "pass"


def test_drift_looks_only_at_calm_and_says_when_it_cant_tell():
    under_fault = [record for record in soak(lambda _: 9, 600, faults=["kill-1"]) if record.sent_s > 8]
    assert judged(soak(lambda _: 0.5) + under_fault, drift=Drift()).verdict == "pass"
    few = judged(soak(lambda done: 0.5 + done, 40), drift=Drift())
    assert (few.verdict, few.drift) == ("pass", [])
    assert sum("drift" in gap for gap in few.not_covered) == 2


def test_a_closed_loop_that_slows_down_has_drifted_however_few_answers_it_then_gets():
    fast = [record for record in soak(lambda _: 0.2, 800) if record.sent_s < 6]
    slow = [record for record in soak(lambda _: 2.0, 80) if record.sent_s >= 6]
    assert judged(fast + slow, drift=Drift()).verdict == "fail"


def test_load_that_grows_by_design_is_no_drift():
    ramp = judged(soak(lambda done: 0.5 + done), drift=Drift(), phases=[Phase("load", 10, rate=1, ramp_to=9)])
    assert ramp.verdict == "pass"
    assert "drift in latency (the main phase's own load changes)" in ramp.not_covered
    later_turns = [record for record in soak(lambda _: 9, 600, turn=5) if record.sent_s > 5]
    assert judged(soak(lambda _: 0.5) + later_turns, drift=Drift()).verdict == "pass"


def test_idle_kv_drift():
    assert judged(records(3), drift=Drift(), idle_kv={"p": [0.01, 0.05]}).verdict == "pass"
    (finding,) = judged(records(3), drift=Drift(), idle_kv={"p": [0.01, 0.2]}).findings
    assert finding.message == "Idle KV use on p grew from 1% to 20%."
