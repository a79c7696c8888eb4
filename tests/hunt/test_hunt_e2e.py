"""Hunts on a server that shares nothing with the lab, and whose faults come from public reports."""

import contextlib
import json
import signal
import threading
import time

import pytest
from support.hunts import findings, hunt, script
from support.mock import SILENCE, stream
from support.runs import Run, cli, finished, run_api, started, wait_until, write_yaml
from support.scribe import Scribe

import firedamp


@pytest.fixture
def scribe():
    with contextlib.ExitStack() as stack:
        yield lambda *quirks: stack.enter_context(contextlib.closing(Scribe(*quirks, context=4096)))


def test_a_leak_is_shrunk_to_a_script_a_report_and_a_regression(scribe, tmp_path, keys):
    run = hunt(defective := scribe("stale-slot"), tmp_path / "hunt", api_key_env=list(keys), per_finding=15)
    (found,) = findings(run)
    assert (run.verdict, found["symptom"], "overlap" in found["needs"]) == ("fail", "foreign_canary", True)
    assert len(found["episode"]["events"]) < found["first_events"]
    assert found["rates"]["one_at_a_time"]["hits"] == 0 < found["rates"]["played"]["hits"]

    fixed = scribe()
    shown = script(run.folder / "finding-1.py", defective.url)
    assert (shown.returncode, "from another prompt" in shown.stdout) == (1, True), shown
    assert script(run.folder / "finding-1.py", fixed.url).returncode == 0
    assert script(run.folder / "finding-1.py", "http://127.0.0.1:1").returncode == 2

    report = (run.folder / "finding-1.md").read_text()
    assert [
        each for each in ("Context: 4,096 tokens", "at 95%", "## Expected", "## Received") if each not in report
    ] == []
    assert [each for each in ("127.0.0.1", "tenant-", *keys.values()) if each in report] == []
    assert not any(key in run.everything() for key in keys.values())
    assert "Finding 1" in (run.folder / "report.html").read_text()

    regression = run.folder / "finding-1.yaml"
    assert ("foreign_canary", "fail") in run_api(defective.url, tmp_path / "a", regression, no_floor=True).findings
    again = run_api(fixed.url, tmp_path / "b", regression, no_floor=True)
    assert again.verdict == "pass"
    assert len({row["episode"] for row in again.rows if row["sent_by"] == "episode"}) == 2 * found["episode"].get(
        "plays", 20
    )


def test_a_wrong_answer_that_needs_only_a_cache_hit_is_told_from_the_model_by_the_second_control(scribe, tmp_path):
    sharing = {"prefix": "p", "prompt_tokens": 900}
    events = [{"send": "a", "request": sharing}, {"send": "b", "after": "a", "stage": "ended", "request": sharing}]
    scenario = write_yaml(tmp_path / "hit.yaml", episode={"prefixes": {"p": 500}, "events": events})
    run = run_api(scribe("hit-blank").url, tmp_path / "run", scenario, no_floor=True)
    assert "8 of 8 replays of an episode had a" in run.finding("episode_fault")["message"]
    assert "0 of 8 with nothing shared either" in run.finding("episode_fault")["message"]
    assert firedamp.rejudge(run.folder).verdict == "fail"


def test_a_finding_of_a_plain_run_is_shrunk_from_the_traffic_around_it(scribe, run, tmp_path):
    loaded = run(
        defective := scribe("token-zero"), requests=24, concurrency=12, prompt_tokens=1500, max_total_tokens="1M"
    )
    request = loaded.finding("recall_lost")["requests"][0]
    with started("repro", loaded.folder, request, "--shrink", "--ray=off", "--out=shrunk") as child:
        printed = child.communicate()
    assert child.returncode == 0, printed
    (found,) = findings(Run("shrunk"))
    assert (found["symptom"], "overlap" in found["needs"]) == ("garbled_answer", True)
    assert len(found["episode"]["events"]) <= 10 < found["first_events"]
    assert script("shrunk/finding-1.py", defective.url).returncode == 1


def test_the_finding_of_a_live_run_is_not_played_again_on_that_target(scribe, run):
    defective = scribe("stale-slot")
    leaking = run(defective, requests=24, live=True)
    request, sent = leaking.finding("foreign_canary")["requests"][0], len(defective.asks)
    for target in None, defective.url:
        with pytest.raises(firedamp.InputError, match="the target is live"):
            firedamp.shrink(leaking.folder, request, target=target, ray="off")
    assert len(defective.asks) == sent


