"""What a run may cost the tester: the bytes of a reply, and open files."""

import gzip
import resource

import pytest
from support.mock import Reply, delta, event, says, workload
from support.runs import Run, cli, write_yaml

ENDLESS = {
    "lines": lambda opening: Reply([opening, b"x\n" * 2**17]),
    "one line": lambda opening: Reply([opening, b"x" * 2**21]),
    "comments": lambda opening: Reply([opening, b": ping\n\n" * 2**16]),
    "an error": lambda opening: Reply([b'{"error": "', opening, b"x" * 2**21], 500),
    "compressed": lambda opening: Reply([gzip.compress(opening + b"x" * 2**23)], 200, {"Content-Encoding": "gzip"}),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_reply_far_over_its_budget_is_cut_and_its_marks_are_found(play, name):
    codes = []

    def script(request):
        codes.append(request.code)
        return ENDLESS[name](event(delta(codes[0])))

    result = play(script, output_tokens=32, concurrency=1, requests=2)
    assert [row["ending"] for row in result.workload] == ["cut"] * 2
    assert [mark["text"] for mark in result.workload[1]["marks"]] == codes[:1]


def test_the_limits_follow_the_body_fields_of_the_target(serve, run, tmp_path):
    mock = serve(workload(lambda request: says(request.answer, logprobs="x" * 1_200_000)))
    target = write_yaml(tmp_path / "target.yaml", url=mock.url, body={"logprobs": True, "top_logprobs": 20})
    assert run(target, output_tokens=256).outcomes == {"useful"}


def under(files, mock, *flags):
    def lower_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))

    small = "--no-floor", "--prompt-tokens", 300, "--out", "run"
    return cli("run", "--target", mock.url, *small, *flags, preexec_fn=lower_limit)


@pytest.mark.parametrize(("files", "workers"), [(176, 1), (200, 3)])
def test_an_open_loop_that_piles_up_leaves_the_run_its_own_files(serve, files, workers):
    mock = serve(workload(lambda request: says(request.answer, after_s=1.2)))
    output = under(files, mock, "--rate", 600, "--requests", 200, "--workers", workers)
    result = Run("run")
    assert (output.status, result.summary["complete"]) == (3, True), output.text
    assert {row["request_id"] for row in result.workload if row["outcome"] == "useful"} == {r.id for r in mock.workload}
    unsent = [row["error"] for row in result.workload if row["outcome"] == "unsent"]
    assert len(unsent) == 200 - len(mock.workload) > 0
    assert all(f"{files} open files" in error and "ulimit -n" in error for error in unsent)


@pytest.mark.parametrize(("files", "concurrency", "workers"), [(1024, 2000, 1), (256, 400, 4)])
def test_more_requests_than_files_are_refused_before_any_is_sent(serve, tmp_path, files, concurrency, workers):
    mock = serve()
    output = under(files, mock, "--concurrency", concurrency, "--requests", concurrency, "--workers", workers)
    assert (output.status, mock.requests, (tmp_path / "run").exists()) == (2, [], False), output.text
    assert f"limit of {files:,} open files" in output.stderr
    assert "ulimit -n" in output.stderr
