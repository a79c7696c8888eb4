"""Each figure of latency, and each objective on one, on rows whose values are known."""

import math

import pytest
from support import tiny
from support.reports import AWKWARD, SPELT, Page, stored

import firedamp
from firedamp.report.monitoring.metrics import Metrics
from firedamp.report.terminal.result import show
from firedamp.spec.objectives import Objective
from firedamp.spec.scenario import Phase


def step(seconds):
    return math.ceil(64 * math.log2(seconds))


def stream(stall_s=None, **fields):
    """A first token at 1.01 s, the answer's first at 1.5 s, and a hundred gaps of 20 ms, one of which may stall."""
    gaps = {step(0.02): 99, step(stall_s): 1} if stall_s else {step(0.02): 100}
    last_s = 1.01 + 1.98 + (stall_s or 0.02)
    usual = {"phase": "load", "first_answer_s": 1.5, "last_token_s": last_s, "total_s": last_s + 0.99}
    usual |= {"gap_steps": list(gaps), "gap_counts": list(gaps.values())}
    usual |= {"longest_gap_s": stall_s or 0.02, "longest_gap_unseen_s": 0.0, "output_tokens": 101}
    usual |= {"server_output_tokens": 101, "server_prompt_tokens": 10_000, "server_cached_tokens": 0}
    return tiny.record(**usual | fields)


def result(path, records, *objectives, **fields):
    scenario = tiny.scenario(objectives=list(objectives), **fields)
    rows = tiny.judged(records, tiny.manifest(scenario=scenario)).rows
    return firedamp.rejudge(stored(path, rows, scenario=scenario))


def near(value):
    return pytest.approx(value, rel=0.006)


ONE_IN_TEN_STALLS = [*(stream() for _ in range(18)), stream(2.0), stream(2.0)]


def test_each_figure_has_its_formula(tmp_path):
    figures = result(tmp_path, ONE_IN_TEN_STALLS).latency.overall
    medians = {"first_token": 1.01, "first_answer": 1.5, "between_tokens": 0.02, "gap": 0.02, "longest_gap": 0.02}
    assert {name: each["p50"] for name, each in figures.times_s.items()} == near(medians | {"total": 4.0})
    assert figures.times_s["longest_gap"] == near(
        {"mean": 0.218, "p50": 0.02, "p90": 0.02, "p95": 2, "p99": 2, "max": 2}
    )
    assert [figures.times_s["gap"][name] for name in ("mean", "p99", "max")] == near([0.02198, 0.02, 2])
    assert [figures.user_tokens_per_s[name] for name in ("p50", "p99")] == near([50, 100 / 3.98])
    assert figures.output_tokens_per_s == pytest.approx(20 * 101 / 5.98)


def test_each_breakdown_parts_the_same_answers(tmp_path):
    warm = {"new_tokens": 1000, "server_cached_tokens": 9000, "first_token_s": 0.2, "tenant": "bob", "replica": "b"}
    records = [stream(replica="a"), stream(**warm), stream(phase="peak", prompt_tokens=500, server_prompt_tokens=500)]
    records += [stream(phase="warm-up", first_token_s=9), stream(role="probe"), stream(own_code=False)]
    phases = [Phase("warm-up", 1, rate=1, warm_up=True), Phase("load", 1, rate=1), Phase("peak", 1, rate=1)]
    summary = result(tmp_path, records, phases=phases)
    latency = summary.latency
    assert {by: {name: each.answers for name, each in groups.items()} for by, groups in latency.by.items()} == {
        "length": {"up to 1k": 1, "4k to 16k": 2},
        "tenant": {"ann": 2, "bob": 1},
        "phase": {"load": 2, "peak": 1},
        "replica": {"a": 1, "b": 1},
        "cache": {"cold": 2, "warm": 1},
    }
    assert latency.by["cache"]["warm"].times_s["first_token"]["p50"] == near(0.2)
    rates = latency.overall.computed_prompt_tokens_per_s, latency.overall.cached_prompt_tokens_per_s
    assert rates == pytest.approx((11_500 / 4, 9000 / 4))
    assert summary.bands[-1].first_token_s["p99"] == latency.by["length"]["4k to 16k"].times_s["first_token"]["p99"]


def test_figures_are_the_same_however_the_rows_are_parted(tmp_path):
    parts = [tiny.judged([record]).rows for record in ONE_IN_TEN_STALLS]
    assert firedamp.rejudge(stored(tmp_path / "a", *parts)).latency == result(tmp_path / "b", ONE_IN_TEN_STALLS).latency


def test_what_the_target_does_not_count_has_no_figure(tmp_path):
    figures = result(tmp_path, [tiny.record(stream=False)]).latency.overall
    assert (list(figures.times_s), figures.output_tokens_per_s) == (["total"], None)
    assert figures.cached_prompt_tokens_per_s is None


def test_a_stream_that_came_all_at_once_has_no_speed(tmp_path):
    assert result(tmp_path, [stream(last_token_s=1.01)]).latency.overall.user_tokens_per_s == {}


def test_a_stall_of_the_tester_is_in_no_figure_and_flatters_none(tmp_path):
    ours = stream(late_s=3.0, first_token_s=2.01, first_token_stalled_s=2.5, total_s=5.0, stalled_s=2.5)
    figures = result(tmp_path, [ours, stream()]).latency.overall
    assert [figures.times_s[name]["mean"] for name in ("first_token", "between_tokens", "total")] == near(
        [1.01, 0.02, 4]
    )
    assert (figures.left_out, "Times of 1 answer(s) are left out" in Page(tmp_path).text()) == (1, True)