def test_a_stopped_hunt_carries_on_and_a_healthy_target_passes(scribe, tmp_path):
    def episodes():
        with contextlib.suppress(FileNotFoundError):
            return json.loads((tmp_path / "hunt/run.json").read_text())["hunt"]["episodes"]

    with started(
        "hunt", f"--target={scribe().url}", "--duration=12s", "--ray=off", "--no-floor", "--out=hunt"
    ) as child:
        wait_until(episodes)
        child.send_signal(signal.SIGINT)
        stopped, before = finished(child), episodes()
    assert (stopped.status, "carry on with `firedamp hunt --resume`" in stopped.text) == (3, True)
    assert "carry it on with `firedamp hunt --resume`" in cli("run", "--resume=hunt").text
    resumed, run = cli("hunt", "--resume=hunt", "--ray=off"), Run(tmp_path / "hunt")
    assert (resumed.status, findings(run)) == (0, []), resumed.text
    assert episodes() > before
    assert 12 <= run.manifest["hunt"]["spent_s"] < 24
    assert len({row["number"] for row in run.rows}) == len(run.rows)
    assert "a cancel in decode" in resumed.text
    assert "a preemption" in run.not_covered


def test_a_wedged_target_ends_the_hunt_with_what_was_found(serve, tmp_path):
    def script(request):
        wedged.extend(["by log-probabilities"] * ("logprobs" in request.body))
        return stream(SILENCE) if wedged else None

    wedged = []
    target = write_yaml(tmp_path / "target.yaml", url=serve(script).url, recover_within="1s")
    run = hunt(target, tmp_path / "hunt", deadline="2s")
    assert {("hang", "fail"), ("no_recovery", "fail")} <= run.findings
    assert run.manifest["stopped"] == "the target did not recover"
    assert (run.folder / findings(run)[0]["files"][0]).exists()


def test_a_queue_that_the_episode_made_itself_is_no_hang(serve, tmp_path):
    def one_at_a_time(request):
        with turn:
            time.sleep(0.1)

    turn, events = threading.Lock(), [{"send": f"q{at}"} for at in range(20)]
    scenario = write_yaml(tmp_path / "burst.yaml", answers="echo", episode={"events": events, "plays": 1})
    run = run_api(serve(one_at_a_time).url, tmp_path / "run", scenario, no_floor=True, deadline="1.5s")
    assert max(row["total_s"] for row in run.rows) > 1.5
    assert (run.verdict, run.findings) == ("pass", set())


def test_the_token_budget_holds(scribe, tmp_path):
    server = scribe()
    run = hunt(server, tmp_path / "hunt", max_total_tokens=60_000)
    assert run.verdict == "inconclusive"
    assert 30_000 < sum(len(m["content"].split()) for _, ask in server.asks for m in ask["messages"]) <= 60_000


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"live": True}, "the target is live"),
        ({"chaos": "saturate-kv"}, "are made of traffic, as episodes are"),
        ({"rate": 5}, "hunt makes its own traffic"),
    ],
)
def test_it_is_refused_before_anything_is_sent(serve, tmp_path, flags, words):
    with pytest.raises(firedamp.InputError, match=words):
        hunt(mock := serve(), tmp_path / "hunt", **flags)
    assert mock.requests == []


@pytest.mark.parametrize(
    ("command", "episode", "words"),
    [
        (firedamp.capacity, {}, "only `firedamp run` plays"),
        (firedamp.run, {"fault": {"kind": "kill", "role": "decode"}}, "has the fault kill decode; give --chaos"),
        (firedamp.run, {"events": [{"send": "a", "request": {"api": "messages"}}]}, "messages"),
        (firedamp.run, {"events": [{"send": "a", "request": {"model": "other"}}]}, "the model 'other'"),
    ],
)
def test_an_episode_that_cannot_be_played_is_refused(serve, tmp_path, command, episode, words):
    scenario = write_yaml(tmp_path / "race.yaml", episode={"events": [{"send": "a"}]} | episode)
    with pytest.raises(firedamp.InputError, match=words):
        command(scenario, target=serve().url, ray="off", no_floor=True, out=tmp_path / "run")
