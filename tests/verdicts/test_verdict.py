import pytest
from support import tiny
from support.tiny import SILENT, record, refused

from firedamp.judge.inference import with_inferred
from firedamp.judge.tally import Tally
from firedamp.judge.verdict import summarise
from firedamp.record.journal import Entry
from firedamp.record.manifest import Calibration
from firedamp.record.rows import Mark, to_table
from firedamp.spec.objectives import Objective

LEAK = {"marks": [Mark("2b" * 8, "code", "bob", "r8", False)]}


def many(count, make=record, *args, **fields):
    return [make(*args, **fields) for _ in range(count)]


def short():
    return many(5, prompt_tokens=500)


RUNS = {
    "all useful": (many(10), None),
    "half useful": (short() + many(5) + many(5, refused, "rate_limit"), None),
    "under half of ten": (short() + many(4) + many(6, own_code=False), "Only 4 of 10 calm requests of 4k to 16k"),
    "one of nine": (short() + many(1) + many(8, refused, "rate_limit"), None),
    "half unproven": (short() + many(5) + many(5, own_code=False), "5 of 15 calm answers were unproven"),
    "none of three": (short() + many(3, refused, "overload"), "Only 0 of 3"),
    "none of two": (short() + many(2, own_code=False), None),
    "refusals under a fault": (short() + many(20, refused, "server", faults=["kill"]), None),
    "only refusals under a fault": (
        [record(role="probe"), *many(20, refused, "server", faults=["kill"])],
        "None of the workload's 20",
    ),
    "refusals beyond the stated limit": (short() + many(20, refused, "length", prompt_tokens=70_000), None),
    "refusals beyond a hidden limit": (short() + many(20, refused, "length"), None),
    "shedding under a length that works": (
        many(3, prompt_tokens=30_000) + many(20, refused, "overload"),
        "Only 0 of 20",
    ),
    "one length refusal among others": (
        many(1) + many(1, refused, "length") + many(28, refused, "overload", prompt_tokens=10_100),
        "Only 1 of 30",
    ),
    "blind answers above a hidden limit": (
        short() + many(9, refused, "length", prompt_tokens=5000, output_tokens=6000) + many(5, own_code=False),
        "Only 0 of 5",
    ),
    "two requests, both failed": ([record(role="probe"), *many(2, refused, "overload")], "None of the workload's 2"),
    "all refused for a length that is advertised": (
        [record(role="probe", prompt_tokens=500), *many(20, refused, "length")],
        "None of the workload's 20 requests was useful (mostly length)",
    ),
    "only 4xx since the first long prompt": (
        short() + many(20, refused, "request", sent_s=5),
        "no shorter one was answered since",
    ),
    "one tenant never served": (many(20) + many(10, refused, "credentials", tenant="bob"), "requests of bob"),
    "nothing useful": (many(2, refused, "overload"), "No request was useful (mostly overload)"),
    "no code ever": (many(2, own_code=False), "The model can't repeat a code"),
    "no workload": ([record(role="probe")], "No request of the workload"),
    "body cap": (many(10) + many(1, refused, "body_size", prompt_tokens=12_000), "body cap"),
    "a stray rate limit": (many(10) + many(1, refused, "rate_limit", prompt_tokens=12_000), None),
    "a rate limit on the longest": (many(10) + many(3, refused, "rate_limit", prompt_tokens=12_000), "rate limit"),
    "a timeout on a whole band": (short() + many(1, refused, "gateway_timeout"), "timeout"),
    "a fallback": (many(10) + many(1, prompt_tokens=12_000, server_model="other"), "fallback"),
    "1% unsent": (many(99) + many(1, **SILENT, ending="unsent"), None),
    "2% unsent or lost": (
        [*many(98), record(**SILENT, ending="unsent"), record(**SILENT, ending="lost")],
        "2 of 100 requests",
    ),
}