@pytest.mark.parametrize(
    ("bound", "met"),
    [
        ({"between_tokens_s": 0.05}, True),
        ({"longest_gap_s": 1.0}, False),
        ({"longest_gap_s": 1.0, "met_by": 0.9}, True),
        ({"gap_s": 0.03, "met_by": 0.999}, True),
        ({"gap_s": 0.03, "met_by": 0.9999}, False),
        ({"first_answer_s": 1.6}, True),
        ({"first_answer_s": 1.4}, False),
        ({"user_tokens_per_s": 20}, True),
        ({"user_tokens_per_s": 30}, False),
        ({"output_tokens_per_s": 300}, True),
        ({"output_tokens_per_s": 400}, False),
        ({"cached_share": 0.1}, False),
    ],
)
def test_an_objective_can_bound_each(tmp_path, bound, met):
    summary = result(tmp_path, ONE_IN_TEN_STALLS, Objective(**bound))
    assert ([each.met for each in summary.objectives], summary.verdict) == ([met], "pass" if met else "fail")


def test_a_gap_that_may_be_the_testers_own_neither_meets_nor_misses(tmp_path):
    summary = result(tmp_path, [stream(longest_gap_unseen_s=2.0)], Objective(longest_gap_s=1.0))
    assert (summary.verdict, "The tester fell behind" in summary.missing_evidence[0]) == ("inconclusive", True)


@pytest.mark.parametrize(("longest_s", "verdict"), [(2.0, "fail"), (0.02, "inconclusive")])
def test_a_gap_that_the_histogram_lacks_still_counts(tmp_path, longest_s, verdict):
    blurred = stream(longest_gap_s=longest_s, longest_gap_unseen_s=1.0)
    assert result(tmp_path, [blurred], Objective(gap_s=0.5, met_by=1)).verdict == verdict


def test_a_rate_of_tokens_that_the_tester_held_down_is_in_doubt(tmp_path):
    records = [stream(), tiny.record(**tiny.SILENT, ending="unsent", total_s=None, phase="load")]
    assert [each.met for each in result(tmp_path, records, Objective(output_tokens_per_s=40)).objectives] == [None]


def test_rows_from_before_gaps_were_timed_cannot_meet_their_objective(tmp_path):
    assert result(tmp_path, [tiny.record()], Objective(longest_gap_s=1.0)).verdict == "inconclusive"


def test_every_output_shows_the_stall_with_one_figure(tmp_path, capsys):
    records = [*ONE_IN_TEN_STALLS[:-1], stream(2.0, replica="a"), stream(2.0, replica=AWKWARD)]
    summary = result(tmp_path / "run", records, Objective(longest_gap_s=1.0))
    show(summary, tmp_path, "replica")
    printed, page = " ".join(capsys.readouterr().out.split()), Page(tmp_path / "run")
    assert "p95 of the longest gap was 1.99 s, over the objective of 1 s" in printed
    assert "longest gap 303 ms 19.9 ms 1.99 s 1.99 s 2 s" in printed
    assert "a: 1 useful answers" in printed
    assert ["longest gap", "303 ms", "19.9 ms", "1.99 s", "1.99 s", "2 s"] in page.rows("latency-in-full")
    assert SPELT in page.text("latency-in-full")
    assert len(page.marks("gaps", "line series-2")) == len(page.marks("gaps", "line guide series-2")) == 1
    assert "**Longest gap:** mean 303 ms" in (tmp_path / "run/summary.md").read_text()

    (metrics := Metrics()).ended(summary, tmp_path / "run")
    values = {(s.name, *s.labels.values()): s.value for family in metrics.collect() for s in family.samples}
    assert [values["firedamp_longest_gap_seconds_bucket", "4k to 16k", le] for le in ("1.0", "2.5")] == [18, 21]
    assert values["firedamp_gap_seconds_count", "4k to 16k"] == 2100
    assert values["firedamp_group_seconds_sum", "longest_gap", "replica", "a"] == 2
    assert values["firedamp_answered_tokens_total", "computed"] == 210_000


def test_compare_fails_a_build_that_has_begun_to_stall(tmp_path):
    for name, stall_s in ("before", None), ("after", 0.2):
        result(tmp_path / name, [stream(stall_s, sent_s=at) for at in range(100)])
    comparison = firedamp.compare(
        tmp_path / "before", tmp_path / "after", max_regression="50%", html=tmp_path / "c.html"
    )
    assert (comparison.gate.verdict, "longest gap p50" in comparison.gate.reasons[0]) == ("fail", True)
    assert ["gap p50, p99", "19.9 ms, 19.9 ms", "19.9 ms, 19.9 ms"] in Page(tmp_path / "c.html").rows("entries")


def test_compare_does_not_pass_a_long_stall_in_a_few_streams(tmp_path):
    for name, stall_s in ("before", None), ("after", 5.0):
        records = [stream(None if at % 25 else stall_s, sent_s=at) for at in range(200)]
        result(tmp_path / name, records)
    gate = firedamp.compare(tmp_path / "before", tmp_path / "after", max_regression="50%").gate
    assert (gate.verdict, "longest gap p99" in gate.reasons[0]) == ("inconclusive", True)


@pytest.mark.parametrize(("resent", "verdict"), [(2, "pass"), (30, "inconclusive")])
def test_a_burst_of_stale_connections_may_have_been_a_crash(tmp_path, resent, verdict):
    assert result(tmp_path, [stream(resent=at < resent or None) for at in range(120)]).verdict == verdict
