"""The traffic, as the server sees it."""

from collections import Counter

import pytest
from support.mock import DONE, delta, stream
from support.runs import Run, cli


@pytest.mark.parametrize("tokens", [300, 1000, 17_000, 131_072, 1_100_000])
def test_prompt_lengths_are_within_a_hundredth(serve, run, tokens):
    mock = serve(context_tokens=2_000_000)
    result = run(mock, prompt_tokens=tokens, requests=2 if tokens > 100_000 else 16)
    assert result.outcomes == {"useful"}
    assert all(request.prompt_tokens == pytest.approx(tokens, rel=0.01) for request in mock.workload)
    assert not result.summary["accuracy"]["prompt_tokens_estimated"]
    assert result.summary["accuracy"]["worst_prompt_error"] <= 0.01


def test_a_length_relative_to_the_context(serve, run):
    mock = serve(context_tokens=10_000)
    run(mock, prompt_tokens="90% of context")
    assert [request.prompt_tokens for request in mock.workload] == pytest.approx([9000] * 4, rel=0.01)


def test_tenants_have_their_weights_and_keys(serve, run, scenario, keys):
    tenants = [{"name": "big", "weight": 3, "api_key_env": "KEY_A"}, {"name": "small", "api_key_env": "KEY_B"}]
    mock = serve(keys=list(keys.values()))
    result = run(mock, scenario(requests=200, tenants=tenants))
    key_of = {"big": keys["KEY_A"], "small": keys["KEY_B"]}
    assert {r.id: r.key for r in mock.requests} == {row["request_id"]: key_of[row["tenant"]] for row in result.rows}
    assert 130 <= Counter(request.key for request in mock.workload)[keys["KEY_A"]] <= 170


@pytest.mark.parametrize(("names", "tenants"), [([], 4), (["KEY_A"], 4), (["KEY_A", "KEY_B"], 2)])
def test_tenants_with_no_scenario(serve, run, keys, names, tenants):
    mock = serve()
    result = run(mock, api_key_env=names, requests=40)
    assert len({row["tenant"] for row in result.workload}) == tenants
    assert {request.key for request in mock.workload} == ({keys[name] for name in names} or {None})
    assert all(request.body["stream"] and request.body["temperature"] == 0 for request in mock.workload)


def test_no_usage_gives_an_estimate_and_says_so(serve):
    mock = serve(usage=False)
    output = cli("run", "--target", mock.url, "--requests", 4, "--prompt-tokens", 5000, "--no-floor", "--out", "out")
    assert output.status == 0
    assert "estimate" in output.stdout
    assert Run("out").summary["accuracy"]["prompt_tokens_estimated"]
    assert [request.prompt_tokens for request in mock.workload] == pytest.approx([5000] * 4, rel=0.35)


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({"honours": ["min_tokens"]}, {"min_tokens"}),
        ({"honours": ["ignore_eos"]}, {"ignore_eos"}),
        ({"rejects": ["min_tokens"]}, {"ignore_eos"}),
        ({"honours": []}, set()),
        ({"rejects": ["min_tokens", "ignore_eos"]}, set()),
    ],
)
def test_output_lengths(serve, run, options, sent):
    mock = serve(**options)
    result = run(mock, output_tokens=200)
    assert (result.verdict, result.outcomes) == ("pass", {"useful"})
    assert all(request.body.keys() & {"min_tokens", "ignore_eos"} == sent for request in mock.workload)
    accuracy, written = result.summary["accuracy"], sum(request.output_tokens for request in mock.workload) / 4
    assert (accuracy["mean_output_tokens_asked"], accuracy["mean_output_tokens_achieved"]) == (200, written)
    assert (written == 200) == bool(sent)


@pytest.mark.parametrize(("share", "streamed"), [("0%", {False}), ("50%", {False, True}), ("100%", {True})])
def test_streamed_and_not(serve, run, scenario, share, streamed):
    mock = serve()
    result = run(mock, scenario(requests=20, stream_share=share))
    assert {request.body["stream"] for request in mock.workload} == streamed
    assert result.outcomes == {"useful"}
    assert all(row["server_output_tokens"] == 64 for row in result.workload)


def test_needles_are_asked_for_and_found(serve, run, scenario):
    summary = run(serve(), scenario(needle_share="100%", prompt_tokens=2000)).summary
    assert (summary["needles_asked"], summary["needles_found"]) == (4, 4)


@pytest.mark.parametrize(("tokens", "warned"), [(31, True), (32, False)])
def test_short_outputs_are_warned_of(serve, tokens, warned):
    output = cli("run", "--target", serve().url, "--requests", 4, "--output-tokens", tokens, "--no-floor")
    assert output.status == 0
    assert ("Warning" in output.stderr and "32" in output.stderr) == warned


def test_flags_override_the_scenario(serve, scenario):
    mock = serve(models=["one", "two"], prefill_s_per_token=2e-5)
    phase = {"name": "load", "duration": "1h", "rate": 50, "prompt_tokens": 5000, "output_tokens": 500}
    flags = ["--requests", 6, "--concurrency", 1, "--prompt-tokens", 700, "--output-tokens", 40, "--model", "two"]
    flags += ["--sharing", "user", "--seed", 5, "--context-tokens", 9000, "--pool-tokens", 8000, "--no-floor"]
    assert cli("run", scenario(phases=[phase]), "--target", f"{mock.url}/v1", *flags, "--out", "out").status == 0
    assert [(request.body["model"], request.body["max_tokens"]) for request in mock.workload] == [("two", 40)] * 6
    assert [request.prompt_tokens for request in mock.workload] == pytest.approx([700] * 6, rel=0.01)
    assert mock.workload[-1].at - mock.workload[0].at >= 5 * 690 * mock.prefill_s_per_token
    manifest = Run("out").manifest
    assert (manifest["seed"], manifest["scenario"]["sharing"]) == (5, "user")
    assert manifest["scenario"]["phases"][0]["concurrency"] == 1
    assert (manifest["target"]["context_tokens"], manifest["target"]["pool_tokens"]) == (9000, 8000)


def test_duration_and_rate_scale_the_phases(serve, run, scenario):
    phases = [{"name": "a", "duration": "1h", "concurrency": 2}, {"name": "b", "duration": "3h", "concurrency": 2}]
    result = run(serve(), scenario(phases=phases), duration="1s", rate=20)
    assert Counter(row["phase"] for row in result.workload) == {"a": 5, "b": 15}


def test_one_long_answer_does_not_prove_a_padding_field(serve, run):
    def script(request):
        first = sum("min_tokens" in each.body for each in mock.requests) == 1 and "min_tokens" in request.body
        return stream(delta(request.answer), delta(finish="length"), DONE) if first else None

    mock = serve(script, honours=("ignore_eos",))
    result = run(mock)
    assert (result.manifest["padding"], result.findings) == (["ignore_eos"], set())
