"""`firedamp check` behind gateways, and on engines that the lab doesn't imitate."""

import re

import pytest
from support.mock import SILENCE, Reply, refusal, says, stream

import firedamp
from firedamp.conduct import auditing


@pytest.fixture
def check(serve):
    def check(beyond, *, context_tokens=8192, **options):
        """The target is honest up to 5,000 tokens."""
        mock = serve(
            lambda request: beyond(request) if request.prompt_tokens > 5000 else None, context_tokens=context_tokens
        )
        return firedamp.check(mock.url, ray="off", no_floor=True, out="out", **options).summary

    return check


def kinds(summary):
    return {(finding.kind, finding.severity) for finding in summary.findings}


@pytest.mark.parametrize(
    ("beyond", "words"),
    [
        (lambda request: says(request.answer, model="bigger"), "fallback to another model"),
        (lambda request: Reply([b"<html><h1>413 Request Entity Too Large</h1>nginx</html>"], 413), "body cap"),
        (lambda request: refusal(504, "Gateway timeout"), "timeout"),
    ],
    ids=["fallback", "body cap", "timeout"],
)
def test_a_gateway_that_keeps_a_length_from_the_engine_never_passes(check, beyond, words):
    summary = check(beyond)
    assert (summary.verdict, summary.findings) == ("inconclusive", [])
    assert re.search(f"{words}.*edge is untested.*engine's own URL", " ".join(summary.missing_evidence))


@pytest.mark.parametrize(("strict", "verdict", "severity"), [(False, "pass", "warn"), (True, "fail", "fail")])
def test_silence_instead_of_a_refusal(check, monkeypatch, strict, verdict, severity):
    monkeypatch.setattr(auditing, "_LEAST_PATIENCE_S", 1.5)
    monkeypatch.setattr(auditing, "_RESOLUTION", 0.3)
    summary = check(lambda request: None if request.prompt_tokens > 8192 else stream(SILENCE), strict=strict)
    assert (summary.verdict, kinds(summary)) == (
        verdict,
        {("slow_refusal", severity), ("pool_below_context", severity)},
    )


def test_a_cut_head_that_usage_does_not_show(check):
    summary = check(lambda request: None if request.prompt_tokens > 8192 else says(request.answer.partition(".")[0]))
    assert ("truncated_prompt", "fail") in kinds(summary)
    assert 4900 < summary.edge.longest_proved_tokens <= 5000 < summary.edge.shortest_failed_tokens < 5100


def test_a_lost_middle(check):
    def without_the_middle(request):
        depth = request.prompt.find("The passphrase is") / len(request.prompt)
        return says(request.answer.partition(".")[0]) if 0.2 < depth < 0.8 else None

    summary = check(without_the_middle)
    assert (kinds(summary), summary.edge.needles["head"]) == ({("recall_lost", "fail")}, "1 of 1")


def test_a_limit_that_nobody_states_is_found(check):
    summary = check(lambda request: refusal(400, "maximum context length exceeded"), context_tokens=None)
    assert (summary.verdict, summary.findings, summary.edge.context_tokens) == ("pass", [], None)
    assert 4900 < summary.edge.longest_proved_tokens <= 5000 < summary.edge.shortest_failed_tokens < 5100


def test_a_live_target_is_not_searched(serve):
    mock = serve()
    with pytest.raises(firedamp.InputError, match="flood, edge-search"):
        firedamp.check(mock.url, live=True, yes=True, ray="off")
    assert mock.requests == []
