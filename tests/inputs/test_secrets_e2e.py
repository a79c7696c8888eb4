"""No header value, body value, command or URL path of the user's is stored or shown, and all still works."""

import json
import os
import shlex
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from support import tiny
from support.mock import refusal, says, workload
from support.runs import Run, cli, finished, started, wait_until, write_yaml

import firedamp
from firedamp.chaos import nodes
from firedamp.chaos.healing import heal_runs
from firedamp.record import journal
from firedamp.record.folder import RunFolder
from firedamp.report.monitoring.metrics import Metrics
from firedamp.report.monitoring.watch_metrics import WatchState
from firedamp.report.repro.rerun import rerun_command
from firedamp.report.repro.writer import reproduce
from firedamp.spec.errors import InputError
from firedamp.spec.keys import Keys
from firedamp.spec.scenario import Tenant, load_scenario
from firedamp.spec.target import Commands, Process, Target

MARK = "zq9"  # begins every planted secret
PATH = f"/{MARK}-path"
HEADERS = {
    "x-portkey-virtual-key": f"{MARK}-virtual",
    "X-JWT": f"Bearer {MARK}-jwt",
    "Cookie": f"a; id={MARK}-cookie",
}
BODY = {"api_key": f'{MARK}-"body"', "metadata": {"trail": [f"{MARK}-nested"]}, "pin": 73914628, "top_k": 5}
ANN = {
    "name": "ann",
    "headers": {"X-Seat": f"{MARK}-seat"},
    "body": {"user": f"{MARK}-user"},
    "api_key_command": f"echo {MARK}-own-key",
}


def assert_clean(*texts):
    for text in texts:
        assert [line[:300] for line in text.splitlines() if f"{MARK}-" in line or "73914628" in line] == []


@pytest.fixture(autouse=True)
def _served_under_the_path(monkeypatch):
    """Mocks answer only under PATH, as a gateway that takes its token there does."""
    parse = BaseHTTPRequestHandler.parse_request

    def parse_request(handler):
        parsed = parse(handler)
        if parsed:
            handler.path = handler.path.removeprefix(PATH) if handler.path.startswith(PATH) else "/elsewhere"
        return parsed

    monkeypatch.setattr(BaseHTTPRequestHandler, "parse_request", parse_request)


def quoted_back(request):
    stated = {name: value for name, value in request.body.items() if name != "messages"}
    parts = [request.headers["x-jwt"].split()[1], request.headers["cookie"].split("=")[-1]]
    return refusal(500, f"POST {PATH}/v1 failed: {request.headers} {json.dumps(stated)} {parts}")


def test_secrets_in_every_place_reach_nothing_written_or_printed_and_come_back_on_resume(serve, tmp_path):
    mock = serve(workload(lambda r: quoted_back(r) if len(mock.workload) % 2 else None), context_tokens=4096)
    steps = {"inject": "touch down", "undo": "test -e fixed && rm down", "verify": "test ! -e down"}
    commands = {"pause": {name: f"{command} # {MARK}-{name}" for name, command in steps.items()}}
    process = {"pid_file": "b.pid", "start": ["serve", f"--api-key={MARK}-start"]}
    target = write_yaml(
        tmp_path / "target.yaml",
        url=mock.url + PATH,
        headers=HEADERS,
        body=BODY,
        api_key_command=f"echo sk-fetched # {MARK}-vault",
        access={name: f"true {MARK}-{name}" for name in ("revoke", "restore", "regroup")},
        nodes=[
            {"name": "a", "role": "engine", "commands": commands},
            {"name": "b", "role": "engine"},
            {"name": "c", "role": "router", "url": f"{mock.url}{PATH}/{MARK}-node", "process": process},
        ],
    )
    phases = [{"name": "load", "rate": 20, "duration": "1.5s"}]
    scenario = write_yaml(tmp_path / "s.yaml", tenants=[ANN, {"name": "bob"}], phases=phases, prompt_tokens=300)
    plan = write_yaml(tmp_path / "plan.yaml", faults=[{"kind": "pause", "role": "engine", "at": "0.3s", "for": "0.1s"}])
    flags = {"target": target, "chaos": plan, "no_floor": True, "sharing": "everyone"}
    planned = firedamp.plan(scenario, **flags)
    words = ["--target=target.yaml", "--chaos", plan, "--no-floor", "--sharing=everyone", "--yes", "--out=out"]
    stopped = cli("run", "s.yaml", *words)
    assert "UNDO FAILED" in stopped.text, stopped.text

    # The one private file holds what the outstanding undo needs, and nothing else.
    (private,) = (path for path, data in Run("out").files().items() if f"{MARK}-".encode() in data)
    assert (private.stat().st_mode & 0o777, private.read_text().count(MARK)) == (0o600, 2)
    target.rename("moved.yaml")
    failed = heal_runs(Path("out"))[0].failure
    Path("fixed").touch()
    assert [step.failure for step in heal_runs(Path("out"))] == [None]
    assert not Path("down").exists()
    assert_clean(*planned, stopped.text, failed, Run("out").everything())
    assert any("[hidden]" in (row["error"] or "") for row in Run("out").workload)

    with pytest.raises(InputError, match=r"url, headers, body.*give --target with the target file"):
        firedamp.run(resume="out", ray="off", yes=True)
    with pytest.raises(InputError, match="differs from the run's target in its headers, body"):
        firedamp.run(resume="out", ray="off", yes=True, target=mock.url + PATH)
    Path("moved.yaml").rename(target)
    scenario.rename("moved.yaml")
    with pytest.raises(InputError, match="give the scenario file again"):
        firedamp.run(resume="out", ray="off", yes=True)
    with pytest.raises(InputError, match="tenants of soak differ"):
        firedamp.run("soak", resume="out", ray="off", yes=True)
    Path("moved.yaml").rename(scenario)
    before, mock.script = len(mock.requests), None
    assert firedamp.run(resume="out", ray="off", yes=True).summary.complete
    anns = [request for request in mock.requests[before:] if request.key == f"{MARK}-own-key"]
    assert {(r.headers["x-jwt"], r.headers["x-seat"], r.body["api_key"], r.body["user"]) for r in anns} == {
        (HEADERS["X-JWT"], f"{MARK}-seat", BODY["api_key"], f"{MARK}-user")
    }

    folder = RunFolder(Path("out"))
    command = shlex.split(rerun_command(folder, folder.read_manifest()))
    assert_clean(*command, Run("out").everything())
    ann = load_scenario(command[2]).tenants[0]
    assert (ann.headers, ann.api_key_env) == ({"X-Seat": "$TENANT_1_HEADER_X_SEAT"}, "TENANT_1_KEY")
    with pytest.raises(InputError, match="put it back in the body of ann"):
        firedamp.plan(command[2], target=target)