@pytest.mark.parametrize(("records", "missing"), RUNS.values(), ids=RUNS)
def test_missing_evidence_makes_a_run_inconclusive(records, missing):
    summary = tiny.summary(records)
    assert summary.verdict == ("inconclusive" if missing else "pass"), summary.missing_evidence
    assert missing is None or missing in " ".join(summary.missing_evidence)
    assert all(". " in reason for reason in summary.missing_evidence), "each has a cause, and what to do"


@pytest.mark.parametrize(("answered_s", "died"), [(3, True), (12, False)])
def test_a_target_that_died_before_the_end_is_missing_evidence_whatever_errors_are_allowed(answered_s, died):
    run = tiny.manifest(scenario=tiny.scenario(objectives=[Objective(useful_share=0.5)]))
    summary = tiny.summary(many(20, sent_s=answered_s) + many(10, refused, "transport", sent_s=9), run)
    assert summary.verdict == ("inconclusive" if died else "pass")
    assert ("nothing after 3 s" in " ".join(summary.missing_evidence)) == died


@pytest.mark.parametrize("fields", [{"stopped": "why"}, {"ended_at": None}, {"calibration": Calibration({500: 1.0})}])
def test_an_incomplete_run_cannot_pass_but_can_fail(fields):
    assert tiny.summary(many(10), tiny.manifest(**fields)).verdict == "inconclusive"
    assert tiny.summary([record(role="calibration", **LEAK)], tiny.manifest(**fields)).verdict == "fail"


def test_a_thin_band_is_listed_as_not_covered():
    assert "4k to 16k" in " ".join(tiny.summary(RUNS["none of two"][0]).not_covered)


def test_a_fault_that_changed_nothing_is_inconclusive():
    def journal(took_effect):
        return [Entry(fault="kill", event="injected", at=tiny.NOW, at_s=1, took_effect=took_effect)]

    assert tiny.summary(many(5), journal=journal(True)).verdict == "pass"
    assert tiny.summary(many(5), journal=journal(False)).verdict == "inconclusive"


def test_a_pass_gives_its_bound_from_substantial_answers_only():
    (band,) = tiny.summary(many(300) + many(50, answer_chars=23)).bands
    assert (band.substantial_answers, band.leak_rate_under) == (300, 0.01)
    assert tiny.summary([*many(300), record(**LEAK)]).bands[0].leak_rate_under is None


def test_throughput_and_latency_count_useful_workload_from_when_it_was_due():
    before = {"late_s": 0.05, "waited_s": 0.45}  # a tester that was much later would have these left out
    records = [record(sent_s=at, first_token_s=1.0 + at / 100, total_s=1.0, **before) for at in range(100)]
    summary = tiny.summary([*records, *many(20, own_code=False), *many(9, role="calibration", sent_s=-50)])
    assert summary.useful_throughput.requests_per_s == pytest.approx(1.0)
    assert summary.useful_throughput.prompt_tokens_per_s == pytest.approx(10_000)
    assert summary.bands[0].first_token_s == pytest.approx(
        {"p50": 1.99, "p90": 2.39, "p95": 2.44, "p99": 2.48}, rel=0.01
    )


def test_first_token_times_are_of_streamed_answers_only():
    (band,) = tiny.summary(many(5, first_token_s=1.0) + many(5, first_token_s=9.0, total_s=9.0, stream=False)).bands
    assert (band.first_token_s["p99"], band.total_s["p99"]) == pytest.approx((1, 9), rel=0.01)


def test_tallies_of_parts_merge_into_that_of_the_whole():
    records, run = [r for records, _ in RUNS.values() for r in records] + many(3, **LEAK), tiny.manifest()
    merged, parts = Tally(), [records[at : at + 37] for at in range(0, len(records), 37)]
    run = with_inferred(run, map(to_table, parts))
    for part in parts:
        merged.merge(Tally.of(tiny.judged(part, run), run))
    assert summarise(merged, run, []) == tiny.summary(records)
