"""With default settings, a broken service never passes."""

import itertools

import pytest
from support.mock import DONE, RESET, SILENCE, delta, refusal, says, stream, workload
from support.runs import cli

import firedamp
from firedamp.experiments.edge_search import EdgeSearch
from firedamp.spec import scenario as scenarios

LOAD = {"requests": 60, "concurrency": 20}


def sometimes(percent, reply):
    """A script that gives this reply to so many requests in a hundred, evenly."""
    turns = itertools.count()
    return lambda request: reply(request) if next(turns) * percent % 100 < percent else None


ERRORS = {
    "500 on 45%": (45, lambda r: refusal(500, "Internal error"), "server, HTTP 500"),
    "502 on 15%": (15, lambda r: refusal(502, "Bad gateway"), "server, HTTP 502"),
    "401 on 40%": (40, lambda r: refusal(401, "No"), "credentials, HTTP 401"),
    "400 on 40%": (40, lambda r: refusal(400, "No"), "request, HTTP 400"),
    "resets on 31%": (31, lambda r: stream(RESET), "transport"),
    "streams that just end on 31%": (31, lambda r: stream(delta(r.answer)), "empty or cut short"),
    "budgets spent on nothing, on 25%": (
        25,
        lambda r: stream(delta(finish="length") | {"usage": {"completion_tokens": r.max_tokens}}, DONE),
        "empty or cut short",
    ),
    "streams of only [DONE] on 14%": (14, lambda r: stream(DONE), "empty or cut short"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors_fail_the_run(play, name):
    percent, reply, cause = ERRORS[name]
    result = play(sometimes(percent, reply), **LOAD)
    assert (result.verdict, ("error_rate", "fail") in result.findings) == ("fail", True)
    assert cause in result.finding("error_rate")["message"]


@pytest.mark.parametrize(("useful_share", "verdict"), [("80%", "pass"), ("90%", "fail")])
def test_a_stated_share_replaces_the_default(play, useful_share, verdict):
    result = play(sometimes(15, lambda r: refusal(500, "Oops")), useful_share=useful_share, **LOAD)
    assert (result.verdict, ("error_rate", "fail") in result.findings) == (verdict, False)


@pytest.mark.parametrize("percent", [40, 1])
def test_an_empty_answer_that_looks_whole_fails_the_run(play, percent):
    result = play(sometimes(percent, lambda r: says("")), **LOAD)
    assert (result.verdict, ("false_success", "fail") in result.findings) == ("fail", True)


@pytest.mark.parametrize(("status", "cause"), [(429, "rate limit"), (503, "overload")])
def test_shedding_passes_and_is_said_beside_the_verdict(serve, status, cause):
    mock = serve(workload(sometimes(25, lambda r: refusal(status, "Later"))))
    done = cli("run", "--target", mock.url, "--requests=20", "--no-floor", "--out=out")
    verdict, beside = done.stdout.splitlines()[:2]
    assert (done.status, verdict[:4]) == (0, "PASS")
    assert beside == f"The target turned away 5 of 20 calm requests (25%: {cause} 5)."


@pytest.mark.parametrize("text", ["Dear Ms Ito, your claim of 4 March was turned down.", "Stone " * 40])
def test_answers_that_turn_into_a_strangers_text_fail_and_some_are_kept(play, text):
    turns = itertools.count()
    result = play(lambda r: says(text) if next(turns) >= 60 else None, requests=100)
    assert (result.verdict, result.findings) == ("fail", {("recall_lost", "fail")})
    assert text in {row["answer"] for row in result.workload}


@pytest.fixture
def check(serve, monkeypatch):
    monkeypatch.setattr(EdgeSearch, "resolution", 0.3)
    return lambda script, **options: (
        firedamp.check(serve(script, context_tokens=8192).url, ray="off", no_floor=True, out="out", **options).summary
    )


@pytest.mark.parametrize(("over_tokens", "options"), [(5700, {}), (1500, {}), (5700, {"useful_share": "90%"})])
def test_check_fails_a_500_for_every_long_prompt(check, over_tokens, options):
    summary = check(lambda r: refusal(500, "Oops") if over_tokens < r.prompt_tokens <= 8192 else None, **options)
    assert (summary.verdict, summary.findings[0].kind) == ("fail", "error_rate")
    assert " tokens met an error" in summary.findings[0].message


def test_check_fails_errors_on_some_of_its_longest_prompts(check):
    failing = sometimes(40, lambda r: refusal(500, "Oops"))
    summary = check(lambda r: failing(r) if 7000 < r.prompt_tokens <= 8192 else None)
    assert (summary.verdict, summary.findings[0].kind) == ("fail", "error_rate")


def test_check_warns_of_a_500_where_no_limit_is_stated(serve):
    mock = serve(lambda r: refusal(500, "Oops") if r.prompt_tokens > 3000 else None, context_tokens=None)
    (finding,) = firedamp.check(mock.url, ray="off", no_floor=True, out="out").summary.findings
    assert (finding.kind, finding.severity) == ("error_rate", "warn")


@pytest.mark.parametrize("replicas", [4, 6])
def test_check_does_not_pass_a_replica_that_loops(check, replicas):
    turns = itertools.count()
    summary = check(lambda r: says("Stone " * 40) if next(turns) % replicas == 1 and r.prompt_tokens < 8192 else None)
    assert summary.verdict == "inconclusive"
    assert "degenerate" in summary.missing_evidence[0]


@pytest.mark.parametrize("first", [50, 70])
def test_check_does_not_pass_garbage_that_has_only_begun(check, first):
    turns = itertools.count()
    summary = check(lambda r: says("ral umber sof") if (at := next(turns)) > first and at % 6 == 0 else None)
    assert summary.verdict != "pass"


def test_repeats_that_were_unproven_clear_no_replica(check):
    turns = itertools.count()

    def blank(request):  # every repeat, which follow one climb and eight probes of the edge's near side
        return says("Fluent words.") if 8100 < request.prompt_tokens < 8192 and 9 <= next(turns) < 24 else None

    assert check(blank, replicas=2).edge.miss_chance == 1


@pytest.mark.parametrize("answered", [0, 5], ids=["from the start", "after the greetings"])
def test_a_server_that_falls_silent_fails_on_its_first_short_deadline(serve, monkeypatch, answered):
    monkeypatch.setattr(scenarios, "SHORT_PROBE_S", 0.5, raising=False)
    monkeypatch.setattr(scenarios.Deadline, "seconds", lambda deadline, *_: deadline.base_s)
    mock = serve(lambda r: stream(SILENCE) if len(mock.requests) > answered and r.prompt_tokens < 512 else None)
    summary, _ = firedamp.check(mock.url, ray="off", out="out")
    assert (summary.verdict, [found.kind for found in summary.findings]) == ("fail", ["hang"])
    assert "did not answer a short prompt" in summary.missing_evidence[0]
    assert answered or len(summary.missing_evidence) == 1
    assert not mock.workload


def test_a_short_probe_that_has_begun_to_answer_gets_its_whole_deadline(serve, run, monkeypatch):
    monkeypatch.setattr(scenarios, "SHORT_PROBE_S", 1.0, raising=False)
    monkeypatch.setattr(scenarios.Deadline, "seconds", lambda deadline, *_: deadline.base_s)
    slow = serve(lambda r: stream(delta("So: "), 1.3, delta(r.answer, "stop"), DONE) if r.id == "r1" else None)
    result = run(slow)
    assert (result.verdict, result.row("r1")["outcome"]) == ("pass", "useful")


def test_a_stated_deadline_holds_for_short_probes_too():
    assert scenarios.Deadline().for_short_probe(200, 32) < 60
    assert scenarios.Deadline(600, 0, 0).for_short_probe(200, 32) is None
