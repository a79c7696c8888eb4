"""Whatever a server sends becomes a record, and whatever ends a run leaves a folder that can be judged."""

import signal

import pytest
from support.mock import DONE, RESET, SILENCE, Reply, delta, document, raw, refusal, says, stream, workload
from support.runs import Run, cli, finished, started, wait_until

import firedamp

JUNK = bytes(range(255, -1, -1)) * 8
OPENING = b"HTTP/1.1 200 OK\r\n"
NASTY = "\x1b]0;title\x07\x1b[2J[/bold][red]\x9b31m"

BROKEN = {
    "junk for a reply": raw(JUNK),
    "junk for a body": stream(JUNK),
    "junk for an error": document(JUNK, 500),
    "closed at once": raw(),
    "reset at once": raw(RESET),
    "reset in the stream": stream(delta("Tick"), 0.05, RESET),
    "bad chunk size": raw(OPENING, b"Transfer-Encoding: chunked\r\n\r\n", 0.05, b"zz\r\n"),
    "short body": raw(OPENING, b"Content-Length: 999\r\n\r\n{"),
    "false gzip": Reply([JUNK], headers={"Content-Encoding": "gzip"}),
    "huge header": raw(OPENING, b"X: " + b"x" * 200_000 + b"\r\n\r\n"),
    "huge document": document(b'{"choices": "' + b"x" * 40_000_000 + b'"}'),
    "deep document": document(b'{"usage":' * 50_000 + b"1" + b"}" * 50_000),
    "scalars": stream(b"data: null\n\ndata: 7\n\ndata: []\n\n", DONE),
    "wrong types": stream({"choices": 1}, {"choices": [None, {"delta": {"content": {}}}], "model": [], "id": 1}),
    "lone surrogates": stream(b'data: {"model": "\\ud800", "choices": [{"delta": {"content": "\\udc00"}}]}\n\n'),
    "html": Reply([b"<html>Bad gateway</html>"], 502),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_reply_is_a_record(play, name):
    result = play(lambda r: BROKEN[name] if r.id == "r2" else None, keep_answers="all")
    assert result.summary["complete"], result.missing
    assert result.row("r2")["outcome"] in ("refused", "unproven")
    assert [row["outcome"] for row in result.workload if row["request_id"] != "r2"] == ["useful"] * 3


@pytest.mark.parametrize("count", [-1, 2**63 - 1, 10**30, 1e308, "many"])
def test_absurd_usage_from_the_first_probe_on(serve, run, count):
    result = run(serve(lambda r: says(r.answer, usage={"prompt_tokens": count, "completion_tokens": count})))
    assert (result.verdict, result.outcomes) == ("pass", {"useful"})
    assert result.summary["accuracy"]["prompt_tokens_estimated"]


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(serve, play, status):
    elsewhere = serve()
    result = play(lambda r: Reply([], status, {"Location": f"{elsewhere.url}/v1/chat/completions"}))
    assert [(row["outcome"], row["status"]) for row in result.workload] == [("refused", status)] * 4
    assert not elsewhere.paths


def test_a_redirect_is_not_followed_in_discovery(serve, run):
    elsewhere = serve()
    moved = {path: Reply([], 307, {"Location": elsewhere.url + path}) for path in ("/v1/models", "/server_info")}
    with pytest.raises(firedamp.InputError, match="redirect"):
        run(serve(pages=moved))
    assert not elsewhere.paths


@pytest.mark.parametrize(("script", "status"), [(workload, 3), (lambda script: script, 2)], ids=["load", "probe"])
def test_escapes_and_markup_are_shown_as_text(serve, script, status):
    mock = serve(script(lambda r: refusal(400, NASTY)), models=[NASTY])
    output = cli("run", "--target", mock.url, "--requests", 4, "--no-floor")
    assert output.status == status
    assert "[/bold][red]" in output.text
    assert "Traceback" not in output.text
    assert not set("\x1b\x07\x9b") & set(output.text)


def test_an_interrupt_while_probing(serve):
    mock = serve(lambda r: raw(SILENCE))
    with started("run", "--target", mock.url, "--out", "out") as child:
        wait_until(lambda: mock.requests)
        child.send_signal(signal.SIGINT)
        output = finished(child)
    assert (output.status, Run("out").summary["complete"]) == (3, False)
    assert "Traceback" not in output.text
    assert not mock.workload


def test_report_after_the_run_was_killed(serve):
    mock = serve(workload(lambda r: stream(SILENCE) if int(r.id[1:]) >= 12 else None))

    def stored():
        try:
            outcomes = firedamp.rejudge("out").outcomes
        except firedamp.InputError:
            return False
        return (sum(outcomes.values()), outcomes["lost"]) == (len(mock.requests), 2)

    with started("run", "--target", mock.url, "--no-floor", "--concurrency", 2, "--out", "out") as child:
        wait_until(lambda: len(mock.workload) == 8)
        wait_until(stored)
        child.kill()
    result = Run("out")
    (result.folder / "summary.json").unlink()
    assert cli("report", "out").status == 3
    assert (result.verdict, result.summary["complete"]) == ("inconclusive", False)
    assert result.summary["outcomes"]["lost"] == 2
    assert result.summary["bands"][0]["outcomes"]["useful"] == 6


@pytest.mark.parametrize("rows", ["lost", "doubled"])
def test_a_folder_with_other_rows_than_were_written_does_not_pass(serve, run, rows):
    result = run(serve())
    part = result.parts[0]
    if rows == "lost":
        part.unlink()
    else:
        part.with_stem(f"{part.stem}0").write_bytes(part.read_bytes())
    summary = firedamp.rejudge(result.folder)
    assert (summary.verdict, summary.complete) == ("inconclusive", False)


def test_a_run_that_loses_its_reader_still_ends_with_its_verdict(serve):
    with started("run", "--target", serve().url, "--no-floor", "--requests", 4, "--out", "out") as child:
        child.stdout.close()
        child.stderr.close()
        assert child.wait(120) == 0
    assert Run("out").verdict == "pass"
