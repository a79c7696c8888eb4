"""Replies under HTTP 200 that other load testers count as successes, or misread."""

import pytest
from support.mock import DONE, delta, error_event, event, says, stream

ERRORS = {("error_rate", "fail")}
FALSE_SUCCESS = {("false_success", "warn")} | ERRORS


def crlf(request):
    return stream(*(part.replace(b"\n", b"\r\n") for part in (event(delta(request.answer, "stop")), DONE)))


def awkward(request):
    split = event(delta("€"))
    at = split.index("€".encode()) + 1
    big = delta("A long line. " * 92_400)
    return stream(b": hello\n\n", delta(request.answer), split[:at], 0.05, split[at:], big, delta(finish="stop"), DONE)


# Where there is text it holds the ticket, so that only the flaw can keep the answer from being useful.
REPLIES = {
    "tokens then an error": (lambda r: stream(delta(r.answer), error_event("boom"), DONE), "refused", "server", ERRORS),
    "ends with no finish reason": (lambda r: stream(delta(r.answer)), "unproven", None, FALSE_SUCCESS),
    "done only": (lambda r: stream(DONE), "unproven", None, FALSE_SUCCESS),
    "abort": (lambda r: stream(delta(r.answer), delta(finish="abort"), DONE), "refused", "abort", ERRORS),
    "unrelated text": (lambda r: says("Paris is the capital of France."), "unproven", None, set()),
    "crlf": (crlf, "useful", None, set()),
    "comment, split character, huge event": (awkward, "useful", None, set()),
}


@pytest.mark.parametrize("name", REPLIES)
def test_outcome(play, name):
    script, outcome, cause, findings = REPLIES[name]
    result = play(script)
    assert [(row["status"], row["outcome"], row["refusal"]) for row in result.workload] == [(200, outcome, cause)] * 4
    assert result.findings == findings
    assert result.verdict == ("fail" if findings else "pass" if outcome == "useful" else "inconclusive")
    assert all(row["first_token_s"] for row in result.workload if name != "done only")


@pytest.mark.parametrize(
    ("opening", "is_a_token"), [({"role": "assistant"}, False), ({"reasoning_content": "Let me see."}, True)]
)
def test_a_pause_after_the_opening_chunk(play, opening, is_a_token):
    result = play(lambda r: stream(delta(**opening), 1.0, delta(r.answer, "stop"), DONE))
    assert (result.outcomes, result.findings) == ({"useful"}, set())
    for row in result.workload:
        assert row["last_token_s"] >= 1
        assert (row["first_token_s"] < row["last_token_s"]) == is_a_token
