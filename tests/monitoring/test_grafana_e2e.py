"""`firedamp grafana push` and a run's annotations, against a mock of Grafana."""

import contextlib
import json
import socket
import sys
import threading
import time
from collections import Counter

import pytest
from support.grafana import TOKEN, Grafana
from support.mock import says, workload
from support.runs import cli, wait_until
from support.scraping import Scraping

import firedamp
from firedamp.record.summary import Finding
from firedamp.report.monitoring import dashboards
from firedamp.report.monitoring import grafana as client
from firedamp.report.monitoring.annotations import MOST_QUEUED, Annotator
from firedamp.runner.events import RunStatus

LOGIN_PAGE = "<html><form action='/login'>Sign in</form></html>"
UIDS = ["firedamp-game-day", "firedamp-on-call", "firedamp-soak"]


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("GRAFANA_TOKEN", TOKEN)
    monkeypatch.delenv("GRAFANA_URL", raising=False)


@pytest.fixture
def grafana():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Grafana(*arguments, **options))


@pytest.fixture
def hanging(grafana):
    """It answers nothing until the test is over."""
    released = threading.Event()
    yield grafana(instead=lambda _: released.wait(120) and None)
    released.set()


@pytest.fixture
def closed_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def push(url, **settings):
    return list(dashboards.push(client.Grafana(url, **settings), "firedamp"))


def annotating(url, user=None, close_within_s=60):
    """Makes an annotator whose limits allow for a busy machine."""
    return contextlib.closing(Annotator(client.Grafana(url, timeout_s=120), user or Scraping(), close_within_s))


def faults(*names):
    return RunStatus(Counter(), 0, list(names), {})


def leaking():
    codes = []

    def script(request):
        codes.append(request.code)
        return says(f"Dear Mrs Quill, {codes[0]}") if len(codes) == 3 else None

    return workload(script)


def test_the_command_is_safe_to_repeat(grafana, monkeypatch):
    server = grafana("/tools/grafana")
    first = cli("grafana", "push", "--url", server.url)
    monkeypatch.setenv("GRAFANA_URL", f"{server.url}/")
    second = cli("grafana", "push", "--docs-url=https://example.com/docs/")
    assert (first.status, first) == (0, second)
    assert (list(server.folders), list(server.dashboards)) == (["firedamp"], UIDS)
    assert f"Firedamp: on-call: {server.url}/d/firedamp-on-call\n" in first.stdout
    for saved in server.dashboards.values():
        assert saved["folderUid"] == "firedamp"
        assert saved["dashboard"]["links"][-1]["url"] == "https://example.com/docs/runbook.md"


def test_the_command_has_no_default_url_and_names_a_bad_token_without_showing_it(grafana, monkeypatch):
    monkeypatch.setenv("GRAFANA_TOKEN", "glsa_wrong")
    without, rejected = cli("grafana", "push"), cli("grafana", "push", "--url", grafana().url)
    assert (without.status, rejected.status) == (2, 2)
    assert "Missing option" in without.stderr
    assert "rejected the token in $GRAFANA_TOKEN" in rejected.stderr
    assert "glsa_wrong" not in rejected.text


def test_a_missing_folder_may_look_forbidden(grafana):
    push((server := grafana(hides_missing=True)).url)
    assert server.dashboards["firedamp-soak"]["dashboard"] == json.loads((dashboards.LIBRARY / "soak.json").read_text())


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((200, LOGIN_PAGE), "a login page"),
        ((200, LOGIN_PAGE, {"Content-Type": "application/xhtml+xml"}), "a login page"),
        ((200, {"login": "required"}), "a login page"),
        ((302, "", {"Location": "/login"}), "a redirect, which is not followed"),
        ((500, {"message": f"no such key: {TOKEN}"}), r"HTTP 500: no such key: \[token\]"),
        ((502, f"<html>{TOKEN}</html>"), "HTTP 502$"),
    ],
)
def test_an_answer_that_is_not_the_apis_is_no_success(grafana, answer, words):
    server = grafana(instead=lambda _: answer)
    with pytest.raises(firedamp.InputError, match=words) as raised:
        push(server.url)
    assert TOKEN not in str(raised.value)
    assert server.calls == [("GET", "/api/folders/firedamp")]


def test_other_troubles_are_named(grafana, closed_url, hanging):
    for url, words in (
        (grafana(editor=False).url, "needs the Editor role"),
        (grafana("/grafana").url.removesuffix("/grafana"), "with its sub-path"),
        (closed_url, "cannot be reached"),
    ):
        with pytest.raises(firedamp.InputError, match=words):
            push(url)
    with pytest.raises(firedamp.InputError, match="did not answer within"):
        push(hanging.url, timeout_s=0.1)