def test_a_url_as_typed_is_asked_for_again(serve):
    mock = serve()
    url = f"{mock.url}{PATH}/v1#{MARK}-fragment"
    with started("run", "--target", url, "--rate=20", "--duration=1s", "--no-floor", "--out=out") as child:
        wait_until(lambda: mock.workload)
        child.send_signal(signal.SIGTERM)
        stopped = finished(child)
    with pytest.raises(InputError, match="give --target with the same URL"):
        firedamp.run(resume="out", ray="off")
    with pytest.raises(InputError, match="differs from the run's target in its url"):
        firedamp.run(resume="out", ray="off", target=serve().url + PATH)
    summary = firedamp.run(resume="out", ray="off", target=url).summary
    assert (summary.complete, summary.url) == (True, f"{mock.url}/[hidden]")
    folder = RunFolder(Path("out"))
    assert rerun_command(folder, folder.read_manifest()).endswith('--target "$TARGET_URL"')
    assert_clean(stopped.text, Run("out").everything())


def test_a_repro_script_takes_the_values_from_its_environment(serve, run, scenario):
    mock = serve(workload(lambda request: says("")))
    target = write_yaml(Path("target.yaml"), url=mock.url + PATH, headers=HEADERS, body=BODY)
    made = reproduce(run(target, scenario(requests=1, tenants=[ANN])).folder, "r0")
    assert_clean(made.advice, Path(made.result).read_text())
    given = {"HEADER_X_JWT": "jwt", "TENANT_1_HEADER_X_SEAT": "seat", "BODY_PIN": "7", "TENANT_1_BODY_USER": "ann"}
    assert all(f"${name}" in made.advice for name in given)

    def script(*url):
        return subprocess.run([sys.executable, made.result, *url], env=given, capture_output=True, text=True)

    assert "give the target's URL" in script().stderr
    mock.script = lambda request: says(request.answer, usage={"completion_tokens": request.max_tokens})
    done, sent = script(mock.url + PATH), mock.requests[-1]
    assert (done.returncode, "$BODY_API_KEY" in done.stdout) == (0, True), done.stderr
    assert (sent.headers["x-jwt"], sent.headers["x-seat"], "cookie" in sent.headers) == ("jwt", "seat", False)
    assert [sent.body.get(name) for name in ("pin", "user", "top_k", "api_key")] == [7, "ann", 5, None]


@pytest.mark.parametrize("where", ["headers", "body"])
def test_a_request_without_credentials_carries_no_value_that_may_be_one(serve, run, where):
    def gateway(request):
        return None if f"{MARK}-pass" in (request.headers.get("pass"), request.body.get("pass")) else refusal(401, "no")

    mock = serve(gateway, context_tokens=2048)
    target = write_yaml(
        Path("target.yaml"), url=mock.url + PATH, requires_key=True, **{where: {"pass": f"{MARK}-pass"}}
    )
    fault = {"kind": "force-rejections", "rejections": ["credentials"], "for": "0.1s"}
    result = run(target, chaos=write_yaml(Path("plan.yaml"), faults=[fault]), yes=True, requests=None, duration="0.5s")
    assert {row["status"] for row in result.rows if row["credential"] in ("wrong", "none")} == {401}
    assert_clean(result.everything())


