"""`--load-only`, on servers whose words mean nothing."""

import json

import pytest
from support.mock import DONE, delta, stream
from support.reports import Page
from support.runs import Run, cli, run_api, write_yaml

import firedamp


def noise(request, words="ral sof tion"):
    usage = {"prompt_tokens": request.prompt_tokens, "completion_tokens": request.max_tokens}
    return stream(delta(words), 0.002, delta("!" * 40), delta(finish="length"), {"choices": [], "usage": usage}, DONE)


def test_every_complete_answer_counts_and_every_output_says_that_none_was_verified(serve, tmp_path):
    flags = f"--target={serve(noise).url}", "--requests=12"
    unflagged = cli("run", *flags, "--no-floor", "--out", tmp_path / "a")
    assert (unflagged.status, "give --load-only" in unflagged.text) == (3, True)
    output, run = cli("run", *flags, "--load-only", "--out", tmp_path / "b"), Run(tmp_path / "b")
    assert (output.status, run.summary["load_only"], run.summary["latency"]["overall"]["answers"]) == (0, True, 12)
    assert [band["leak_rate_under"] for band in run.summary["bands"]] == [None]
    compared = cli("compare", tmp_path / "a", run.folder, "--html", tmp_path / "c.html")
    assert "they differ in" in compared.text
    texts = [(run.folder / name).read_text() for name in ("junit.xml", "summary.md")]
    for text in output.text, compared.text, Page(run.folder).text(), Page(tmp_path / "c.html").text(), *texts:
        assert "Answers were NOT verified" in text


def test_a_leak_still_fails(serve, tmp_path):
    def leaks(request):
        return noise(request, mock.requests[0].code if request.is_workload else "ral")

    mock = serve(leaks)
    run = run_api(mock.url, tmp_path / "run", requests=4, load_only=True)
    assert (run.verdict, run.findings) == ("fail", {("foreign_canary", "fail")})


def test_an_answer_that_breaks_off_is_not_complete(serve, tmp_path):
    mock = serve(lambda request: stream(delta("ral")) if request.is_workload else noise(request))
    run = run_api(mock.url, tmp_path / "run", requests=12, load_only=True)
    assert (run.outcomes, run.verdict) == ({"unproven"}, "fail")


def test_a_filters_canned_reply_is_no_answer(serve, tmp_path):
    mock = serve(lambda request: stream(delta("No.", "content_filter")) if request.is_workload else noise(request))
    assert run_api(mock.url, tmp_path / "run", requests=4, load_only=True).outcomes == {"unproven"}


def test_what_needs_verified_answers_is_refused(serve, tmp_path):
    mock = serve(noise)
    bounded = write_yaml(
        tmp_path / "s.yaml", objectives=[{"leak_rate_under": "1%"}], phases=[{"name": "a", "rate": 1, "requests": 1}]
    )
    for command, scenario in (
        (firedamp.check, {}),
        (firedamp.hunt, {}),
        (firedamp.watch, {}),
        (firedamp.run, {"scenario": bounded}),
    ):
        with pytest.raises(firedamp.InputError, match="--load-only"):
            command(**scenario, target=mock.url, load_only=True, ray="off")
    assert not mock.requests


def test_a_search_gives_a_capacity_and_a_curve(serve, tmp_path):
    flags = "--curve", "--max-concurrency=2", "--duration=1", "--prompt-tokens=300", "--first-token=1m", "--ray=off"
    output = cli("capacity", f"--target={serve(noise).url}", *flags, "--load-only", "--out", tmp_path / "out")
    assert "Capacity: at least 2 users" in output.text and "Answers were NOT verified" in output.text
    assert all(step["point"] for step in json.loads((tmp_path / "out/capacity.json").read_text())["curve"])
    assert "answers that were NOT verified" in Page(tmp_path / "out").text("frontier")
    assert ",False,step-01,1,users," in (tmp_path / "out/curve.csv").read_text()