@pytest.mark.parametrize(
    ("url", "token", "words"),
    [
        ("", TOKEN, "give a URL"),
        ("127.0.0.1:{port}", TOKEN, "give a URL"),
        ("http://admin:hunter2@127.0.0.1:{port}", TOKEN, "no user name"),
        ("http://127.0.0.1:{port}/?auth_token=hunter2", TOKEN, "or query"),
        ("http://127.0.0.1:{port}/hunter2", "hunter2", "holds the token"),
        ("http://127.0.0.1:{port}", " ", r"set \$GRAFANA_TOKEN"),
        ("http://127.0.0.1:{port}", "hunter2\nmore", "one word"),
    ],
)
def test_bad_input_stops_a_run_before_anything_is_sent(grafana, serve, run, monkeypatch, url, token, words):
    monkeypatch.setenv("GRAFANA_TOKEN", token)
    server, mock = grafana(), serve()
    with pytest.raises(firedamp.InputError, match=words) as raised:
        run(mock, grafana=url.format(port=server.url.rpartition(":")[2]))
    assert "hunter2" not in str(raised.value)
    assert (server.calls, mock.paths) == ([], [])


def test_without_the_extra_the_error_says_how_to_install_it(grafana, monkeypatch):
    monkeypatch.setitem(sys.modules, "grafana_client.api", None)
    with pytest.raises(firedamp.InputError, match=r"pip install 'firedamp\[grafana\]'"):
        push(grafana().url)


def test_a_finding_is_annotated_once_with_no_text_of_an_answer(grafana, serve, run):
    server, began_ms = grafana("/grafana"), 1000 * time.time()
    result = run(serve(leaking()), concurrency=1, grafana=server.url)
    wait_until(lambda: server.annotations)
    (annotation,) = server.annotations
    request = result.finding("foreign_canary")["requests"][0]
    assert annotation["text"] == f"foreign_canary (fail), first in {request}. Run run-0."
    assert annotation["tags"] == ["firedamp", "finding", "foreign_canary", "fail"]
    assert began_ms <= annotation["time"] == annotation["timeEnd"] <= 1000 * time.time()
    assert "Mrs Quill" in result.everything()
    assert TOKEN not in result.everything()


def warning_of_a_whole_run(run, mock, url, **settings):
    with annotating(url, watcher := Scraping(), **settings) as annotator:
        result = run(mock, concurrency=1, watcher=annotator)
    assert (result.verdict, result.summary["complete"], len(result.workload)) == ("fail", True, 4)
    (warning,) = [line for line in watcher.said if "Grafana" in line]
    return warning


def test_a_grafana_in_trouble_costs_a_run_one_warning(grafana, closed_url, serve, run):
    for url, words in (
        (closed_url, "cannot be reached"),
        (grafana(instead=lambda _: (401, {"message": "Invalid API key"})).url, "rejected the token"),
        (grafana(instead=lambda _: (200, LOGIN_PAGE)).url, "a login page"),
    ):
        assert words in warning_of_a_whole_run(run, serve(leaking()), url)


def test_a_run_does_not_wait_for_a_grafana_that_hangs(hanging, serve, run):
    assert "is too slow" in warning_of_a_whole_run(run, serve(leaking()), hanging.url, close_within_s=0.1)
    assert hanging.annotations == []


def test_too_fast_is_annotated_once_recalibration_has_confirmed_it(grafana, serve, run):
    server, mock = grafana(), serve(workload(lambda _: says("Hm.")), prefill_s_per_token=1e-4)
    with annotating(server.url) as annotator:
        run(mock, requests=3, concurrency=1, prompt_tokens=3000, no_floor=False, watcher=annotator)
    assert [annotation["tags"][2:] for annotation in server.tagged("fail")] == [["too_fast", "fail"]]


def test_a_fault_shows_at_once_and_becomes_a_region_that_keeps_its_tags(grafana):
    server = grafana()
    with annotating(server.url) as annotator:
        annotator.pulse(faults("kill-prefill-1"))
        annotator.found(Finding("too_fast", "fail", 1, ["r1"], "It awaits recalibration."))
        wait_until(lambda: server.annotations and 1000 * time.time() > server.annotations[0]["time"] + 1)
        annotator.pulse(faults())
        wait_until(lambda: server.annotations[0]["timeEnd"] > server.annotations[0]["time"])
    assert [annotation["tags"] for annotation in server.annotations] == [["firedamp", "fault", "kill"]]


def test_a_fault_whose_start_was_refused_still_gets_its_region(grafana):
    server = grafana(instead=lambda _: len(server.calls) == 1 and (503, {"message": "restarting"}))
    with annotating(server.url) as annotator:
        annotator.pulse(faults("saturate-kv-1"))
        annotator.pulse(faults())
        wait_until(lambda: server.annotations)
    assert (server.calls, len(server.tagged("saturate-kv"))) == ([("POST", "/api/annotations")] * 2, 1)


def test_the_queue_is_bounded_and_the_user_is_told_once(hanging):
    annotator = Annotator(client.Grafana(hanging.url, timeout_s=120), watcher := Scraping(), close_within_s=0.1)
    for number in range(2 * MOST_QUEUED):
        annotator.pulse(faults(f"kill-decode-{number}"))
        annotator.update("load", 0, {}, 0, [])
    assert len(watcher.said) == 1
    annotator.close()
    assert watcher.said == [
        f"Warning: Grafana at {hanging.url} is too slow. Annotations may be missing; the run is not affected."
    ]
