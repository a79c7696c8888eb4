"""Short searches. Each target misses by what it is sent and not by the clock, so a busy machine changes nothing."""

import json
import signal
import stat
from pathlib import Path

import pytest
from support.labs import journal_of, lab, rows_of
from support.mock import refusal, says, workload
from support.runs import Run, cli, finished, started, wait_until, write_yaml

import firedamp
import firedamp.commands.conclusion
from firedamp.record.search_folder import SearchFolder
from firedamp.record.unfinished import Unfinished

QUICK = {"ray": "off", "no_floor": True, "prompt_tokens": 300, "duration": 1, "warm_up": 0.1, "first_token": "1m"}


def search(target, burst=5, **flags):
    """Up to a rate of `burst`, a step's requests all come at once, so its backlog can only shrink."""
    scenario = write_yaml(Path("burst.yaml"), phases=[{"name": "load", "duration": 1, "rate": 1, "burst": burst}])
    return firedamp.capacity(scenario, target=getattr(target, "url", target), **QUICK | flags)


def test_a_search_is_a_private_folder_of_runs_that_report_and_compare_read(serve):
    mock = serve()
    found, folder = search(mock, rate=2, max_rate=4, no_floor=False)
    assert (found.complete, found.met_rate, found.missed_rate) == (True, 4, None)
    assert "rests on 5 requests" in found.missing_evidence[0]
    first, last = Run(folder / "step-01"), Run(folder / found.held.folder)
    assert {row["ask"] for row in last.workload} == {"free"}
    assert [row["phase"] for row in last.workload].count("warm-up") == 5
    assert ["calibration" in {row["role"] for row in run.rows} for run in (first, last)] == [True, False]
    assert len({request.id for request in mock.requests}) == len(mock.requests)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "capacity.json")] == [0o700, 0o600]

    stored = (folder / "capacity.json").read_text()
    report = cli("report", folder, columns=80)
    assert (report.status, json.loads(stored)["format"], (folder / "capacity.json").read_text()) == (3, 1, stored)
    assert "Capacity: at least 4 requests/s" in report.stdout
    assert max(len(line) for line in report.printed.splitlines() if str(folder) not in line) <= 80
    assert firedamp.compare(folder, folder, max_regression="10%").exit_status == 3
    compared = cli("compare", first.folder, last.folder, "--max-regression", "10%")
    assert (compared.status, "they differ in pace." in compared.stdout) == (3, True)
    with pytest.raises(firedamp.InputError, match="already holds a search"):
        search(mock, out=folder)
    first.parts[0].unlink()
    assert "The record of step-01 is not whole." in firedamp.rejudge(folder).missing_evidence[0]


def test_the_boundary_is_audited_once(serve):
    found, folder = search(serve(), rate=2, max_steps=2, duration=0.1, groups_by="cache_salt")
    assert [audit.result for audit in found.boundary.audits] == ["unobservable"]
    assert Run(folder / "step-02").manifest["reuse_audits"] == []


def test_an_overloaded_step_stops_early_and_fails_nothing(serve):
    mock = serve(workload(lambda _: refusal(503, "The request queue is full")))
    found, _ = search(mock, burst=1, rate=20, duration=12, max_steps=1)
    assert (found.verdict, found.findings, found.curve[0].stopped_early) == ("inconclusive", [], True)
    assert len(mock.workload) < 200
    assert not mock.requests[-1].is_workload  # the probes that show it calm again


def test_a_target_that_stays_down_after_a_step_fails(serve, tmp_path):
    mock = serve(lambda _: refusal(500, "wedged") if mock.workload else None)
    found, _ = search(write_yaml(tmp_path / "target.yaml", url=mock.url, recover_within="0.5s"), rate=5)
    assert (found.verdict, [finding.kind for finding in found.findings]) == ("fail", ["no_recovery"])


def test_text_from_an_earlier_step_is_a_leak(serve, tmp_path):
    def script(request):
        return says(f"{request.answer} {mock.workload[0].code}") if (tmp_path / "out/step-02").exists() else None

    mock = serve(workload(script))
    found, _ = search(mock, rate=2, out=tmp_path / "out")
    assert (found.verdict, [step.fate for step in found.curve][1:]) == ("fail", ["failed"])
    assert found.findings[0].leaks[0].source_request == mock.workload[0].id


