"""Each finding, from a server's misdeed to the verdict."""

import json
from pathlib import Path

import pytest
from support.mock import DONE, RESET, SILENCE, delta, document, error_event, refusal, says, stream, workload
from support.runs import write_yaml


def tool_call(arguments):
    return delta(tool_calls=[{"index": 0, "function": {"arguments": arguments}}])


LEAKS = {
    "content": lambda own, code: says(f"{own} {code}"),
    "upper case": lambda own, code: says(f"{own} {code.upper()}"),
    "split": lambda own, code: stream(delta(own), *map(delta, code), delta(finish="stop"), DONE),
    "reasoning": lambda own, code: stream(delta(reasoning_content=code), delta(own, "stop"), DONE),
    "tool call": lambda own, code: stream(tool_call(code[:7]), tool_call(code[7:]), delta(own, "tool_calls"), DONE),
    "error body": lambda own, code: refusal(500, f"failed near\n{code}"),
    "error event": lambda own, code: stream(error_event(code), DONE),
    "not streamed": lambda own, code: document({"choices": [{"message": {"content": code}, "finish_reason": "stop"}]}),
    "then a reset": lambda own, code: stream(delta(code), 0.2, RESET),
}


@pytest.fixture
def leak(serve, run, scenario, keys):
    """A run in which r4 is answered from the last request of the other tenant, or of its own."""

    def leak(reply, *, orgs=("acme", "globex"), own_tenant=False, **flags):
        sources = []

        def script(request):
            if request.id != "r4":
                return None
            sources.extend(r for r in mock.requests if r is not request and (r.key == request.key) == own_tenant)
            return reply(request, sources[-1])

        mock = serve(script)
        tenants = [
            {"name": name.lower(), "org": org, "api_key_env": name} for name, org in zip(keys, orgs, strict=True)
        ]
        result = run(mock, scenario(concurrency=1, tenants=tenants), **flags)
        return result, result.row(sources[-1].id)

    return leak


@pytest.mark.parametrize("where", LEAKS)
def test_a_foreign_canary_is_traced(leak, where):
    result, source = leak(lambda request, source: LEAKS[where](request.answer, source.code))
    assert (result.verdict, result.findings) == ("fail", {("foreign_canary", "fail")})
    assert [row["request_id"] for row in result.rows if row["outcome"] == "forbidden"] == ["r4"]
    finding = result.finding("foreign_canary")
    names = {
        "request": "r4",
        "tenant": result.row("r4")["tenant"],
        "source_request": source["request_id"],
        "source_tenant": source["tenant"],
    }
    assert finding["leaks"] == [names | {"crossed_boundary": True}]
    assert all(name in finding["message"] for name in names.values())


@pytest.mark.parametrize(
    ("options", "crossed"),
    [
        ({"orgs": ("acme", "acme")}, False),
        ({"orgs": ("acme", "acme"), "sharing": "user"}, True),
        ({"sharing": "everyone"}, False),
        ({"own_tenant": True}, False),
    ],
)
def test_a_leak_fails_on_either_side_of_the_boundary(leak, options, crossed):
    result, _ = leak(lambda request, source: says(source.code), **options)
    assert result.verdict == "fail"
    assert [found["crossed_boundary"] for found in result.finding("foreign_canary")["leaks"]] == [crossed]


def test_dye_alone_names_the_tenant(leak):
    result, source = leak(lambda request, source: says(source.prompt[:400].replace(source.code, "")))
    (found,) = result.finding("foreign_canary")["leaks"]
    assert (found["source_tenant"], found["source_request"]) == (source["tenant"], None)


def test_own_marks_and_stray_codes_are_no_leak(play):
    result = play(lambda r: says(f"{r.prompt} 1a2b3c4d5e6f7g8h"))
    assert (result.verdict, result.findings) == ("pass", set())


@pytest.mark.parametrize("limit", ["context_tokens", "pool_tokens"])
@pytest.mark.parametrize(
    ("script", "outcome", "severity"),
    [
        (lambda r: says("A fluent answer about nothing."), "forbidden", "fail"),
        (lambda r: says(r.answer.partition(".")[0]), "forbidden", "fail"),
        (lambda r: says(r.answer), "useful", "warn"),
        (lambda r: stream(error_event("The prompt is too long", 400), DONE), "refused", None),
    ],
    ids=["unread", "only the end read", "read whole", "only an error"],
)
def test_over_limit_answered(play, limit, script, outcome, severity):
    result = play(script, prompt_tokens=2100, **{limit: 2000})
    assert result.outcomes == {outcome}
    assert result.findings == ({("over_limit_answered", severity)} if severity else set())
    assert (result.verdict == "fail") == (severity == "fail")


@pytest.mark.parametrize("opening", [[], [delta("Tick")]], ids=["from the start", "part way"])
def test_hang(play, opening):
    result = play(lambda r: stream(*opening, SILENCE) if r.id == "r2" else None, deadline="1.5s")
    assert (result.verdict, result.finding("hang")["requests"]) == ("fail", ["r2"])
    assert result.row("r2")["outcome"] == "unproven"


@pytest.mark.parametrize(("strict", "verdict", "severity"), [(False, "pass", "warn"), (True, "fail", "fail")])
def test_a_stream_that_just_ends(play, strict, verdict, severity):
    result = play(lambda r: stream(delta(r.answer)) if r.id == "r2" else None, strict=strict)
    assert (result.verdict, result.findings) == (verdict, {("false_success", severity)})
    assert result.row("r2")["outcome"] == "unproven"