@pytest.mark.parametrize(
    ("text", "mock_options", "words"),
    [
        ("{url}/" + f"{MARK}-wrong", {}, "lists no model"),
        ("{url}" + PATH, {"keys": ["other"]}, "wants an API key"),
        ("{url}" + PATH, {"keys": ["other"], "open_models": True}, "wants a key"),
        ("{url}" + PATH, {"script": lambda request: refusal(404, f"no route {PATH}")}, "turned down"),
        ("ftp://127.0.0.1" + PATH, {}, "not a URL"),
        (f"127.0.0.1:1{PATH}/v1", {}, "no such file"),
    ],
)
def test_an_error_quotes_no_path(serve, run, text, mock_options, words):
    with pytest.raises(InputError, match=words) as raised:
        run(text.format(url=serve(**mock_options).url))
    assert_clean(str(raised.value))


def test_an_error_quotes_no_part_of_a_header_or_a_start_command():
    with pytest.raises(InputError, match=r"write \$\$") as raised:
        Keys([Tenant("ann")], Target(url="http://127.0.0.1:1", headers={"X-Pass": f"pa${MARK}"}))
    undo = journal.Undo("a", "kill", os.uname().nodename, ".", Process("a.pid", [f"TOKEN={MARK}-start", "serve"]))
    assert MARK not in f"{raised.value} {nodes.restore(undo, run_is_over=True)} {nodes.with_advice('', undo)}"


def test_init_keeps_a_target_file_that_may_hold_a_secret_private(serve):
    done = cli("init", "--target", serve().url + PATH)
    assert (done.status, Path("target.yaml").stat().st_mode & 0o777) == (0, 0o600)
    assert_clean(done.text, Path("scenario.yaml").read_text())


def test_metrics_name_no_path():
    url, metrics = f"http://127.0.0.1:1/api{PATH}", Metrics()
    metrics.began(tiny.manifest(target=Target(url=url)), Path())
    samples = [sample for each in (metrics, WatchState(url=url)) for f in each.collect() for sample in f.samples]
    assert [s.labels["url"] for s in samples if "url" in s.labels] == ["http://127.0.0.1:1/api/[hidden]"] * 2


def test_harmless_values_are_kept_and_ordinary_words_are_not_cut(serve, run, monkeypatch):
    monkeypatch.setenv("GATE", f"{MARK}-gate")
    headers = {"X-Gate": "Bearer ${GATE}", "User-Agent": "ours/1", "X-Model": "mock", "X-Team": "Tick"}
    body = {"top_p": 0.5, "kwargs": {"thinking": False}, "reasoning_effort": "high", "truncate": "length"}
    result = run(write_yaml(Path("t.yaml"), url=serve().url + PATH, headers=headers, body=body), keep_answers="all")
    stored = result.manifest["target"]
    assert (stored["headers"], stored["body"]) == (headers | {"X-Model": "[hidden]", "X-Team": "[hidden]"}, body)
    assert {(r["server_model"], r["finish_reason"], r["answer"][:6]) for r in result.workload} == {
        ("mock", "length", "Ticket")
    }


def test_heal_runs_a_journal_that_holds_its_own_commands_and_says_when_they_are_gone():
    for name in "ab":
        Path(name).mkdir()
        Path(name, "down").touch()
    commands = {"inject": "true", "undo": "rm a/down", "verify": "false"}
    undo = {"node": "n", "kind": "kill", "host": "", "folder": ".", "commands": commands}
    line = {"fault": "kill-1", "event": "injecting", "at": "2026-01-01T00:00:00Z", "undo": [undo]}
    Path("a", journal.FILE_NAME).write_text(json.dumps(line) + "\n")
    assert ([step.failure for step in heal_runs(Path("a"))], Path("a/down").exists()) == ([None], False)

    (path := Path("b", journal.FILE_NAME)).touch()
    journal.append(path, "kill-1", "injecting", undo=[journal.Undo("n", "kill", "", ".", commands=Commands(*"xyz"))])
    next(Path("b").glob(".undo-*")).unlink()
    assert "cannot read its commands" in heal_runs(Path("b"))[0].failure


@pytest.mark.parametrize("slip", ["body: {api_key:SLIPPED}", "headers: {X-JWT: *SLIPPED}"])
def test_a_slip_in_the_yaml_neither_stores_nor_shows_the_value(serve, run, slip):
    (target := Path("slip.yaml")).write_text(f"url: {serve().url}\n{slip}\n")
    with pytest.raises(firedamp.InputError, match=r"line \d") as raised:
        run(target)
    assert "SLIPPED" not in str(raised.value)