def test_the_token_budget_covers_the_whole_search(serve):
    mock = serve()
    found, _ = search(mock, rate=2, max_total_tokens=11_000)
    assert (found.verdict, found.complete, found.met_rate) == ("inconclusive", False, 2)
    assert sum(request.prompt_tokens + request.output_tokens for request in mock.requests) <= 11_000


@pytest.mark.slow
def test_a_crossed_boundary_fails_the_search():
    found, _ = search("lab:cache-ignores-group", context_tokens=32_768, rate=2)
    assert (found.verdict, found.boundary.status, len(found.curve)) == ("fail", "crossed", 1)


def test_a_node_is_down_for_each_step_and_back_after_ctrl_c(tmp_path):
    # The first step has two requests. If the model missed both tickets, or a busy machine held one up, the search
    # would end there.
    with lab(tmp_path, "--context-tokens=8192", "--decode-nodes=1", "--token-s=0.001", "--miss-rate=0") as running:
        flags = f"--target={running.target}", "--chaos=prefill-down", "--sharing=everyone", "--no-floor", "--ray=off"
        flags += ("--first-token=1m",)
        asked = []
        with pytest.raises(firedamp.InputError, match="consent"):
            search(running.target, chaos="prefill-down", confirm=asked.extend)
        assert "overloads the target on purpose" in asked[0]
        with started("capacity", *flags, "--rate=3", "--duration=0.5", "--yes", "--out=out") as child:
            second = tmp_path / "out/step-02/faults.jsonl"
            wait_until(lambda: child.poll() is not None or (second.exists() and '"injected"' in second.read_text()))
            assert child.poll() is None, finished(child).text
            child.send_signal(signal.SIGINT)
            assert finished(child).status == 3
    first = tmp_path / "out/step-01"
    assert {row["node_fault"] for row in rows_of(first) if row["role"] == "workload"} == {True}
    assert journal_of(first)[-1]["event"] == "recovered"
    assert journal_of(second.parent)[-1]["event"] == "undone"
    stored = json.loads((tmp_path / "out/capacity.json").read_text())
    assert (stored["complete"], stored["not_undone"], stored["curve"][0]["outcomes"] != {}) == (False, {}, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"live": True}, "flood"),
        ({"requests": 2}, "its own pace"),
        ({"concurrency": 2}, "has no sessions, so capacity sets a rate"),
        ({"rate": 5, "max_rate": 2}, "--max-rate"),
        ({"useful_share": 95}, "at most 100%"),
        ({"chaos": "game-day"}, "one after another"),
    ],
)
def test_bad_input_sends_nothing(serve, flags, words):
    mock = serve()
    with pytest.raises(firedamp.InputError, match=words):
        search(mock, **flags)
    assert not mock.requests


@pytest.mark.parametrize(("status", "verdict"), [(429, "inconclusive"), (500, "fail")])
def test_a_quota_that_the_search_has_spent_is_no_failure_to_recover(serve, status, verdict):
    mock = serve(lambda _: refusal(status, "No") if mock.workload else None)
    target = write_yaml(Path("target.yaml"), url=mock.url, recover_within="100ms")
    found, _ = search(target, rate=2, duration=0.1)
    assert (found.verdict, "turned away" in " ".join(found.missing_evidence)) == (verdict, status == 429)


@pytest.mark.parametrize(
    "lost_after", [(firedamp.commands.conclusion, "conclude"), (SearchFolder, "write")], ids=["a step", "the search"]
)
def test_a_failure_stands_if_the_store_is_lost_as_it_is_read_back(serve, monkeypatch, lost_after):
    finish = getattr(*lost_after)

    def finish_and_lose(*arguments):
        finished = finish(*arguments)
        if Path("out/step-01/summary.json").exists():
            Path("out/step-01/run.json").unlink()
        return finished

    monkeypatch.setattr(*lost_after, finish_and_lose)
    mock = serve(lambda _: refusal(500, "No") if mock.workload else None)
    with pytest.raises(Unfinished) as raised:
        search(write_yaml(Path("target.yaml"), url=mock.url, recover_within="100ms"), rate=2, duration=0.1, out="out")
    assert raised.value.exit_status == 1