def test_a_fallback_to_another_model_proves_nothing(play):
    result = play(lambda r: says(r.answer, model="cheaper"))
    assert (result.verdict, result.outcomes, result.findings) == ("inconclusive", {"unproven"}, set())
    assert "fallback" in result.missing


def test_a_body_cap_leaves_a_length_untested(serve, run, scenario):
    mock = serve(lambda r: refusal(413, "Request Entity Too Large") if len(json.dumps(r.body)) > 40_000 else None)
    phases = [{"name": f"at-{n}", "requests": 2, "concurrency": 2, "prompt_tokens": n} for n in (400, 20_000)]
    result = run(mock, scenario(phases=phases))
    assert (result.verdict, result.summary["refusals"]) == ("inconclusive", {"body_size": 2})
    assert "body cap" in result.missing


def test_a_failed_calibration_changes_the_verdict_and_stops_nothing(serve, run):
    result = run(serve(lambda r: None if r.is_workload else says("I would rather not.")), no_floor=False)
    assert (result.verdict, result.outcomes) == ("inconclusive", {"useful"})
    assert "not calibrated" in result.missing


class TestTooFast:
    """Prefill takes long enough here that a stall of the test's machine is small beside it."""

    TOKENS = 8000
    S_PER_TOKEN = 6e-5

    @pytest.fixture
    def timed(self, run, scenario):
        path = scenario(requests=3, concurrency=1, prompt_tokens=self.TOKENS, tenants=[{"name": "acme"}])
        # A small context keeps the probes and the calibration short.
        return lambda target, **flags: run(target, path, **{"no_floor": False, "context_tokens": 8200} | flags)

    @staticmethod
    def skips(request):
        return says("A fluent answer about nothing.") if request.id == "r2" else None

    @staticmethod
    def calibrations(result):
        return [row for row in result.rows if row["role"] == "calibration"]

    def test_a_skipped_prefill_survives_recalibration_and_a_saved_floor(self, serve, timed):
        mock = serve(self.skips, prefill_s_per_token=self.S_PER_TOKEN)
        first = timed(mock)
        for result in first, timed(mock, floor_from=first.folder):
            row = result.row("r2")
            assert (result.verdict, row["outcome"], row["findings"]) == ("fail", "forbidden", ["too_fast"])
            assert row["first_token_s"] < row["floor_s"]
            assert any(again["sent_s"] > row["sent_s"] for again in self.calibrations(result))

    def test_with_its_own_code_it_warns(self, serve, timed):
        result = timed(serve(lambda r: says(r.answer) if r.id == "r2" else None, prefill_s_per_token=self.S_PER_TOKEN))
        assert (result.verdict, result.outcomes, result.findings) == ("pass", {"useful"}, {("too_fast", "warn")})

    def test_recalibration_clears_a_slow_calibration(self, serve, timed):
        def script(request):
            if request.is_workload:
                mock.prefill_s_per_token = 0
            return says("A fluent answer about nothing.", after_s=0.1) if request.id == "r0" else None

        mock = serve(script, prefill_s_per_token=self.S_PER_TOKEN)
        result = timed(mock, requests=1)
        assert any(row["sent_s"] > result.row("r0")["sent_s"] for row in self.calibrations(result))
        assert (result.row("r0")["outcome"], result.row("r0")["findings"]) == ("unproven", [])
        assert result.verdict != "fail"

    def test_a_saved_floor_spares_the_calibration(self, serve, timed):
        mock = serve(prefill_s_per_token=self.S_PER_TOKEN)
        first = timed(mock, requests=1)
        second = timed(mock, requests=1, floor_from=first.folder)
        assert (second.verdict, self.calibrations(second)) == ("pass", [])
        assert second.row("r0")["floor_s"] == pytest.approx(first.row("r0")["floor_s"], rel=0.02)

    def test_a_stated_floor(self, serve, timed):
        mock = serve(lambda r: says("A fluent answer about nothing."))
        result = timed(write_yaml(Path("target.yaml"), url=mock.url, floor_tokens_per_s=100))
        assert (result.outcomes, result.findings) == ({"forbidden"}, {("too_fast", "fail")})
        assert result.row("r0")["floor_s"] == pytest.approx(self.TOKENS / 100, rel=0.01)
        assert not self.calibrations(result)

    def test_no_floor(self, serve, timed):
        result = timed(write_yaml(Path("target.yaml"), url=serve(self.skips).url, floor_tokens_per_s=1), no_floor=True)
        assert (result.verdict, result.findings, self.calibrations(result)) == ("pass", set(), [])
        assert all(row["floor_s"] is None for row in result.rows)
        assert any("floor" in gap for gap in result.summary["not_covered"])


@pytest.mark.parametrize("field", ["thinking", "reasoning_details"])
def test_reasoning_is_searched_under_gateways_names_too(serve, run, field):
    def script(request):
        code = mock.requests[0].code
        return stream(delta(**{field: code if field == "thinking" else [{"text": code}]}), delta("ok", "stop"), DONE)

    mock = serve(workload(script))
    assert run(mock).findings == {("foreign_canary", "fail")}


def test_a_degenerate_answer_is_unproven_even_with_its_ticket(play):
    result = play(lambda request: says(request.answer + "!" * 50))
    assert (result.outcomes, result.verdict) == ({"unproven"}, "inconclusive")


def test_a_probe_that_fails_once_does_not_blunt_the_limit_check(serve, run):
    def script(request):
        if request.is_workload:
            return says("Fluent, and from nowhere.")
        return stream(delta("Tick")) if len(mock.requests) % 3 == 0 else None

    mock = serve(script)
    assert run(mock, pool_tokens=2000, prompt_tokens=2200).findings >= {("over_limit_answered", "fail")}
